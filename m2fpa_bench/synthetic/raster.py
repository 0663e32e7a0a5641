"""The software renderer's two inner loops, compiled with numba: rasterization and shading.

A geometry buffer is the output of `rasterize_triangles` for the vertex attributes of a `render.Mesh`: float32
(6, side, side). Its planes are the texture coordinates u and v, the normal's x, y and z, and the coverage, which is 1
where a triangle was drawn.
"""

import numpy as np
from numba import njit

TEXTURE_U_PLANE = 0
TEXTURE_V_PLANE = 1
_NORMAL_X_PLANE = 2
_NORMAL_Y_PLANE = 3
_NORMAL_Z_PLANE = 4
COVERAGE_PLANE = 5
VERTEX_ATTRIBUTE_COUNT = 5

# A triangle is skipped if twice its area, in square pixels, is below this.
_MIN_DOUBLE_AREA = 1e-9
# Pixels slightly outside a triangle are drawn too, so that rounding leaves no holes along shared edges.
_MIN_BARYCENTRIC_WEIGHT = -1e-4

# The strengths of the three lights that are added to the ambient one.
_FILL_STRENGTH = 0.27
_DIFFUSE_STRENGTH = 0.48
_SPECULAR_STRENGTH = 0.07
_SPECULAR_EXPONENT = 24
# A surface gets diffuse light until its cosine to the light falls to minus this, which softens the shadow's edge.
_DIFFUSE_WRAP = 0.25


@njit(cache=True, nogil=True, fastmath=True, error_model="numpy")
def rasterize_triangles(vertices: np.ndarray, triangles: np.ndarray, attributes: np.ndarray, side: int) -> np.ndarray:
    """Interpolate vertex attributes over the nearest triangle at every pixel, using a z-buffer.

    Args:
        vertices: (V, 3). x and y are in pixels, and a larger z is nearer to the camera.
        triangles: (T, 3) indices into `vertices`.
        attributes: (V, K) values for each vertex.
        side: The image's side, in pixels.

    Returns:
        float32 (K + 1, side, side): a plane for each attribute, then one that is 1 where a triangle was drawn.
    """
    attribute_count = attributes.shape[1]
    planes = np.zeros((attribute_count + 1, side, side), np.float32)
    z_buffer = np.full((side, side), -1e30, np.float32)
    for triangle_index in range(len(triangles)):
        # The triangle's three vertices are a, b and c.
        a = triangles[triangle_index, 0]
        b = triangles[triangle_index, 1]
        c = triangles[triangle_index, 2]
        ax = vertices[a, 0]
        ay = vertices[a, 1]
        bx = vertices[b, 0]
        by = vertices[b, 1]
        cx = vertices[c, 0]
        cy = vertices[c, 1]
        left = max(0, int(np.ceil(min(ax, bx, cx))))
        right = min(side - 1, int(np.floor(max(ax, bx, cx))))
        top = max(0, int(np.ceil(min(ay, by, cy))))
        bottom = min(side - 1, int(np.floor(max(ay, by, cy))))
        double_area = (bx - ax) * (cy - ay) - (cx - ax) * (by - ay)
        if left > right or top > bottom or abs(double_area) < _MIN_DOUBLE_AREA:
            continue
        # The barycentric weights of b and c are linear in the pixel's offset from a.
        weight_b_per_x = (cy - ay) / double_area
        weight_b_per_y = (ax - cx) / double_area
        weight_c_per_x = (ay - by) / double_area
        weight_c_per_y = (bx - ax) / double_area
        for y in range(top, bottom + 1):
            for x in range(left, right + 1):
                weight_b = (x - ax) * weight_b_per_x + (y - ay) * weight_b_per_y
                weight_c = (x - ax) * weight_c_per_x + (y - ay) * weight_c_per_y
                weight_a = 1 - weight_b - weight_c
                if min(weight_a, weight_b, weight_c) < _MIN_BARYCENTRIC_WEIGHT:
                    continue
                z = weight_a * vertices[a, 2] + weight_b * vertices[b, 2] + weight_c * vertices[c, 2]
                if z > z_buffer[y, x]:
                    z_buffer[y, x] = z
                    for plane in range(attribute_count):
                        planes[plane, y, x] = (
                            weight_a * attributes[a, plane]
                            + weight_b * attributes[b, plane]
                            + weight_c * attributes[c, plane]
                        )
                    planes[attribute_count, y, x] = 1
    return planes


@njit(cache=True, nogil=True, fastmath=True, error_model="numpy")
def apply_lighting(
    geometry_buffer: np.ndarray, albedo: np.ndarray, to_camera: np.ndarray, to_light: np.ndarray, ambient: float
) -> np.ndarray:
    """Shade each covered pixel by the Blinn-Phong model, with one directional light and a fill light at the camera.

    Args:
        geometry_buffer: (6, side, side), as the module's docstring describes.
        albedo: The surface's RGB colour from 0 to 1, (side, side, 3).
        to_camera: The unit vector toward the camera, in the normals' coordinates.
        to_light: The unit vector toward the light, likewise.
        ambient: The strength of the ambient light.

    Returns:
        RGB like `albedo`, and black where nothing was drawn.
    """
    image = np.zeros_like(albedo)
    halfway = (to_camera + to_light) / (np.sqrt(((to_camera + to_light) ** 2).sum()) + 1e-6)
    for y in range(len(albedo)):
        for x in range(len(albedo)):
            if geometry_buffer[COVERAGE_PLANE, y, x] == 0:
                continue
            nx = geometry_buffer[_NORMAL_X_PLANE, y, x]
            ny = geometry_buffer[_NORMAL_Y_PLANE, y, x]
            nz = geometry_buffer[_NORMAL_Z_PLANE, y, x]
            camera_dot = nx * to_camera[0] + ny * to_camera[1] + nz * to_camera[2]
            # This factor normalizes the interpolated normal, and flips it if it faces away from the camera.
            normalizer = (1 if camera_dot >= 0 else -1) / (np.sqrt(nx * nx + ny * ny + nz * nz) + 1e-6)
            light_cosine = (nx * to_light[0] + ny * to_light[1] + nz * to_light[2]) * normalizer
            diffuse = max(0.0, (light_cosine + _DIFFUSE_WRAP) / (1 + _DIFFUSE_WRAP))
            halfway_cosine = (nx * halfway[0] + ny * halfway[1] + nz * halfway[2]) * normalizer
            specular = max(0.0, halfway_cosine) ** _SPECULAR_EXPONENT
            for channel in range(3):
                illumination = ambient + _FILL_STRENGTH * camera_dot * normalizer + _DIFFUSE_STRENGTH * diffuse
                image[y, x, channel] = albedo[y, x, channel] * illumination + _SPECULAR_STRENGTH * specular
    return image


def compile_kernels() -> None:
    """Compile both loops, or load them from numba's cache. Call it before forking, so that no worker repeats it."""
    vertices = np.zeros((1, 3), np.float32)
    attributes = np.zeros((1, VERTEX_ATTRIBUTE_COUNT), np.float32)
    geometry_buffer = rasterize_triangles(vertices, np.zeros((0, 3), np.int32), attributes, 1)
    apply_lighting(geometry_buffer, np.zeros((1, 1, 3), np.float32), np.ones(3), np.ones(3), 0.5)
