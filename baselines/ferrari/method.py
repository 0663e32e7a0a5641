"""`--model ferrari`: fit a 3-D head, and move each visible pixel of the face to its frontal position.

Nothing is mirrored. Hidden pixels within the convex hull of the visible ones are interpolated; all others are black.

The head is a morphable model: a mean mesh plus `modes` of identity and expression, weighted by coefficients. It is
fitted to 68 facial landmarks, of which the jaw's come first. Masks are (128, 128) from 0 to 1 over the frontal view.
"""

from typing import override

import cv2
import numpy as np

from m2fpa_bench.models import Frontalizer

from ..morphable.camera import Camera, estimate_camera
from ..morphable.fit import HeadFit, fit_mode_coefficients
from ..morphable.image_operations import inpaint_laplace, resize_image, sample_image
from ..morphable.landmarks import JAW_LANDMARK_COUNT
from ..morphable.method import MorphableFrontalizer
from ..morphable.visibility import render_frontal_maps

# It keys the cache and is stored in results. Change it whenever the method's output changes, also through `morphable`.
_FINGERPRINT = "9194988b4f62d3faac7890bf6b20532a"
# The sentence that tables show with this method's results.
_CAVEAT = "Ferrari et al. is m2fpa-bench's implementation."
_ITERATION_COUNT = 6
# The ridge regression's weight on the squared coefficients.
_COEFFICIENT_PENALTY = 0.3
# The fit can miss the silhouette, so a pixel that is no more than this many pixels inside it may be background.
_SILHOUETTE_MARGIN = 4
# After the visibility mask is resized, only pixels above this value count as visible.
_FULL_VISIBILITY = 0.999


def _compute_convex_hull_mask(mask: np.ndarray) -> np.ndarray:
    hull_mask = np.zeros_like(mask)
    if mask.any():
        cv2.fillConvexPoly(hull_mask, cv2.convexHull(cv2.findNonZero(mask)), 1)
    return hull_mask


class FerrariFrontalizer(MorphableFrontalizer):
    """The method of Ferrari et al. Its fit leaves out the jaw's landmarks, and solves for all coefficients at once."""

    @override
    def fit_landmarks(self, landmarks: np.ndarray) -> HeadFit:
        vertex_indices = self.head.landmark_indices[JAW_LANDMARK_COUNT:]
        image_points = landmarks[JAW_LANDMARK_COUNT:]
        mean_points = self.head.mean_vertices[vertex_indices]
        modes = self.head.modes[:, vertex_indices]
        camera = estimate_camera(mean_points, image_points)
        for _ in range(_ITERATION_COUNT):
            coefficients = fit_mode_coefficients(camera, mean_points, modes, image_points, _COEFFICIENT_PENALTY)
            camera = estimate_camera(mean_points + np.tensordot(coefficients, modes, 1), image_points)
        return HeadFit(camera, coefficients)

    @override
    def render_frontal_face(
        self, image: np.ndarray, vertices: np.ndarray, input_camera: Camera, frontal_camera: Camera
    ) -> np.ndarray:
        maps = render_frontal_maps(self.head, vertices, self.head.face_triangles, input_camera, frontal_camera)
        # `facing_cosine` is positive where the surface faces the input's camera, and `silhouette_distance` is how far
        # inside the head's outline in the input a pixel lies.
        visible_mask = maps.visibility * (maps.facing_cosine > 0) * (maps.silhouette_distance > _SILHOUETTE_MARGIN)
        warped_face = sample_image(image, maps.input_coordinates)
        known_mask = (resize_image(visible_mask, len(image)) > _FULL_VISIBILITY).astype(np.float32)
        filled_face = np.where(known_mask[..., None], warped_face, inpaint_laplace(warped_face, known_mask))
        return filled_face * resize_image(_compute_convex_hull_mask(visible_mask), len(image))[..., None]


def create_ferrari_frontalizer() -> Frontalizer:
    """Create the model `ferrari`."""
    return FerrariFrontalizer().create_model("ferrari", _FINGERPRINT, _CAVEAT)
