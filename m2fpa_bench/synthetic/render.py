"""Textured triangle meshes, and their rendering by orthographic projection. Lengths are in millimetres.

A texel is a pixel of a texture, and the albedo is a surface's colour before lighting. `raster` describes the planes of
a geometry buffer.
"""

from dataclasses import dataclass
from functools import cache

import cv2
import numpy as np

from m2fpa_bench.dataset.pose import Pose, compute_camera_axes
from m2fpa_bench.synthetic import raster

# Images up to this side are drawn at twice the size and reduced, which antialiases them.
_MAX_SUPERSAMPLED_SIDE = 256


@dataclass(frozen=True)
class MeshPart:
    """A grid of points with a texture stretched over it.

    Attributes:
        points: (rows, columns, 3).
        texture: RGB from 0 to 1, (height, width, 3). A width of 1 is repeated across the columns.
        labels: The segmentation class of each texel, or of the whole part.
    """

    points: np.ndarray
    texture: np.ndarray
    labels: np.ndarray | int = 0


@cache
def _compute_grid_triangles(row_count: int, column_count: int) -> np.ndarray:
    """Return the vertex indices, (T, 3), of two triangles for each cell of a row-major grid."""
    vertex_indices = np.arange(row_count * column_count, dtype=np.int32).reshape(row_count, column_count)
    top_left_indices = vertex_indices[:-1, :-1].reshape(-1, 1)
    offsets = np.array([0, column_count, 1, 1, column_count, column_count + 1], np.int32)
    return (top_left_indices + offsets).reshape(-1, 3)


def _compute_vertex_attributes(part: MeshPart, atlas_width: int, atlas_top: int) -> np.ndarray:
    """Return (u, v, normal) for each vertex, (V, 5), when the texture starts at the atlas's row `atlas_top`."""
    row_count, column_count, _ = part.points.shape
    u = np.linspace(0, atlas_width - 1, column_count)
    v = np.linspace(atlas_top, atlas_top + len(part.texture) - 1, row_count)
    normals = np.cross(np.gradient(part.points, axis=0), np.gradient(part.points, axis=1))
    normals /= np.linalg.norm(normals, axis=-1, keepdims=True) + 1e-9
    return np.dstack([*np.meshgrid(u, v), normals]).reshape(-1, raster.VERTEX_ATTRIBUTE_COUNT)


class Mesh:
    """Several parts as one list of triangles, with their textures stacked vertically into one atlas.

    Attributes:
        vertices: float32 (V, 3).
        vertex_attributes: float32 (V, 5): the position (u, v) in the atlas, in texels, and the unit normal.
        triangles: int32 (T, 3) indices into `vertices`.
        texture_atlas: float32 RGB, (height, width, 3).
        label_atlas: The uint8 segmentation class of each texel, (height, width).
    """

    def __init__(self, parts: list[MeshPart]) -> None:
        atlas_width = max(part.texture.shape[1] for part in parts)
        vertex_attributes = []
        triangles = []
        textures = []
        labels = []
        vertex_count = 0
        atlas_height = 0
        for part in parts:
            row_count, column_count, _ = part.points.shape
            texture_height = len(part.texture)
            vertex_attributes.append(_compute_vertex_attributes(part, atlas_width, atlas_height))
            triangles.append(_compute_grid_triangles(row_count, column_count) + vertex_count)
            textures.append(np.broadcast_to(part.texture, (texture_height, atlas_width, 3)))
            labels.append(np.broadcast_to(part.labels, (texture_height, atlas_width)))
            vertex_count += row_count * column_count
            atlas_height += texture_height
        self.vertices = np.concatenate([part.points.reshape(-1, 3) for part in parts]).astype(np.float32)
        self.vertex_attributes = np.concatenate(vertex_attributes).astype(np.float32)
        self.triangles = np.concatenate(triangles)
        self.texture_atlas = np.concatenate(textures).astype(np.float32)
        self.label_atlas = np.concatenate(labels).astype(np.uint8)


class RasterizedMesh:
    """A mesh that is rasterized once, from one pose, and can then be rendered under several lights.

    Args:
        mesh: The mesh.
        pose: The camera's direction from the head.
        image_transform: The 2x3 matrix from projected millimetres (x right and y down, as the camera sees the mesh) to
            the image's pixels.
        size: The image's side, in pixels.
    """

    def __init__(self, mesh: Mesh, pose: Pose, image_transform: np.ndarray, size: int) -> None:
        self._mesh = mesh
        self._size = size
        camera_axes = compute_camera_axes(pose)
        self._to_camera = camera_axes[2]
        supersampling = 2 if size <= _MAX_SUPERSAMPLED_SIDE else 1
        projection = np.vstack([supersampling * image_transform[:, :2] @ camera_axes[:2], self._to_camera])
        translation = np.append(supersampling * image_transform[:, 2] + (supersampling - 1) / 2, 0)
        vertices = mesh.vertices @ projection.astype(np.float32).T + translation.astype(np.float32)
        self._geometry_buffer = raster.rasterize_triangles(
            vertices, mesh.triangles, mesh.vertex_attributes, supersampling * size
        )
        self._coverage = self._geometry_buffer[raster.COVERAGE_PLANE]
        self._albedo = self._sample_atlas(mesh.texture_atlas, cv2.INTER_LINEAR)
        self._background_opacity = 1 - self._resize_to_output(self._coverage)[..., None]

    def _sample_atlas(self, atlas: np.ndarray, interpolation: int) -> np.ndarray:
        u = self._geometry_buffer[raster.TEXTURE_U_PLANE]
        v = self._geometry_buffer[raster.TEXTURE_V_PLANE]
        return cv2.remap(atlas, u, v, interpolation, borderMode=cv2.BORDER_REPLICATE)

    def _resize_to_output(self, image: np.ndarray) -> np.ndarray:
        return cv2.resize(image, (self._size, self._size), interpolation=cv2.INTER_AREA)

    def _compose_image(self, foreground: np.ndarray, background: np.ndarray, gain: np.ndarray | float) -> np.ndarray:
        """Return uint8 RGB. `foreground` is supersampled, and black where the mesh is absent."""
        image = self._resize_to_output(foreground) * gain + self._background_opacity * background
        return cv2.convertScaleAbs(np.maximum(image, 0), alpha=255)

    def render_unlit(self, background: np.ndarray) -> np.ndarray:
        """Return uint8 RGB, (size, size, 3), in the texture's own colours, over a `background` from 0 to 1."""
        return self._compose_image(self._albedo * self._coverage[..., None], background, gain=1.0)

    def render_lit(self, to_light: np.ndarray, ambient: float, background: np.ndarray, gain: np.ndarray) -> np.ndarray:
        """Return a shaded image, uint8 RGB (size, size, 3).

        Args:
            to_light: The unit vector toward the light, in the head's coordinates. As in M2FPA's capture rig, the light
                does not move with the camera.
            ambient: The strength of the ambient light, from 0 to 1.
            background: One RGB colour or an image, from 0 to 1.
            gain: The foreground's exposure factor for each colour channel.
        """
        foreground = raster.apply_lighting(self._geometry_buffer, self._albedo, self._to_camera, to_light, ambient)
        return self._compose_image(foreground, background, gain)

    def render_labels(self) -> np.ndarray:
        """Return the segmentation class of each pixel, uint8 (size, size). The background is 0."""
        labels = self._sample_atlas(self._mesh.label_atlas, cv2.INTER_NEAREST) * (self._coverage > 0)
        return cv2.resize(labels, (self._size, self._size), interpolation=cv2.INTER_NEAREST)
