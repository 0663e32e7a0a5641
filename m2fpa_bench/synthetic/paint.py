"""The textures and segmentation labels of a synthetic person, for the parts that `synthetic.head` builds.

Colours are RGB from 0 to 1, and a texel is a pixel of a texture. Features are painted as functions of each texel's
position on the skull: (x, y) in millimetres, with y = 0 at eye level, or the azimuth in radians from the nose. Two
functions give their soft shapes:

- `compute_gaussian(distance, width)` is a spot of that width.
- `compute_smoothstep(depth, softness)` fills the region in which `depth` is positive, with an edge of that softness.

The unnamed numbers are hand-tuned. Inside those two calls they are lengths, and outside they are opacities. All noise
comes from one generator, so reordering the calls of `_generate_noise` changes the images.
"""

import cv2
import numpy as np
from numpy.typing import ArrayLike

from m2fpa_bench.dataset import labels
from m2fpa_bench.synthetic import head
from m2fpa_bench.synthetic.head import MouthGeometry, compute_gaussian, compute_smoothstep
from m2fpa_bench.synthetic.person import Expression, Person, TextureParameters
from m2fpa_bench.synthetic.render import Mesh, MeshPart

_SKIN_PALETTE = [(0.95, 0.79, 0.68), (0.87, 0.67, 0.53), (0.73, 0.52, 0.38), (0.52, 0.35, 0.25)]
_HAIR_PALETTE = [(0.07, 0.06, 0.06), (0.17, 0.11, 0.08), (0.35, 0.21, 0.12), (0.55, 0.3, 0.14), (0.76, 0.61, 0.36)]
_IRIS_PALETTE = [(0.13, 0.08, 0.05), (0.36, 0.21, 0.1), (0.33, 0.42, 0.24), (0.3, 0.48, 0.66)]
_SHIRT_COLOR = (0.2, 0.23, 0.28)
_LASH_COLOR = (0.09, 0.06, 0.05)
_SCLERA_COLOR = (0.9, 0.88, 0.86)
_PUPIL_COLOR = (0.02, 0.02, 0.02)
_HIGHLIGHT_COLOR = (1, 1, 1)
_MOUTH_CAVITY_COLOR = (0.2, 0.06, 0.06)
_TEETH_COLOR = (0.9, 0.87, 0.8)
# Grey levels, from 0 to 1.
_GREY_HAIR_LEVEL = 0.66
_GLASSES_LEVEL = 0.1
# Per-channel factors, relative to the skin's colour.
_WARMTH_GAIN = np.array([0.02, 0, -0.06], np.float32)
_SHADOW_ABSORPTION = np.array([0.9, 1.05, 1.05], np.float32)
_LIP_ABSORPTION = np.array([0.16, 0.5, 0.38])
_BLUSH_TINT = np.array([0.95, 0.62, 0.62])
_EAR_TINT = np.array([0.98, 0.9, 0.88])
# A texel takes the label of paint that is at least this opaque.
_MIN_LABEL_OPACITY = 0.4
_EYE_EDGE_SOFTNESS = 0.6
_IRIS_RADIUS = 6.1
_PUPIL_RADIUS = 2.4


def _interpolate_palette(palette: list[tuple[float, float, float]], position: float) -> np.ndarray:
    """Return the colour at `position`, from 0 (the first entry) to 1 (the last)."""
    entry_positions = np.linspace(0, 1, len(palette))
    return np.array([np.interp(position, entry_positions, channel) for channel in np.transpose(palette)], np.float32)


def _compute_skin_color(texture: TextureParameters) -> np.ndarray:
    return _interpolate_palette(_SKIN_PALETTE, texture.skin_tone) * (1 + texture.skin_warmth * _WARMTH_GAIN)


def _compute_hair_color(texture: TextureParameters) -> np.ndarray:
    color = _interpolate_palette(_HAIR_PALETTE, texture.hair_tone**1.4)  # The exponent makes dark hair more common.
    return color + max(texture.grey_hair_strength, 0) * (_GREY_HAIR_LEVEL - color)


def _compute_facial_hair_color(texture: TextureParameters) -> np.ndarray:
    return 0.75 * _compute_hair_color(texture)


def _generate_noise(rng: np.random.Generator, row_count: int, column_count: int, side: int) -> np.ndarray:
    """Return a grid of standard normal values, enlarged smoothly to (side, side). A coarser grid gives larger blobs."""
    grid = rng.standard_normal((row_count, column_count), np.float32)
    return cv2.resize(grid, (side, side), interpolation=cv2.INTER_CUBIC)


def _generate_hair_texture(rng: np.random.Generator, texture: TextureParameters, side: int) -> np.ndarray:
    """Return the hair's colour with vertical streaks, (side, side, 3)."""
    strands = _generate_noise(rng, 9, 200, side)
    locks = _generate_noise(rng, 6, 40, side)
    brightness = 1 + 0.13 * strands + 0.08 * locks
    return _compute_hair_color(texture) * brightness[..., None]


class _Canvas:
    """The head's texture, or a part of it, which is painted in place.

    Attributes:
        colors: RGB, (rows, columns, 3).
        labels: The segmentation class of each texel, (rows, columns).
        points: The position of each texel on the skull, (rows, columns, 3).
        x: The x of `points`.
        y: The y of `points`.
    """

    def __init__(self, colors: np.ndarray, texel_labels: np.ndarray, points: np.ndarray) -> None:
        self.colors = colors
        self.labels = texel_labels
        self.points = points
        self.x = np.ascontiguousarray(points[..., 0])
        self.y = np.ascontiguousarray(points[..., 1])

    def crop_face_band(self, top_y: float, bottom_y: float) -> "_Canvas":
        """Return the front of the head between two heights. It shares this canvas's memory, and is faster to paint."""
        first_row, end_row = np.searchsorted(-self.y[:, 0], [-top_y, -bottom_y])
        side = len(self.x)
        window = np.s_[first_row:end_row, side // 5 : -side // 5]
        return _Canvas(self.colors[window], self.labels[window], self.points[window])

    def blend_color(self, color: ArrayLike, opacity: np.ndarray, label: int | None = None) -> None:
        """Blend `color` in by each texel's `opacity`, and set `label` where that exceeds `_MIN_LABEL_OPACITY`."""
        self.colors += opacity[..., None] * (np.asarray(color, np.float32) - self.colors)
        if label is not None:
            self.labels[opacity > _MIN_LABEL_OPACITY] = label

    def add_shadow(self, strength: np.ndarray) -> None:
        """Darken each texel by its `strength`, from 0 to 1. Shadows on skin are slightly red."""
        self.colors *= 1 - strength[..., None] * _SHADOW_ABSORPTION


def _paint_eyes(canvas: _Canvas, person: Person, expression: Expression) -> None:
    texture = person.texture
    # Offsets from the nearer eye's centre: outward, and above the slanted line through its corners.
    dx = abs(canvas.x) - person.shape.eye_x
    dy = canvas.y - texture.eye_slope * dx
    canvas.add_shadow(texture.eye_shadow_strength * compute_gaussian(dx, 19) * compute_gaussian(dy + 1, 13))

    # Each eyelid is a parabola.
    half_height = texture.eye_half_height * (1 + 0.35 * expression.surprise - 0.2 * expression.smile)
    upper_lid_height = half_height * (1 - (dx / texture.eye_half_width) ** 2)
    lower_lid_depth = 0.8 * upper_lid_height
    crease = 0.22 * compute_gaussian(dy - lower_lid_depth - 4.5, 1.1) * compute_gaussian(dx, texture.eye_half_width)
    canvas.add_shadow(crease)
    depth_in_lashes = np.minimum(upper_lid_height + texture.lash_thickness - dy, dy + lower_lid_depth + 0.5)
    canvas.blend_color(_LASH_COLOR, compute_smoothstep(depth_in_lashes, _EYE_EDGE_SOFTNESS), labels.EYE)

    # The eyeball shows between the lids. The upper lid shades the sclera, and the iris darkens toward its edge.
    eyeball = compute_smoothstep(np.minimum(upper_lid_height - dy, dy + lower_lid_depth), _EYE_EDGE_SOFTNESS)
    radius = np.hypot(dx, canvas.y - 0.5)
    canvas.blend_color(_SCLERA_COLOR, eyeball * (1 - 0.45 * compute_smoothstep(dy - 0.7 * upper_lid_height, 2)))
    iris_brightness = 1.15 - 0.6 * compute_smoothstep(radius - 5, 1.5)
    iris_color = _interpolate_palette(_IRIS_PALETTE, texture.iris_tone) * iris_brightness[..., None]
    canvas.blend_color(iris_color, eyeball * compute_smoothstep(_IRIS_RADIUS - radius, _EYE_EDGE_SOFTNESS))
    canvas.blend_color(_PUPIL_COLOR, eyeball * compute_smoothstep(_PUPIL_RADIUS - radius, _EYE_EDGE_SOFTNESS))
    highlight = compute_smoothstep(1 - np.hypot(dx - 1.5, canvas.y - 2.2), _EYE_EDGE_SOFTNESS)
    canvas.blend_color(_HIGHLIGHT_COLOR, eyeball * 0.8 * highlight)


def _paint_brows(canvas: _Canvas, person: Person, expression: Expression) -> None:
    texture = person.texture
    dx = abs(canvas.x) - person.shape.eye_x
    position = (dx - 2) / texture.brow_half_length  # From -1 at the brow's inner end to 1 at its outer end.
    arch = texture.brow_arch_height * (0.5 - position**2)
    center_y = texture.brow_y + 6 * expression.surprise + arch + texture.brow_slope * dx
    half_thickness = texture.brow_half_thickness * (0.85 - 0.3 * position)
    brow = compute_smoothstep(half_thickness - abs(canvas.y - center_y), 1.2) * compute_smoothstep(
        1 - abs(position), 0.15
    )
    canvas.blend_color(0.6 * _compute_hair_color(texture), 0.9 * brow, labels.BROW)


def _paint_forehead_wrinkles(canvas: _Canvas, texture: TextureParameters) -> None:
    stripes = max(texture.forehead_wrinkle_strength, 0) * compute_smoothstep(np.sin(canvas.y * 0.7) - 0.6, 0.4)
    canvas.add_shadow(stripes * compute_gaussian(canvas.y - 42, 14) * compute_gaussian(canvas.x, 42))


def _paint_nose(canvas: _Canvas, person: Person) -> None:
    abs_x = abs(canvas.x)
    dy = canvas.y + person.shape.nose_drop  # The height above the nose tip.
    half_width = person.shape.nose_half_width
    nostrils = 0.72 * compute_gaussian(abs_x - 0.52 * half_width, 0.26 * half_width) * compute_gaussian(dy + 7.5, 2.3)
    canvas.add_shadow(nostrils)
    # The crease around each nostril's wing is the outer arc of a ring.
    distance_from_wing = np.hypot(abs_x - 0.7 * half_width, 0.8 * (dy + 3))
    canvas.add_shadow(
        0.2 * compute_gaussian(distance_from_wing - 7, 1.8) * compute_smoothstep(abs_x - 0.8 * half_width, 2)
    )
    # The labelled region narrows from the tip to the bridge.
    label_half_width = np.interp(dy, [0, 35], [half_width + 2, 7])
    canvas.labels[(abs_x < label_half_width) & (dy > -11) & (canvas.y < 5)] = labels.NOSE


def _paint_nasolabial_folds(canvas: _Canvas, person: Person, expression: Expression, mouth: MouthGeometry) -> None:
    """Paint the creases that run from beside the mouth's corners up to the nostrils."""
    shape = person.shape
    fold_x = np.interp(
        canvas.y,
        [-shape.mouth_drop - 8, -shape.mouth_drop + 12, -shape.nose_drop],
        [mouth.half_width + 8, mouth.half_width + 5, shape.nose_half_width + 3],
    )
    strength = person.texture.nasolabial_fold_strength + 0.12 * expression.smile
    fold = strength * compute_gaussian(abs(canvas.x) - fold_x, 2.6)
    canvas.add_shadow(fold * compute_gaussian(canvas.y + shape.mouth_drop - 14, 17))


def _paint_moustache_and_goatee(canvas: _Canvas, person: Person, mouth: MouthGeometry) -> None:
    shape = person.shape
    texture = person.texture
    abs_x = abs(canvas.x)
    dy = canvas.y - mouth.line_y
    above_mouth = compute_smoothstep(dy - mouth.half_opening - 2, 2)
    below_nose = compute_smoothstep(-shape.nose_drop - 12 - 0.25 * abs_x - canvas.y, 2.5)
    moustache = above_mouth * below_nose * compute_smoothstep(mouth.half_width + 5 - abs_x, 4)
    below_lower_lip = compute_smoothstep(-dy - mouth.half_opening - shape.lip_thickness - 4, 4)
    goatee = below_lower_lip * compute_smoothstep(mouth.half_width - 2 - abs_x, 6)
    opacity = np.maximum(max(texture.moustache_strength, 0) * moustache, max(texture.goatee_strength, 0) * goatee)
    canvas.blend_color(_compute_facial_hair_color(texture), opacity)


def _paint_lips_and_teeth(canvas: _Canvas, person: Person, mouth: MouthGeometry) -> None:
    lip_thickness = person.shape.lip_thickness
    abs_x = abs(canvas.x)
    dy = canvas.y - mouth.line_y
    taper = np.clip(1 - (abs_x / mouth.half_width) ** 2, 0, 1)  # From 1 at the middle to 0 at the corners.
    half_gap = mouth.half_opening * taper**0.6
    between_corners = compute_smoothstep(mouth.half_width - abs_x, 1)

    # The upper lip has a notch at its middle, and is darker than the lower one.
    upper_thickness = lip_thickness * taper**0.7 * (0.85 - 0.2 * compute_gaussian(abs_x, 3.5))
    lower_thickness = 1.15 * lip_thickness * taper**0.6
    lip_color = _compute_skin_color(person.texture) * (1 - person.texture.lip_redness * _LIP_ABSORPTION)
    lip_brightness = 0.84 + 0.1 * compute_smoothstep(-dy, 2)
    depth_in_lips = np.minimum(half_gap + upper_thickness - dy, dy + half_gap + lower_thickness)
    canvas.blend_color(
        lip_color * lip_brightness[..., None], between_corners * compute_smoothstep(depth_in_lips, 0.9), labels.LIP
    )

    canvas.blend_color(
        _MOUTH_CAVITY_COLOR, between_corners * compute_smoothstep(half_gap + 0.6 - abs(dy), 0.7), labels.MOUTH
    )
    # The upper teeth fill the top 5.5 mm of the gap, across three quarters of the mouth.
    depth_in_teeth = np.minimum(half_gap - 0.8 - abs(dy), dy - half_gap + 5.5)
    canvas.blend_color(
        _TEETH_COLOR, compute_smoothstep(depth_in_teeth, 0.6) * compute_smoothstep(0.75 * mouth.half_width - abs_x, 3)
    )


def _create_skin_canvas(person: Person, points: np.ndarray, azimuths: np.ndarray, rng: np.random.Generator) -> _Canvas:
    """Return a canvas over the skull's `points`, painted with mottled skin, blush and freckles."""
    texture = person.texture
    side = len(points)
    skin_color = _compute_skin_color(texture)
    blotches = _generate_noise(rng, 12, 16, side)
    grain = _generate_noise(rng, 150, 150, side)
    brightness = 1 + 0.022 * (blotches + blotches[:, ::-1]) + 0.012 * grain  # The blotches are symmetric.
    canvas = _Canvas(skin_color * brightness[..., None], np.full((side, side), labels.SKIN, np.uint8), points)

    cheeks = compute_gaussian(abs(azimuths) - 0.65, 0.35) * compute_gaussian(canvas.y + 32, 20)
    canvas.blend_color(skin_color * _BLUSH_TINT, texture.blush_strength * 1.6 * cheeks)
    freckles = max(texture.freckle_strength, 0) * compute_smoothstep(_generate_noise(rng, 90, 120, side) - 1, 0.4)
    canvas.add_shadow(freckles * compute_gaussian(azimuths, 0.9) * compute_gaussian(canvas.y + 22, 22))
    return canvas


def _paint_beard(canvas: _Canvas, person: Person, azimuths: np.ndarray, rng: np.random.Generator) -> None:
    # The beard's upper edge rises from below the mouth to the sideburns, and the beard ends at the ears.
    mouth_y = -person.shape.mouth_drop
    edge_y = np.interp(abs(azimuths), [0, 0.45, 0.8, 1.35], [mouth_y - 16, mouth_y - 4, -52, -15])
    beard = compute_smoothstep(edge_y.astype(np.float32) - canvas.y, 9) * compute_smoothstep(1.55 - abs(azimuths), 0.12)
    density = np.clip(0.95 + 0.12 * _generate_noise(rng, 120, 200, len(azimuths)), 0, 1)
    opacity = max(person.texture.beard_strength, 0) * beard * density
    canvas.blend_color(_compute_facial_hair_color(person.texture), opacity)


def _paint_scalp_hair(canvas: _Canvas, person: Person, azimuths: np.ndarray, rng: np.random.Generator) -> None:
    """Paint the hair, with a ragged hairline that casts a shadow."""
    side = len(azimuths)
    height_above_hairline = head.compute_height_above_hairline(person.shape, canvas.points, azimuths)
    depth_in_hair = height_above_hairline + 1.6 * _generate_noise(rng, 5, 130, side)
    canvas.add_shadow(0.2 * compute_smoothstep(depth_in_hair + 3, 6))
    canvas.blend_color(
        _generate_hair_texture(rng, person.texture, side), compute_smoothstep(depth_in_hair, 2), labels.HAIR
    )


def _paint_head(person: Person, expression: Expression, side: int) -> _Canvas:
    """Return the head's finished texture, of `side` by `side` texels."""
    rng = np.random.default_rng(person.noise_seed)
    azimuths = head.compute_azimuths(side)
    canvas = _create_skin_canvas(person, head.build_skull(person.shape, expression, side, side), azimuths, rng)
    _paint_beard(canvas, person, azimuths, rng)
    _paint_nose(canvas.crop_face_band(top_y=8, bottom_y=-60), person)

    upper_face = canvas.crop_face_band(top_y=70, bottom_y=-30)
    _paint_eyes(upper_face, person, expression)
    _paint_brows(upper_face, person, expression)
    _paint_forehead_wrinkles(upper_face, person.texture)

    lower_face = canvas.crop_face_band(top_y=-30, bottom_y=-200)
    mouth = head.compute_mouth_geometry(person.shape, expression, lower_face.x)
    _paint_nasolabial_folds(lower_face, person, expression, mouth)
    _paint_moustache_and_goatee(lower_face, person, mouth)
    _paint_lips_and_teeth(lower_face, person, mouth)

    _paint_scalp_hair(canvas, person, azimuths, rng)
    return canvas


def _build_neck_and_ears(person: Person) -> list[MeshPart]:
    """Return the neck and the two ears. Their textures are one texel wide, and vary only along the grids' rows."""
    skin_color = _compute_skin_color(person.texture)
    row_fractions = np.linspace(0, 1, 64, dtype=np.float32)[:, None, None]
    # The chin shades the top third of the neck's grid, and the shirt starts at 55%.
    neck_skin = skin_color * (0.62 + 0.33 * compute_smoothstep(row_fractions - 0.33, 0.17))
    shirt_opacity = compute_smoothstep(row_fractions - 0.55, 0.015)
    neck_texture = neck_skin * (1 - shirt_opacity) + shirt_opacity * np.array(_SHIRT_COLOR, np.float32)
    neck_labels = np.where(shirt_opacity[..., 0] > 0.5, labels.CLOTHES, labels.NECK)
    # An ear is dark at its centre, and has a groove inside its rim.
    ear_brightness = (
        0.5 + 0.5 * compute_smoothstep(row_fractions - 0.3, 0.3) - 0.2 * compute_gaussian(row_fractions - 0.65, 0.09)
    )
    ear_texture = skin_color * _EAR_TINT * ear_brightness
    return [
        MeshPart(head.build_neck(person.shape), neck_texture, neck_labels),
        MeshPart(head.build_ear(person.shape, -1), ear_texture, labels.EAR),
        MeshPart(head.build_ear(person.shape, 1), ear_texture, labels.EAR),
    ]


def build_textured_mesh(person: Person, expression: Expression, texture_side: int) -> tuple[Mesh, np.ndarray]:
    """Build everything that is rendered of a person: head, neck, ears, long hair and glasses.

    Args:
        person: The identity.
        expression: The expression, and whether the person wears glasses.
        texture_side: The side of the head's texture, in texels.

    Returns:
        The mesh, and its five landmarks, (5, 3), in millimetres.
    """
    surface = head.build_head_surface(person.shape, expression)
    canvas = _paint_head(person, expression, texture_side)
    parts = [MeshPart(surface, canvas.colors, canvas.labels), *_build_neck_and_ears(person)]
    if person.shape.hair_length > 0:
        hair_texture = _generate_hair_texture(np.random.default_rng(person.noise_seed), person.texture, texture_side)
        # The streaks are vertical, so every fourth row suffices.
        parts.append(MeshPart(head.build_long_hair(person.shape), hair_texture[::4], labels.HAIR))
    if expression.has_glasses:
        wire_texture = np.full((2, 1, 3), _GLASSES_LEVEL)
        wires = head.build_glasses(person.shape, person.texture)
        parts += [MeshPart(wire, wire_texture, labels.GLASSES) for wire in wires]
    return Mesh(parts), head.compute_landmarks(person.shape, expression, surface)
