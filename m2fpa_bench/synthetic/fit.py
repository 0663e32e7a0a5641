"""Fitting the synthetic head model to one frontal photograph, so that the face can be rendered at other poses.

The model's proportions follow the five landmarks, and its texture is projected from the photograph. Lengths are in
millimetres, with y = 0 at eye level and pointing up. An azimuth is the angle around the head in radians, 0 at the nose.
The crop frame is the square coordinate system into which every face is aligned (see `core.frame`).
"""

from itertools import product

import cv2
import numpy as np

from m2fpa_bench.core import frame
from m2fpa_bench.dataset.pose import Pose, compute_camera_axes
from m2fpa_bench.prepare.align import AlignedFace
from m2fpa_bench.synthetic import head
from m2fpa_bench.synthetic.head import compute_smoothstep
from m2fpa_bench.synthetic.person import Expression, HeadShape
from m2fpa_bench.synthetic.render import Mesh, MeshPart, RasterizedMesh

# The texture comes from an upright square patch of the photograph, which is centred between the eyes.
_PATCH_SIDE_MILLIMETRES = 320
_MIN_PATCH_SIDE_PIXELS = 256
# Beyond this azimuth, a frontal photograph shows the skin too obliquely, or shows the background.
_MAX_VISIBLE_AZIMUTH = 0.95
# Above this height, it may show the background instead of hair.
_MAX_VISIBLE_Y = 98
# The shear compensates for a slightly turned head: it is the shift in x for each millimetre in front of the eyes.
_MAX_SHEAR = 0.35
# The shear stops growing for points that lie further than this behind the eyes.
_MAX_SHEARED_DEPTH = 25
# The (x, y) at which the photograph's colours are sampled.
_CHEEK_POINTS = list(product((-42, -34, 34, 42), (-28, -38, -48)))
_HAIR_POINTS = list(product((-35, -18, 0, 18, 35), (82, 90, 98)))
_CLOTHES_POINTS = [(x, -150) for x in (-110, -90, 90, 110)]


def _fit_shape(landmarks: np.ndarray) -> HeadShape:
    """Return a head whose proportions follow `landmarks`, within plausible limits.

    Args:
        landmarks: The eyes, the nose tip and the mouth corners as complex numbers x + iy, in millimetres from between
            the eyes, with y down.
    """
    left_eye, right_eye, nose, left_corner, right_corner = landmarks
    eye_x = (right_eye - left_eye).real / 2
    return HeadShape(
        eye_x=float(np.clip(eye_x, 24, 40)),
        nose_drop=float(np.clip(nose.imag, 26, 50)),
        mouth_half_width=float(np.clip((right_corner - left_corner).real / 2, 17, 36)),
        width=float(np.clip(44 + eye_x, 68, 82)),
        hair_thickness=6,
    )


def _estimate_background_color(aligned: AlignedFace) -> np.ndarray:
    """Return the median RGB colour, from 0 to 1, of the upper halves of the crop's left and right edges."""
    size = len(aligned.pixels)
    edge_pixels = frame.warp_photo(aligned.photo, aligned.matrix, size, "repeated")[: size // 2, [0, -1]]
    return np.median(edge_pixels, axis=(0, 1)) / 255


class _PhotoSampler:
    """Reads a photograph's RGB colours, from 0 to 1, at (x, y) positions on the head.

    Args:
        aligned: The aligned frontal face. Its `matrix` maps its `photo` to its crop, `pixels`.
        eye_center: The point between the eyes, as x + iy in the crop's pixels.
        crop_to_millimetres: The complex factor that rotates the crop upright and scales it to millimetres.

    Attributes:
        side: The side of the patch that is sampled, in pixels.
    """

    def __init__(self, aligned: AlignedFace, eye_center: complex, crop_to_millimetres: complex) -> None:
        self.side = max(_MIN_PATCH_SIDE_PIXELS, 3 * len(aligned.pixels) // 2)
        self._pixels_per_millimetre = self.side / _PATCH_SIDE_MILLIMETRES
        patch_center = complex(self.side / 2, self.side / 2)
        crop_to_patch = frame.create_similarity_matrix(
            crop_to_millimetres * self._pixels_per_millimetre, eye_center, patch_center
        )
        photo_to_patch = crop_to_patch @ np.vstack([aligned.matrix, (0, 0, 1)])
        # A black border beyond the photograph's edge would end up in the skin and the hair.
        self._patch = frame.warp_photo(aligned.photo, photo_to_patch, self.side, "repeated").astype(np.float32) / 255

    def sample_colors(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return the colours, (rows, columns, 3), at the positions of two arrays of (rows, columns)."""
        columns = (self.side / 2 + self._pixels_per_millimetre * x).astype(np.float32)
        rows = (self.side / 2 - self._pixels_per_millimetre * y).astype(np.float32)
        return cv2.remap(self._patch, columns, rows, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)

    def compute_median_color(self, points: list[tuple[int, int]]) -> np.ndarray:
        """Return the median RGB colour, (3,), at the (x, y) `points`."""
        x, y = np.array(points).T[:, None]
        return np.median(self.sample_colors(x, y)[0], axis=0)


def _build_head_texture(
    sampler: _PhotoSampler, shape: HeadShape, surface: np.ndarray, shear: float, eye_z: float
) -> np.ndarray:
    """Project the photograph onto the face, and synthesize the parts of the head that it does not show.

    Args:
        sampler: The photograph's colours.
        shape: The fitted head's parameters.
        surface: The fitted head's grid, (rows, columns, 3).
        shear: The shift in x, in the photograph, for each millimetre in front of the eyes.
        eye_z: The eyes' z.

    Returns:
        RGB from 0 to 1, (sampler.side, sampler.side, 3).
    """
    side = sampler.side
    # The texels' centres run from the grid's first point to its last.
    grid_columns, grid_rows = np.meshgrid(
        np.linspace(0, surface.shape[1] - 1, side, dtype=np.float32),
        np.linspace(0, surface.shape[0] - 1, side, dtype=np.float32),
    )
    points = cv2.remap(surface, grid_columns, grid_rows, cv2.INTER_LINEAR)
    azimuths = head.compute_azimuths(side)
    x = points[..., 0] + shear * np.maximum(points[..., 2] - eye_z, -_MAX_SHEARED_DEPTH)
    y = points[..., 1]
    projected_colors = sampler.sample_colors(x, y)

    # Each side of the head repeats a vertically blurred column of the nearer cheek, fades to plain skin toward the ear,
    # and takes the hair's colour above the hairline.
    cheek_columns = np.searchsorted(azimuths, [-0.85 * _MAX_VISIBLE_AZIMUTH, 0.85 * _MAX_VISIBLE_AZIMUTH])
    blurred_columns = cv2.GaussianBlur(projected_colors[:, cheek_columns], (1, 0), 1, sigmaY=side / 25)
    cheek_colors = blurred_columns[:, (azimuths > 0).astype(int)]
    plain_skin_color = 0.9 * sampler.compute_median_color(_CHEEK_POINTS)
    synthesized_colors = (
        cheek_colors + (plain_skin_color - cheek_colors) * compute_smoothstep(abs(azimuths) - 1.25, 0.3)[:, None]
    )
    hair_opacity = compute_smoothstep(head.compute_height_above_hairline(shape, points, azimuths), 7)
    synthesized_colors += (sampler.compute_median_color(_HAIR_POINTS) - synthesized_colors) * hair_opacity[..., None]

    hidden_weight = np.maximum(
        compute_smoothstep(abs(azimuths) - _MAX_VISIBLE_AZIMUTH - 0.1, 0.18), compute_smoothstep(y - _MAX_VISIBLE_Y, 8)
    )
    return projected_colors + (synthesized_colors - projected_colors) * hidden_weight[..., None]


def _build_neck_and_ears(sampler: _PhotoSampler, shape: HeadShape) -> list[MeshPart]:
    """Return the neck and the ears in the photograph's skin colour, with textures that are one texel wide."""
    skin_color = sampler.compute_median_color(_CHEEK_POINTS)
    # The chin shades the top of the neck, and the last 7 of its 16 texels are the clothes.
    neck_brightness = 0.65 + 0.25 * compute_smoothstep(np.linspace(-0.3, 0.7, 16), 0.2)
    neck_texture = skin_color * neck_brightness[:, None, None]
    neck_texture[9:] = sampler.compute_median_color(_CLOTHES_POINTS)
    ear_texture = skin_color * np.linspace(0.55, 0.95, 8)[:, None, None]  # An ear is darkest at its centre.
    return [
        MeshPart(head.build_neck(shape), neck_texture),
        MeshPart(head.build_ear(shape, -1), ear_texture),
        MeshPart(head.build_ear(shape, 1), ear_texture),
    ]


class FittedHead:
    """A textured head that is fitted to one aligned frontal face. It keeps the photograph's lighting."""

    def __init__(self, aligned: AlignedFace) -> None:
        self._size = len(aligned.pixels)
        self._background_color = _estimate_background_color(aligned)

        # Points are complex numbers x + iy here. The scale makes the distance from eyes to mouth the average one.
        crop_landmarks = aligned.landmarks @ (1, 1j)
        eye_center = crop_landmarks[:2].mean()
        mouth_center = crop_landmarks[3:].mean()
        crop_to_millimetres = 1j * HeadShape().mouth_drop / (mouth_center - eye_center)
        upright_landmarks = (crop_landmarks - eye_center) * crop_to_millimetres
        shape = _fit_shape(upright_landmarks)
        surface = head.build_head_surface(shape, Expression())
        self._landmarks_3d = head.compute_landmarks(shape, Expression(), surface)

        # A nose beside the midline means that the head was turned slightly, which shifts nearer points further.
        eye_z = self._landmarks_3d[0, 2]
        nose_z = self._landmarks_3d[2, 2]
        shear = float(np.clip(upright_landmarks[2].real / (nose_z - eye_z), -_MAX_SHEAR, _MAX_SHEAR))
        sampler = _PhotoSampler(aligned, eye_center, crop_to_millimetres)
        head_part = MeshPart(surface, _build_head_texture(sampler, shape, surface, shear, eye_z))
        self._mesh = Mesh([head_part, *_build_neck_and_ears(sampler, shape)])

    def render_view(self, pose: Pose) -> tuple[np.ndarray, np.ndarray]:
        """Render the head from `pose`, aligned into the crop frame like a photograph.

        Returns:
            The crop, uint8 RGB of the fitted crop's size, and its five landmarks, (5, 2), in its pixels.
        """
        projected_landmarks = self._landmarks_3d @ compute_camera_axes(pose)[:2].T
        to_crop = frame.estimate_alignment(projected_landmarks, self._size)
        crop = RasterizedMesh(self._mesh, pose, to_crop, self._size).render_unlit(self._background_color)
        return crop, frame.transform_points(projected_landmarks, to_crop)
