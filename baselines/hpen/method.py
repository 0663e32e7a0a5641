"""`--model hpen`: rotate the whole image with a fitted 3-D head, and fill only what was hidden, by mirroring.

The far side of a face is the half that is turned away from the input's camera. Images are float32 RGB (side, side, 3),
masks are (128, 128) from 0 to 1, and distances are in pixels of the 128-pixel crop frame. A constant that ends in
`_RANGE` has the values at which a weight is 0 and 1.

HPEN is High-fidelity Pose and Expression Normalization. The crop frame is the aligned square image that `prepare`
stores. `FrontalMaps` relate each frontal pixel to the input: `head_mask` is 1 on the head, and `input_coordinates` has
its x and y in the input. `confidence` is the mask of how certainly the input shows each pixel.
"""

from typing import NamedTuple, override

import cv2
import numpy as np
from scipy.ndimage import distance_transform_edt

from m2fpa_bench.models import Frontalizer

from ..morphable.camera import Camera
from ..morphable.fit import HeadFit, fit_head
from ..morphable.image_operations import (
    PIXEL_COORDINATES,
    blend_images,
    blur_image,
    compute_in_frame_mask,
    compute_ramp,
    sample_image,
)
from ..morphable.method import MorphableFrontalizer
from ..morphable.visibility import FrontalMaps, render_frontal_maps
from .background_flow import compute_background_coordinates
from .fill import (
    compute_confidence,
    compute_mirror_coordinates,
    correct_oblique_shading,
    match_mirror_shading,
    remove_moles,
)

# It keys the cache and is stored in results. Change it whenever the method's output changes, also through `morphable`.
_FINGERPRINT = "d7114749a46a3117214492ea409af7e4"
# The sentence that tables show with this method's results.
_CAVEAT = "HPEN is m2fpa-bench's implementation, and keeps the expression."

# The absolute yaw in degrees. Nothing is filled in a face that is nearly frontal.
_FILL_YAW_RANGE = (6, 16)
# The distance from a pixel to its mirror pixel, over which the far side begins.
_FAR_SIDE_DISTANCE_RANGE = (0, 8)
_COORDINATE_BLUR_SIGMA = 0.7
# The fit can miss the far silhouette, so the background is sampled this much further out.
_FAR_BACKGROUND_OFFSET = 4
# The remains of an ear that the input's edge cuts off are thinner than this kernel.
_EAR_REMOVAL_KERNEL = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (21, 21))
_OUTSIDE_MASK_BLUR_SIGMA = 2
_BLURRED_OUTSIDE_MASK_RANGE = (0, 0.5)
_FOREGROUND_BLUR_SIGMA = 1.5
_BLURRED_FOREGROUND_RANGE = (0.3, 0.9)


class _Symmetry(NamedTuple):
    """Where and how strongly one face is filled from its mirror image.

    Attributes:
        yaw: The input's yaw in degrees. If it is positive, the far side is the image's right.
        mirror_coordinates: (128, 128, 2), the x and y of each frontal pixel's mirror pixel.
        fill_strength: From 0 for a frontal face to 1 for a turned one.
        far_side_mask: `fill_strength` on the far side, and 0 on the near side.
    """

    yaw: float
    mirror_coordinates: np.ndarray
    fill_strength: float
    far_side_mask: np.ndarray

    def mirror_image(self, image: np.ndarray) -> np.ndarray:
        """Return `image`, or a mask, reflected in the head's axis of symmetry."""
        return sample_image(image, self.mirror_coordinates)


def _compute_symmetry(input_camera: Camera, frontal_camera: Camera) -> _Symmetry:
    yaw = input_camera.pose.yaw
    mirror_coordinates = compute_mirror_coordinates(frontal_camera)
    fill_strength = float(compute_ramp(np.abs(yaw), *_FILL_YAW_RANGE))
    distance_to_far_side = (PIXEL_COORDINATES - mirror_coordinates)[..., 0] * (1 if yaw > 0 else -1)
    far_side_mask = fill_strength * compute_ramp(distance_to_far_side, *_FAR_SIDE_DISTANCE_RANGE)
    return _Symmetry(yaw, mirror_coordinates, fill_strength, far_side_mask)


def _render_head(
    image: np.ndarray, maps: FrontalMaps, symmetry: _Symmetry, frontal_landmarks: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the frontal head with its hidden part filled, and the mask of how certainly the input shows each pixel."""
    # Outside the head, each pixel takes the coordinates of the nearest one inside, so that the blur has valid values.
    nearest_head_pixels = distance_transform_edt(maps.head_mask == 0, return_distances=False, return_indices=True)
    input_coordinates = blur_image(maps.input_coordinates[tuple(nearest_head_pixels)], _COORDINATE_BLUR_SIGMA)
    warped_face = sample_image(image, input_coordinates)
    mirrored_face = symmetry.mirror_image(remove_moles(warped_face, frontal_landmarks))

    # The input's outermost column on the side that the nose points to.
    background_column = image[:, [-1 if symmetry.yaw > 0 else 0]]
    confidence = compute_confidence(maps, warped_face, mirrored_face, background_column)
    warped_face = correct_oblique_shading(maps, warped_face, mirrored_face, confidence, symmetry.far_side_mask)
    known_on_both_sides = confidence * symmetry.mirror_image(confidence).clip(0, 1)
    filling = match_mirror_shading(warped_face, mirrored_face, known_on_both_sides)
    return blend_images(warped_face, filling, symmetry.far_side_mask * (1 - confidence)), confidence


def _compute_foreground_mask(maps: FrontalMaps, symmetry: _Symmetry, confidence: np.ndarray) -> np.ndarray:
    """Return the part of the head to draw. What the input's edge cuts off on the near side is omitted on both sides."""
    near_side_mask = symmetry.fill_strength - symmetry.far_side_mask
    cut_off_mask = maps.head_mask * (1 - compute_in_frame_mask(maps.input_coordinates)) * near_side_mask
    unfillable_mask = symmetry.mirror_image(cut_off_mask).clip(0, 1) * (1 - confidence)
    foreground_mask = (maps.head_mask - cut_off_mask) * (1 - unfillable_mask)
    opened_mask = cv2.morphologyEx(foreground_mask, cv2.MORPH_OPEN, _EAR_REMOVAL_KERNEL)
    return np.maximum(opened_mask, foreground_mask * (1 - symmetry.fill_strength))


def _render_background(image: np.ndarray, coordinates: np.ndarray, symmetry: _Symmetry) -> np.ndarray:
    """Sample the hair and background at `coordinates` (128, 128, 2), mirroring where those leave the input."""
    coordinates = coordinates.copy()
    coordinates[..., 0] += symmetry.far_side_mask * _FAR_BACKGROUND_OFFSET * np.sign(symmetry.yaw)
    background = sample_image(image, coordinates)
    blurred_outside_mask = blur_image(1 - compute_in_frame_mask(coordinates), _OUTSIDE_MASK_BLUR_SIGMA)
    outside_mask = compute_ramp(blurred_outside_mask, *_BLURRED_OUTSIDE_MASK_RANGE)
    fillable_mask = symmetry.fill_strength * outside_mask * (1 - symmetry.mirror_image(outside_mask))
    return blend_images(background, symmetry.mirror_image(background), fillable_mask)


class HpenFrontalizer(MorphableFrontalizer):
    """HPEN's pose normalisation. Unlike the published method, it keeps the expression."""

    @override
    def fit_landmarks(self, landmarks: np.ndarray) -> HeadFit:
        return fit_head(self.head, landmarks)

    @override
    def render_frontal_face(
        self, image: np.ndarray, vertices: np.ndarray, input_camera: Camera, frontal_camera: Camera
    ) -> np.ndarray:
        maps = render_frontal_maps(self.head, vertices, self.head.triangles, input_camera, frontal_camera)
        symmetry = _compute_symmetry(input_camera, frontal_camera)
        frontal_landmarks = frontal_camera.project_points(vertices[self.head.landmark_indices])
        head_image, confidence = _render_head(image, maps, symmetry, frontal_landmarks)

        foreground_mask = _compute_foreground_mask(maps, symmetry, confidence)
        background_coordinates = compute_background_coordinates(
            input_camera.project_points(vertices),
            frontal_camera.project_points(vertices),
            omitted_mask=maps.head_mask - foreground_mask,
            relative_scale=float(input_camera.scale / frontal_camera.scale),
        )
        background = _render_background(image, background_coordinates, symmetry)
        alpha = compute_ramp(blur_image(foreground_mask, _FOREGROUND_BLUR_SIGMA), *_BLURRED_FOREGROUND_RANGE)
        return blend_images(background, head_image, alpha)


def create_hpen_frontalizer() -> Frontalizer:
    """Create the model `hpen`."""
    return HpenFrontalizer().create_model("hpen", _FINGERPRINT, _CAVEAT)
