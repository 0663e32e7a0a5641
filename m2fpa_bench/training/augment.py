"""Seeded data augmentation of one training item.

The result depends only on the item and its random generator, so a resumed run repeats it exactly. Any change to the
order of the random draws changes the weights that existing runs continue to.

The crop frame is the aligned square face crop, whose reference size is 128 pixels. Its fill is the black area that lies
beyond the edge of the source photograph.

An item is an input image with its target, usually the real frontal image of the same subject under the same conditions.
Its `angles` are (pitch, yaw) in degrees, and its `pose` is those angles rounded to bins. With negative yaw the nose
points to the image's left. Clutter is a random pattern of coloured patches and lines.
"""

from typing import Annotated, Literal

import cv2
import numpy as np
from pydantic import ConfigDict, Field, NonNegativeFloat

from m2fpa_bench.core import frame
from m2fpa_bench.core.records import StrictModel
from m2fpa_bench.training.batch import TrainingItem

Probability = Annotated[float, Field(ge=0, le=1)]

_BLACK = np.zeros(3)
# Every uint8 intensity, scaled to [0, 1], (256, 1).
_INTENSITY_LEVELS = np.arange(256)[:, None] / 255
# Mirroring keeps the pitch and negates the yaw.
_MIRRORED_ANGLE_SIGNS = np.array([1, -1], np.float32)

# The y of a face's centre, from the top, and the face's radius, as fractions of the crop's size.
_FACE_CENTRE_Y = 0.55
_FACE_RADIUS = 0.3

# The background is segmented in a copy of this size, in pixels.
_SEGMENTATION_SIZE = 64
# Beyond this yaw, in degrees, the back of the head covers one side edge of the crop.
_MAX_FRONTAL_YAW = 20
# The largest differences from the background's colour that still count as background, in uint8 levels.
_MAX_BRIGHTNESS_DIFFERENCE = 32
_MAX_TINT_DIFFERENCE = 9

# The largest top, bottom, left and right margins that `cut_off` removes, as fractions of the crop's size.
_MAX_CUT_OFF_MARGINS = (0.27, 0.15, 0.3, 0.3)
# The probability that `cut_off` leaves an edge unchanged, drawn separately for each of the four.
_UNCUT_EDGE_PROBABILITY = 0.3
_CUT_OFF_ROTATION_STD_RADIANS = 0.15


class Augmentation(StrictModel):
    """The augmentation settings of a method. Calling an instance augments one item. The default changes nothing.

    `mirror`, `colour` and `background` also change the target; the others change only the input. The input's fill stays
    black.

    Attributes:
        mirror: The probability of a horizontal flip.
        colour: The relative strength of a random change of gain, gamma, offset and saturation. 0 disables it.
        shift: The largest translation, zoom and rotation, as the displacement of the face's edge in pixels of the
            128-pixel frame.
        landmark_noise: The mean standard deviation of the noise on the landmarks, in pixels of the 128-pixel frame.
        no_landmarks: The probability that the standard landmark positions of a frontal face replace the input's.
        background: The probability that random clutter replaces a plain background.
        light: The probability of uneven lighting.
        occlusion: The probability that one or two ellipses of clutter cover a part of the image.
        cut_off: The probability that the crop's margins become black, as if the photograph ended close to the face.
        blur: The probability of a lower resolution with sensor noise.
    """

    model_config = ConfigDict(allow_inf_nan=False)

    mirror: Probability = 0
    colour: NonNegativeFloat = 0
    shift: NonNegativeFloat = 0
    landmark_noise: NonNegativeFloat = 0
    no_landmarks: Probability = 0
    background: Probability = 0
    light: Probability = 0
    occlusion: Probability = 0
    cut_off: Probability = 0
    blur: Probability = 0

    def __call__(self, item: TrainingItem, rng: np.random.Generator) -> TrainingItem:
        """Return an augmented copy of `item`, drawing all random values from `rng`."""
        item = item.copy()
        size = len(item["input"])
        is_black = cv2.inRange(item["input"], _BLACK, _BLACK) > 0
        fill_mask = frame.compute_padding_mask(is_black).view(np.uint8)

        if rng.random() < self.mirror:
            _mirror_item(item)
            fill_mask = cv2.flip(fill_mask, 1)
        if rng.random() < self.background:
            _replace_background(item, rng)
        if self.colour:
            _apply_colour_jitter(item, rng, self.colour)
        if self.shift:
            matrix = _sample_shift_matrix(size, rng, self.shift * size / frame.DEFAULT_SIZE)
            item["input"] = _warp_image(item["input"], matrix)
            item["landmarks"] = frame.transform_points(item["landmarks"], matrix)
            fill_mask = _warp_image(255 * fill_mask, matrix) // 255
        if rng.random() < self.light:
            item["input"] = _apply_uneven_lighting(item["input"], rng)
        if rng.random() < self.occlusion:
            item["input"] = _add_occlusions(item["input"], rng)
        if rng.random() < self.blur:
            item["input"] = _reduce_resolution(item["input"], rng)
        if rng.random() < self.cut_off:
            fill_mask = fill_mask | _sample_cut_off_mask(size, rng)
        item["input"] = cv2.bitwise_and(item["input"], item["input"], mask=1 - fill_mask)

        item["landmarks"] = self._augment_landmarks(item["landmarks"], size, rng).astype(np.float32)
        if "target_landmarks" in item:
            item["target_landmarks"] = item["target_landmarks"].astype(np.float32)
        return item

    def _augment_landmarks(self, landmarks: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
        """Return `landmarks` with Gaussian noise or, with the probability `no_landmarks`, the frame's template."""
        noise_std = self.landmark_noise * rng.uniform(0, 2) * size / frame.DEFAULT_SIZE
        noise = rng.normal(0, noise_std, (5, 2))
        if rng.random() < self.no_landmarks:
            return frame.get_landmark_template(size)
        return landmarks + noise


def _get_image_keys(item: TrainingItem) -> list[Literal["input", "target"]]:
    return ["input", "target"] if "target" in item else ["input"]


def _mirror_item(item: TrainingItem) -> None:
    """Flip the images, masks, angles and landmarks of `item` horizontally, in place."""
    size = len(item["input"])
    item["input"] = cv2.flip(item["input"], 1)
    item["pose"] = item["pose"] * _MIRRORED_ANGLE_SIGNS
    item["angles"] = item["angles"] * _MIRRORED_ANGLE_SIGNS
    # float64 is the dtype in which a shift then transforms the landmarks.
    item["landmarks"] = frame.mirror_landmarks(item["landmarks"].astype(np.float64), size)
    if "target" in item:
        item["target"] = cv2.flip(item["target"], 1)
        item["target_pose"] = item["target_pose"] * _MIRRORED_ANGLE_SIGNS
        item["target_angles"] = item["target_angles"] * _MIRRORED_ANGLE_SIGNS
        item["target_landmarks"] = frame.mirror_landmarks(item["target_landmarks"].astype(np.float64), size)
    if "masks" in item:
        item["masks"] = cv2.flip(item["masks"], 1)


def _apply_colour_jitter(item: TrainingItem, rng: np.random.Generator, strength: float) -> None:
    """Apply one random change of saturation and tone curve to the input and the target, in place."""
    log_exposure = rng.uniform(-1.3, 0.7)
    log_white_balance = rng.uniform(-0.35, 0.35, 3)
    channel_gains = np.exp(strength * (log_exposure + log_white_balance))
    gamma = np.exp(strength * rng.uniform(-1, 1.4))
    offset = strength * rng.uniform(-0.1, 0.1)
    tone_curve = _INTENSITY_LEVELS**gamma * channel_gains + offset
    lookup_table = (255 * tone_curve).clip(0, 255).astype(np.uint8)[None]

    saturation = max(0.0, 1 + strength * rng.uniform(-2.2, 1.5))
    saturation_matrix = saturation * np.eye(3) + (1 - saturation) / 3
    for key in _get_image_keys(item):
        item[key] = cv2.LUT(cv2.transform(item[key], saturation_matrix), lookup_table)


def _sample_shift_matrix(size: int, rng: np.random.Generator, max_pixels: float) -> np.ndarray:
    """Return a random similarity transform, (2, 3), from pixels of the crop to pixels of the shifted crop.

    Its translation, zoom and rotation each move the face's edge by up to `max_pixels`. Points are complex numbers, so
    the real part of `edge_displacement` zooms and its imaginary part rotates.
    """
    translation = complex(*rng.uniform(-max_pixels, max_pixels, 2))
    edge_displacement = complex(*rng.uniform(-max_pixels, max_pixels, 2))
    centre = complex(size / 2, size * _FACE_CENTRE_Y)
    return frame.create_similarity_matrix(1 + edge_displacement / (_FACE_RADIUS * size), centre, centre + translation)


def _warp_image(image: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    size = len(image)
    return cv2.warpAffine(image, matrix, (size, size), borderMode=cv2.BORDER_REPLICATE)


def _generate_clutter(size: int, rng: np.random.Generator) -> np.ndarray:
    """Return smooth patches and thick lines whose colours vary around one random colour, uint8 (size, size, 3)."""
    base_colour = rng.uniform(0, 230) + rng.normal(0, 25, 3)
    colour_std = rng.uniform(0, 70)
    grid_size = int(rng.integers(2, 12))
    brightness_offsets = rng.normal(0, colour_std, (grid_size, grid_size, 1))
    channel_offsets = rng.normal(0, colour_std / 3, (grid_size, grid_size, 3))
    patches = base_colour + brightness_offsets + channel_offsets
    image = cv2.resize(patches.clip(0, 255).astype(np.uint8), (size, size))

    line_count = rng.integers(0, 6)
    for _ in range(line_count):
        start, end = rng.integers(-size // 4, size * 5 // 4, (2, 2)).tolist()
        colour = base_colour + rng.normal(0, colour_std) + rng.normal(0, colour_std / 2, 3)
        thickness = int(rng.integers(1, size // 4))
        cv2.line(image, start, end, colour.tolist(), thickness)
    return image


def _estimate_background_colour(small_image: np.ndarray, yaw: float) -> np.ndarray:
    """Return the median colour of the side edge that the face points to, or of both for a frontal face.

    `small_image` has a side of `_SEGMENTATION_SIZE` pixels. Its lower rows are skipped, because they show the
    shoulders.
    """
    if yaw < -_MAX_FRONTAL_YAW:
        edge_pixels = small_image[8:44, :3]
    elif yaw > _MAX_FRONTAL_YAW:
        edge_pixels = small_image[8:44, -3:]
    else:
        edge_pixels = small_image[:40, [0, 1, -2, -1]]
    return np.median(edge_pixels, axis=(0, 1)).astype(np.float32)


def _segment_background(image: np.ndarray, yaw: float) -> np.ndarray:
    """Return a soft mask of the plain background behind a head, float32 (H, W) in [0, 1].

    The background is every region that has the background's colour and touches the left or right edge.
    """
    small_image = cv2.resize(image, (_SEGMENTATION_SIZE, _SEGMENTATION_SIZE), interpolation=cv2.INTER_AREA)
    difference = small_image - _estimate_background_colour(small_image, yaw)
    red, green, blue = np.moveaxis(difference, -1, 0)
    tint_difference = np.maximum(abs(red - green), abs(blue - green))
    has_background_colour = (abs(green) < _MAX_BRIGHTNESS_DIFFERENCE) & (tint_difference < _MAX_TINT_DIFFERENCE)
    region_count, region_labels = cv2.connectedComponents(has_background_colour.astype(np.uint8), connectivity=4)

    is_background_region = np.zeros(region_count, np.float32)
    is_background_region[region_labels[:, [0, -1]]] = 1
    is_background_region[0] = 0  # Label 0 marks the pixels of other colours.
    mask = is_background_region[region_labels]
    dilated_mask = cv2.blur(mask, (2, 2)) + mask
    return cv2.resize(np.minimum(dilated_mask, 1), image.shape[1::-1])


def _blend_background(image: np.ndarray, background: np.ndarray, yaw: float) -> np.ndarray:
    mask = _segment_background(image, yaw)
    return cv2.blendLinear(background, image, mask, 1 - mask)


def _replace_background(item: TrainingItem, rng: np.random.Generator) -> None:
    """Replace the input's plain background by clutter, in place.

    The target gets only the clutter's mean colour, because the input does not show what lies behind a frontal view.
    """
    clutter = _generate_clutter(len(item["input"]), rng)
    item["input"] = _blend_background(item["input"], clutter, yaw=item["angles"][1])
    if "target" in item:
        mean_colour = np.array(cv2.mean(clutter)[:3], np.uint8)
        plain_background = np.broadcast_to(mean_colour, clutter.shape).copy()
        item["target"] = _blend_background(item["target"], plain_background, yaw=item["target_angles"][1])


def _apply_uneven_lighting(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return `image` multiplied by a smooth random gain."""
    grid_size = int(rng.integers(2, 6))
    log_gains = rng.normal(-0.1, 0.4, (grid_size, grid_size, 1))
    percent_gains = (100 * np.exp(log_gains)).clip(0, 255).astype(np.uint8).repeat(3, axis=2)
    return cv2.multiply(image, cv2.resize(percent_gains, image.shape[1::-1]), scale=0.01)


def _add_occlusions(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a copy of `image` in which one or two random ellipses show clutter."""
    size = len(image)
    occlusion_mask = np.zeros(image.shape[:2], np.uint8)
    ellipse_count = rng.integers(1, 3)
    for _ in range(ellipse_count):
        centre = rng.uniform(0, size, 2).tolist()
        axis_lengths = rng.uniform(0.1 * size, 0.55 * size, 2).tolist()
        degrees = rng.uniform(0, 180)
        cv2.ellipse(occlusion_mask, (centre, axis_lengths, degrees), (1,), cv2.FILLED)
    return cv2.copyTo(_generate_clutter(size, rng), occlusion_mask, image.copy())


def _sample_cut_off_mask(size: int, rng: np.random.Generator) -> np.ndarray:
    """Return the fill of a photograph that ends close to the face and that alignment has rotated slightly.

    The mask is uint8 (size, size), and 1 outside the photograph.
    """
    margins = rng.uniform(0.3, 1, 4) * _MAX_CUT_OFF_MARGINS
    is_uncut = rng.random(4) < _UNCUT_EDGE_PROBABILITY
    # Subtracting 1 moves an uncut edge outside the crop.
    top, bottom, left, right = (margins - is_uncut) * size
    corners = np.array([(left, top), (size - right, top), (size - right, size - bottom), (left, size - bottom)])

    centre = complex(size / 2, size / 2)
    rotation = np.exp(1j * rng.normal(0, _CUT_OFF_ROTATION_STD_RADIANS))
    corners = frame.transform_points(corners, frame.create_similarity_matrix(rotation, centre, centre))
    return cv2.fillConvexPoly(np.ones((size, size), np.uint8), corners.round().astype(np.int32), (0,))


def _reduce_resolution(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Downsample `image`, add sensor noise, and upsample it to its original size."""
    reduced_size = int(len(image) * rng.uniform(0.18, 0.7))
    small_image = cv2.resize(image, (reduced_size, reduced_size), interpolation=cv2.INTER_AREA)
    unit_noise = rng.standard_normal((reduced_size, reduced_size, 1), np.float32)
    noise_std = np.float32(rng.uniform(0, 7))
    noisy_image = cv2.convertScaleAbs(small_image + unit_noise * noise_std)
    return cv2.resize(noisy_image, image.shape[1::-1], interpolation=cv2.INTER_CUBIC)
