"""Filling the part of a frontalized face that the input does not show, from the other side of the face.

`warped_face` is the input resampled to the frontal view, and `mirrored_face` is its reflection in the head's plane of
symmetry. Both are float32 RGB (side, side, 3) from 0 to 255. Masks are (128, 128) from 0 to 1, and distances are in
pixels of the 128-pixel crop frame. A constant that ends in `_RANGE` has the values at which a weight is 0 and 1.

The crop frame is the aligned square image that `prepare` stores. `FrontalMaps` relate each frontal pixel to the input:
`head_mask` is 1 on the head, `visibility` is 1 where the input shows the point, `facing_cosine` is the cosine between
its normal and the direction to the input's camera, and `silhouette_distance` is how far inside the head's outline in
the input it lies.
"""

import cv2
import numpy as np

from m2fpa_bench.core import frame

from ..morphable.camera import Camera
from ..morphable.image_operations import (
    PIXEL_COORDINATES,
    blend_images,
    blur_image,
    compute_ramp,
    inpaint_laplace,
    resize_image,
)
from ..morphable.visibility import FrontalMaps

# Two points of the head model's plane of symmetry, one above the other near the front of the face, in centimetres.
_SYMMETRY_AXIS_POINTS = np.array([(0, -5, 10), (0, 5, 10)], float)
_XY_TO_COMPLEX = (1, 1j)

# Confidence grows with the cosine toward the input's camera, and with the distance inside the silhouette.
_FACING_COSINE_RANGE = (0.05, 0.25)
_SILHOUETTE_DISTANCE_RANGE = (0, 3)
# No landmark constrains the forehead, so from the brows' row up to the hair's, the silhouette moves in by a margin.
_FOREHEAD_ROW_RANGE = (40, 24)
_FOREHEAD_MARGIN = 6
_CONFIDENCE_BLUR_SIGMA = 1.5
_BLURRED_CONFIDENCE_RANGE = (0.5, 1)

# A pixel this near to the silhouette may be background.
_BACKGROUND_DISTANCE_RANGE = (14, 10)
# It counts as background by this ratio: its colour's distance from its mirror pixel's, over that from the background's.
_BACKGROUND_RATIO_RANGE = (0.8, 1.6)
_COLOUR_BLUR_SIGMA = 1
_COLOUR_DISTANCE_EPSILON = 5

# A surface darkens as its cosine toward the camera falls through this range.
_OBLIQUE_COSINE_RANGE = (0.6, 0.3)
_SHADING_BLUR_SIGMA = 3
_MIN_SHADING_WEIGHT = 1e-3
# Lighting seldom makes a pixel and its mirror pixel differ by more than this many grey levels.
_MAX_SHADING_DIFFERENCE = 20

# A mole is any spot of at most this width and height that contrasts with the median colour around it.
_MAX_MOLE_SIZE = 12
_SKIN_MEDIAN_SIZE = _MAX_MOLE_SIZE + 3
# In grey levels.
_MIN_MOLE_CONTRAST = 20
_MOLE_BLUR_SIGMA = 1
_BLURRED_MOLE_RANGE = (0, 0.15)
# Indices among the 68 landmarks: each brow with its eye, the nose, and the mouth.
_FEATURE_LANDMARKS = (np.r_[17:22, 36:42], np.r_[22:27, 42:48], np.r_[27:36], np.r_[48:60])
_FEATURE_OUTLINE_THICKNESS = 5


def compute_mirror_coordinates(frontal_camera: Camera) -> np.ndarray:
    """Return (128, 128, 2): the x and y of each frontal pixel's reflection in the head's axis of symmetry."""
    top, bottom = frontal_camera.project_points(_SYMMETRY_AXIS_POINTS)[:, :2] @ _XY_TO_COMPLEX
    axis_direction = (bottom - top) / abs(bottom - top)
    reflections = top + axis_direction**2 * (PIXEL_COORDINATES @ _XY_TO_COMPLEX - top).conj()
    return np.dstack([reflections.real, reflections.imag]).astype(np.float32)


def _compute_colour_distance(image: np.ndarray, reference: np.ndarray) -> np.ndarray:
    difference = resize_image(image, frame.DEFAULT_SIZE) - resize_image(reference, frame.DEFAULT_SIZE)
    return np.linalg.norm(blur_image(difference, _COLOUR_BLUR_SIGMA), axis=2)


def compute_confidence(
    maps: FrontalMaps, warped_face: np.ndarray, mirrored_face: np.ndarray, background_column: np.ndarray
) -> np.ndarray:
    """Return the mask of how certainly each pixel of `warped_face` shows the head.

    The fit can miss the silhouette, so a pixel near it also loses confidence if it has the colour of
    `background_column` (side, 1, 3), the input's outermost column ahead of the face.
    """
    mirror_distance = _compute_colour_distance(warped_face, mirrored_face)
    background_distance = _compute_colour_distance(warped_face, background_column)
    distance_ratio = mirror_distance / (background_distance + _COLOUR_DISTANCE_EPSILON)
    near_silhouette_mask = compute_ramp(maps.silhouette_distance, *_BACKGROUND_DISTANCE_RANGE)
    background_mask = compute_ramp(distance_ratio, *_BACKGROUND_RATIO_RANGE) * near_silhouette_mask

    forehead_mask = compute_ramp(PIXEL_COORDINATES[..., 1], *_FOREHEAD_ROW_RANGE)
    silhouette_distance = maps.silhouette_distance - _FOREHEAD_MARGIN * forehead_mask
    confidence = (
        maps.visibility
        * compute_ramp(maps.facing_cosine, *_FACING_COSINE_RANGE)
        * compute_ramp(silhouette_distance, *_SILHOUETTE_DISTANCE_RANGE)
        * (1 - background_mask)
    )
    # Pixels outside the head count as confident here, so that the blur does not erode the head's outline.
    blurred_confidence = blur_image(1 - maps.head_mask * (1 - confidence), _CONFIDENCE_BLUR_SIGMA)
    return maps.head_mask * compute_ramp(blurred_confidence, *_BLURRED_CONFIDENCE_RANGE)


def correct_oblique_shading(
    maps: FrontalMaps,
    warped_face: np.ndarray,
    mirrored_face: np.ndarray,
    confidence: np.ndarray,
    far_side_mask: np.ndarray,
) -> np.ndarray:
    """Return `warped_face` with the shading of `mirrored_face`, on the far side where the input shows it obliquely.

    Such a surface keeps its detail, but would otherwise appear as a dark patch. `confidence` weights the estimate of
    the shading, and `far_side_mask` marks the half of the face that is turned away from the input's camera.
    """
    weights = confidence[..., None] + _MIN_SHADING_WEIGHT
    weighted_difference = resize_image(mirrored_face - warped_face, frame.DEFAULT_SIZE) * weights
    blurred_weights = blur_image(weights, _SHADING_BLUR_SIGMA)[..., None]
    shading = blur_image(weighted_difference, _SHADING_BLUR_SIGMA) / blurred_weights
    oblique_mask = blur_image(compute_ramp(maps.facing_cosine, *_OBLIQUE_COSINE_RANGE), _SHADING_BLUR_SIGMA)
    corrected_face = warped_face + resize_image(shading, len(warped_face))
    return blend_images(warped_face, corrected_face, far_side_mask * oblique_mask)


def _draw_feature_mask(frontal_landmarks: np.ndarray) -> np.ndarray:
    feature_mask = np.zeros((frame.DEFAULT_SIZE, frame.DEFAULT_SIZE), np.uint8)
    for landmark_indices in _FEATURE_LANDMARKS:
        outline = cv2.convexHull(frontal_landmarks[landmark_indices, :2].round().astype(np.int32))
        cv2.fillConvexPoly(feature_mask, outline, 1)
        cv2.polylines(feature_mask, [outline], isClosed=True, color=1, thickness=_FEATURE_OUTLINE_THICKNESS)
    return feature_mask


def remove_moles(face: np.ndarray, frontal_landmarks: np.ndarray) -> np.ndarray:
    """Replace small spots with the skin around them, so that mirroring `face` does not duplicate them.

    Spots that touch the eyes, brows, nose or mouth stay. `frontal_landmarks` (68, 3) locate those.
    """
    standard_face = resize_image(face, frame.DEFAULT_SIZE)
    skin = cv2.medianBlur(standard_face.clip(0, 255).astype(np.uint8), _SKIN_MEDIAN_SIZE).astype(np.float32)
    spot_mask = (abs(standard_face - skin).max(axis=2) > _MIN_MOLE_CONTRAST).astype(np.uint8)
    _, spot_labels, spot_statistics, _ = cv2.connectedComponentsWithStats(spot_mask)
    is_mole = spot_statistics[:, [cv2.CC_STAT_WIDTH, cv2.CC_STAT_HEIGHT]].max(axis=1) <= _MAX_MOLE_SIZE
    is_mole[spot_labels[_draw_feature_mask(frontal_landmarks) > 0]] = False
    mole_mask = compute_ramp(blur_image(is_mole[spot_labels], _MOLE_BLUR_SIGMA), *_BLURRED_MOLE_RANGE)
    return blend_images(face, resize_image(skin, len(face)), mole_mask)


def match_mirror_shading(warped_face: np.ndarray, mirrored_face: np.ndarray, known_mask: np.ndarray) -> np.ndarray:
    """Return `mirrored_face` with a smooth offset that makes it match `warped_face` on `known_mask`.

    This is Poisson image editing: the result has the mirror image's detail, and no seam at the mask's edge.
    """
    shading = (warped_face - mirrored_face).clip(-_MAX_SHADING_DIFFERENCE, _MAX_SHADING_DIFFERENCE)
    return mirrored_face + inpaint_laplace(shading, resize_image(known_mask, len(warped_face)))
