"""ICT-FaceKit's 3-D morphable head model: a mean mesh, and modes of variation that are added to it.

Coordinates are in centimetres, with x to the image's right, y down, and z toward the viewer.
"""

import json
from functools import cached_property
from pathlib import Path

import numpy as np

from m2fpa_bench.core import fingerprint
from m2fpa_bench.core.weights import WeightsFile
from m2fpa_bench.store.cache import get_or_compute

# The names of the model's OBJ files, each a whole mesh with one mode applied.
IDENTITY_MODE_NAMES = [f"identity{number:03}" for number in range(12)]
EXPRESSION_MODE_NAMES = ["jawOpen", "mouthSmile_L", "mouthSmile_R"]
_NEUTRAL_MESH_NAME = "generic_neutral_mesh"
# Ranges of vertex indices in the files. The face is the head without its ears and neck.
_FACE_VERTICES = np.s_[:6706]
_HEAD_VERTICES = np.s_[:11248]
_EYEBALL_VERTICES = np.s_[21451:24591]
# The files have y pointing up.
_FLIP_Y_AXIS = np.array([1, -1, 1], np.float32)
_MIN_NORMAL_LENGTH = 1e-9


def _read_obj_lines(path: Path, keyword: str) -> list[str]:
    return [line for line in path.read_text().splitlines() if line.startswith(f"{keyword} ")]


def _read_obj_vertices(path: Path) -> np.ndarray:
    return np.loadtxt(_read_obj_lines(path, "v"), np.float32, usecols=(1, 2, 3))


def _read_obj_triangles(path: Path) -> np.ndarray:
    """Return the vertex indices (triangle count, 3) of the file's polygons, each split into a fan of triangles."""
    triangles = []
    for line in _read_obj_lines(path, "f"):
        # A corner is written as vertex/texture/normal, each counted from 1.
        corners = [int(corner.partition("/")[0]) - 1 for corner in line.split()[1:]]
        for index in range(1, len(corners) - 1):
            triangles.append((corners[0], corners[index], corners[index + 1]))
    return np.array(triangles, np.int32)


class MorphableHead:
    """The head and its eyeballs, loaded from ICT-FaceKit's directory at `weights_file.path`.

    Attributes:
        mean_vertices: (vertex count, 3), the mean head.
        modes: (15, vertex count, 3), the offsets of the 12 identity modes and then the 3 expression modes.
        triangles: (triangle count, 3), vertex indices.
        landmark_indices: (68,), the vertices of the standard 68 facial landmarks.
    """

    def __init__(self, weights_file: WeightsFile) -> None:
        mesh_names = [_NEUTRAL_MESH_NAME, *IDENTITY_MODE_NAMES, *EXPRESSION_MODE_NAMES]
        mesh_paths = [weights_file.path / f"{name}.obj" for name in mesh_names]
        # Parsing the OBJ files is slow, so `get_or_compute` caches the arrays on disk.
        cache_key = fingerprint.hash_values(weights_file.sha256)
        all_meshes = get_or_compute(
            "ICT-FaceKit's vertices", cache_key, lambda: np.array([_read_obj_vertices(path) for path in mesh_paths])
        )
        all_triangles = get_or_compute("ICT-FaceKit's triangles", cache_key, lambda: _read_obj_triangles(mesh_paths[0]))

        used_indices = np.r_[_HEAD_VERTICES, _EYEBALL_VERTICES]
        meshes = all_meshes[:, used_indices] * _FLIP_Y_AXIS
        self.mean_vertices = meshes[0]
        self.modes = meshes[1:] - meshes[0]
        is_triangle_used = np.isin(all_triangles, used_indices).all(axis=1)
        self.triangles = np.searchsorted(used_indices, all_triangles[is_triangle_used]).astype(np.int32)
        vertex_groups = json.loads((weights_file.path / "vertex_indices.json").read_text())
        self.landmark_indices = np.array(vertex_groups["idx_to_landmark_verts"])

    @cached_property
    def face_triangles(self) -> np.ndarray:
        """The `triangles` of the face and the eyeballs, without the scalp, ears and neck."""
        max_vertex_indices = self.triangles.max(axis=1)
        is_face = max_vertex_indices < _FACE_VERTICES.stop
        is_eyeball = max_vertex_indices >= _HEAD_VERTICES.stop
        return self.triangles[is_face | is_eyeball]

    @cached_property
    def normals(self) -> np.ndarray:
        """The mean head's outward unit normals (vertex count, 3)."""
        first_corners, second_corners, third_corners = self.mean_vertices[self.triangles.T]
        triangle_normals = np.cross(third_corners - first_corners, second_corners - first_corners)
        normal_sums = np.zeros_like(self.mean_vertices)
        np.add.at(normal_sums, self.triangles.T, triangle_normals)
        return normal_sums / np.linalg.norm(normal_sums, axis=1, keepdims=True).clip(_MIN_NORMAL_LENGTH)

    def compute_vertices(self, coefficients: np.ndarray) -> np.ndarray:
        """Return the vertices of the mean head plus the `modes`, weighted by `coefficients` (15,)."""
        return self.mean_vertices + np.tensordot(coefficients.astype(np.float32), self.modes, 1)
