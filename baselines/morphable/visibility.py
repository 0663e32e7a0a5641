"""The correspondence between the frontal view of a fitted head and the input image, with each pixel's visibility.

The head is a 3-D mesh whose shape was fitted to the face in the input. Both views are 128 pixels a side, and a camera
projects a vertex to its x and y in pixels and a z, also in pixels, that grows toward the camera.
"""

from typing import NamedTuple

import cv2
import numpy as np

from m2fpa_bench.core import frame
from m2fpa_bench.synthetic.raster import rasterize_triangles

from .camera import Camera
from .head import MorphableHead
from .image_operations import compute_in_frame_mask

# A surface that lies more than this many pixels behind the nearest one is occluded.
_OCCLUSION_DEPTH_TOLERANCE = 4
_DISTANCE_TRANSFORM_MASK_SIZE = 3


class FrontalMaps(NamedTuple):
    """Maps (128, 128) over the frontal view. All but `head_mask` are valid only where `head_mask` is 1.

    Attributes:
        head_mask: 1 where the rendered head covers the pixel, and 0 elsewhere.
        input_coordinates: (128, 128, 2), the x and y of the same surface point in the input, scaled to 128 pixels.
        visibility: 1 where that point lies inside the input and is not occluded there, and 0 elsewhere.
        facing_cosine: The cosine between the surface's normal and the direction to the input's camera. The normals
            are the mean head's. It is negative where the surface faces away.
        silhouette_distance: How far the point lies inside the head's silhouette in the input, in pixels.
    """

    head_mask: np.ndarray
    input_coordinates: np.ndarray
    visibility: np.ndarray
    facing_cosine: np.ndarray
    silhouette_distance: np.ndarray


def render_frontal_maps(
    head: MorphableHead, vertices: np.ndarray, triangles: np.ndarray, input_camera: Camera, frontal_camera: Camera
) -> FrontalMaps:
    """Rasterise the head from both cameras, and relate each frontal pixel to the input.

    Args:
        head: The head model. All of its triangles can occlude.
        vertices: (vertex count, 3), the fitted head.
        triangles: The part of the head's triangles to draw in the frontal view.
        input_camera: The camera that was fitted to the input image.
        frontal_camera: The camera of the frontal view.
    """
    input_vertices = input_camera.project_points(vertices)
    vertex_facing_cosines = head.normals @ input_camera.rotation[2].astype(np.float32)
    vertex_attributes = np.column_stack([input_vertices, vertex_facing_cosines])
    input_x, input_y, input_z, facing_cosine, head_mask = rasterize_triangles(
        frontal_camera.project_points(vertices), triangles, vertex_attributes, frame.DEFAULT_SIZE
    )
    input_coordinates = np.dstack([input_x, input_y])

    z_buffer, silhouette = rasterize_triangles(
        input_vertices, head.triangles, input_vertices[:, 2:].copy(), frame.DEFAULT_SIZE
    )
    distance_to_outline = cv2.distanceTransform(silhouette.astype(np.uint8), cv2.DIST_L2, _DISTANCE_TRANSFORM_MASK_SIZE)
    columns, rows = input_coordinates.round().clip(0, frame.DEFAULT_SIZE - 1).astype(int).transpose(2, 0, 1)
    occlusion_mask = silhouette[rows, columns] * (z_buffer[rows, columns] - input_z > _OCCLUSION_DEPTH_TOLERANCE)
    visibility = head_mask * compute_in_frame_mask(input_coordinates) * (1 - occlusion_mask)
    return FrontalMaps(head_mask, input_coordinates, visibility, facing_cosine, distance_to_outline[rows, columns])
