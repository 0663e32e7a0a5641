"""Conversion of the crop frame to a model's input: cropping, resizing, channel order and value range.

The crop frame is the square, aligned face image that `prepare` stores. Resizing is a product with two interpolation
matrices, so the same code runs on numpy arrays and on torch tensors, and is differentiable in torch.

A model's window is the rectangle of the frame that it sees, in pixels of a 128-pixel frame. Its declaration is the
input that it expects, in which `range` holds the values of black and white.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from m2fpa_bench.core import frame
from m2fpa_bench.models.interface import Model
from m2fpa_bench.models.kinds import Recognizer

# The weights of red, green and blue in ITU-R BT.601 luma.
_LUMA_WEIGHTS = (0.299, 0.587, 0.114)
# For each channel order, the indices of the channels that give red, green and blue.
_RGB_CHANNEL_INDICES = {"rgb": [0, 1, 2], "bgr": [2, 1, 0], "grey": [0, 0, 0]}
# The side of ArcFace's standard crop, in pixels.
_FIVE_POINT_CROP_SIDE = 112


def to_float32(images: Any) -> Any:
    """Convert a numpy array or a torch tensor to float32. An array also becomes C-contiguous."""
    return images.astype(np.float32, order="C") if isinstance(images, np.ndarray) else images.float()


def compute_bilinear_matrix(start: float, length: float, input_size: int, output_size: int) -> np.ndarray:
    """Return the float32 (output_size, input_size) matrix that resamples one image axis by linear interpolation.

    When it downsamples, the triangular filter widens with the scale, which prevents aliasing.

    Args:
        start: Where the sampled span begins, in input pixels from the image's edge.
        length: The length of that span, in input pixels. Beyond the image, the edge pixels repeat.
        input_size: The number of input pixels.
        output_size: The number of output pixels.
    """
    step = length / output_size
    centres = np.clip(start + (np.arange(output_size) + 0.5) * step - 0.5, 0, input_size - 1)
    weights = np.maximum(0, 1 - abs(centres[:, None] - np.arange(input_size)) / max(1, step))
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)


def _reshape_channel_values(values: Sequence[float] | None, default: float) -> np.ndarray:
    """Return per-channel values as float32 (C, 1, 1), which broadcasts over a batch."""
    return np.array(default if values is None else values, np.float32).reshape(-1, 1, 1)


class Preprocessor:
    """Converts crop frames of one size to the input that a model declares.

    Args:
        model: The model.
        frame_side: The side of the frames, in pixels.
        convert_constant: Converts a numpy constant to the type and device of the batches, such as a GPU tensor.
    """

    def __init__(
        self, model: Model, frame_side: int, convert_constant: Callable[[np.ndarray], Any] = np.asarray
    ) -> None:
        self._model = model
        # A frontalizer with `any_size` takes the frame at its own resolution.
        input_height, input_width = (frame_side, frame_side) if getattr(model, "any_size", False) else model.shape
        left, top, width, height = (value * frame_side / frame.DEFAULT_SIZE for value in model.window)

        # A window of whole pixels at the model's own size needs no interpolation, unless it overhangs the frame's edge.
        self._crop_slice = None
        is_pixel_aligned = (height, width) == (input_height, input_width) and left.is_integer() and top.is_integer()
        if is_pixel_aligned and not model.window.overhang:
            self._crop_slice = np.s_[..., int(top) : int(top + height), int(left) : int(left + width)]
        self._row_matrix = convert_constant(compute_bilinear_matrix(top, height, frame_side, input_height))
        self._column_matrix = convert_constant(compute_bilinear_matrix(left, width, frame_side, input_width).T.copy())
        self._window_origin = convert_constant(np.array([left, top], np.float32))
        # Input pixels for each frame pixel.
        self._scale = input_height / height

        self._bgr_indices = convert_constant(np.array([2, 1, 0]))
        self._rgb_indices = convert_constant(np.array(_RGB_CHANNEL_INDICES[model.channels]))
        self._is_standardized = model.mean is not None or model.std is not None
        self._mean = convert_constant(_reshape_channel_values(model.mean, default=0))
        self._std = convert_constant(_reshape_channel_values(model.std, default=1))

    def __call__(self, frames: Any) -> Any:
        """Convert RGB frames (N, 3, side, side), as floats from 0 to 255, to the input (N, C, height, width)."""
        images = self._crop_and_resize(self._convert_channels(frames))
        black, white = self._model.range
        images = images * ((white - black) / 255) + black
        return (images - self._mean) / self._std if self._is_standardized else images

    def _crop_and_resize(self, frames: Any) -> Any:
        if self._crop_slice:
            return frames[self._crop_slice]
        return self._row_matrix @ frames @ self._column_matrix

    def _convert_channels(self, frames: Any) -> Any:
        if self._model.channels == "grey":
            red_weight, green_weight, blue_weight = _LUMA_WEIGHTS
            return red_weight * frames[:, 0:1] + green_weight * frames[:, 1:2] + blue_weight * frames[:, 2:3]
        if self._model.channels == "bgr":
            return frames[:, self._bgr_indices]
        return frames

    def transform_landmarks(self, landmarks: Any) -> Any:
        """Convert (..., 2) points from pixels of the frame to pixels of the input. Pixel centres are integers."""
        return (landmarks + 0.5 - self._window_origin) * self._scale - 0.5

    def invert_standardization(self, images: Any) -> Any:
        """Undo the model's `mean` and `std`, which leaves the images in its declared `range`."""
        return images * self._std + self._mean if self._is_standardized else images

    def to_uint8_frames(self, images: Any) -> Any:
        """Convert (N, C, side, side) images in the model's range and channel order to uint8 RGB (N, side, side, 3)."""
        black, white = self._model.range
        pixels = ((images - black) * (255 / (white - black))).clip(0, 255).round()
        pixels = pixels[:, self._rgb_indices].swapaxes(1, 2).swapaxes(2, 3)
        with np.errstate(invalid="ignore"):  # The model's `finish` reports values that are not finite.
            return pixels.astype(np.uint8, order="C") if isinstance(pixels, np.ndarray) else pixels.byte()


class PixelCropper:
    """Cuts a recognizer's window out of crop frames, and keeps the result as uint8 RGB images.

    Args:
        crop: A recognizer, or a key of `CROP_WINDOWS`, which gives that crop at its customary size: `frame_side` for
            `frame`, 128 pixels for `eye-mouth`, and 112 for the others.
        frame_side: The side of the frames, in pixels.
    """

    def __init__(self, crop: str | Recognizer, frame_side: int) -> None:
        geometry: dict[str, Any]
        if isinstance(crop, str):
            size = {"frame": frame_side, "eye-mouth": frame.DEFAULT_SIZE}.get(crop, _FIVE_POINT_CROP_SIDE)
            geometry = {"crop": crop, "size": size}
        else:
            geometry = {"crop": crop.crop, "size": crop.size, "template": crop.template}
        # Only this model's declaration is used. Its network is never called.
        model = Recognizer("The crop", np.asarray, channels="rgb", range=(0, 255), **geometry)
        self._preprocessor = Preprocessor(model, frame_side)

    def __call__(self, frames: np.ndarray) -> np.ndarray:
        """Convert frames (N, side, side, 3) to crops (N, height, width, 3)."""
        crops = self._preprocessor(frames.transpose(0, 3, 1, 2).astype(np.float32))
        return np.ascontiguousarray(crops.round().transpose(0, 2, 3, 1), np.uint8)

    def transform_landmarks(self, landmarks: np.ndarray) -> np.ndarray:
        """Convert (..., 2) points from pixels of the frame to pixels of the crop."""
        return self._preprocessor.transform_landmarks(landmarks)
