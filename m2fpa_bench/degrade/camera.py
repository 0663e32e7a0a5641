"""Degradations that a poor camera causes.

A frame is an aligned, square face crop: uint8 RGB of shape (side, side, 3). Each public function takes a frame, a
random generator and a level (the strength, in the function's own unit), and returns a new frame of the same shape.
Lengths are in pixels of the reference frame, whose side is 128, so that a level degrades the face equally at every
frame size. Only the two functions that add noise use `rng`.
"""

import cv2
import numpy as np

from m2fpa_bench.core.frame import DEFAULT_SIZE, EYE_DISTANCE

_GAMMA = 2.2
# The model of a small sensor, for one pixel of the reference frame.
_ELECTRONS_AT_WHITE = 8000
_READ_NOISE_ELECTRONS = 3
# Maps a pixel value to linear light from 0 to 1.
_LINEAR_LIGHT_TABLE = (np.arange(256, dtype=np.float32) / 255) ** _GAMMA


def reduce_resolution(frame: np.ndarray, rng: np.random.Generator, level: float) -> np.ndarray:
    """Downsample to `level` pixels between the eyes, and upsample again.

    Area averaging imitates a sensor, and the bilinear upsampling is that of face alignment.
    """
    reduced_side = min(len(frame), round(DEFAULT_SIZE * level / EYE_DISTANCE))
    reduced_frame = cv2.resize(frame, (reduced_side, reduced_side), interpolation=cv2.INTER_AREA)
    return cv2.resize(reduced_frame, frame.shape[:2], interpolation=cv2.INTER_LINEAR)


def apply_gaussian_blur(frame: np.ndarray, rng: np.random.Generator, level: float) -> np.ndarray:
    """Blur with a Gaussian kernel whose standard deviation is `level` pixels."""
    return cv2.GaussianBlur(frame, (0, 0), level * _compute_frame_scale(frame))


def apply_motion_blur(frame: np.ndarray, rng: np.random.Generator, level: float) -> np.ndarray:
    """Blur horizontally over `level` pixels, as for a person who walks past the camera."""
    half_length = level * _compute_frame_scale(frame) / 2
    radius = int(np.ceil(half_length))
    kernel = (half_length + 0.5 - abs(np.arange(-radius, radius + 1))).clip(0, 1)
    return cv2.filter2D(frame, -1, kernel[None] / kernel.sum())


def apply_jpeg_compression(frame: np.ndarray, rng: np.random.Generator, level: float) -> np.ndarray:
    """Encode and decode as a JPEG of quality `level`.

    It is encoded at the reference size, so that JPEG's blocks cover the same part of the face at every frame size.
    """
    reference_bgr = cv2.resize(frame[..., ::-1], (DEFAULT_SIZE, DEFAULT_SIZE), interpolation=cv2.INTER_AREA)
    _, encoded = cv2.imencode(".jpg", reference_bgr, [cv2.IMWRITE_JPEG_QUALITY, int(level)])
    decoded_rgb = np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR_RGB))
    return cv2.resize(decoded_rgb, frame.shape[:2])


def add_gaussian_noise(frame: np.ndarray, rng: np.random.Generator, level: float) -> np.ndarray:
    """Add noise whose standard deviation is `level` grey levels."""
    return _to_uint8(frame + np.float32(level) * _sample_unit_noise(frame, rng))


def simulate_underexposure(frame: np.ndarray, rng: np.random.Generator, level: float) -> np.ndarray:
    """Halve the light `level` times, and add the sensor's shot noise and read noise. No gain is applied."""
    electrons = cv2.LUT(frame, _LINEAR_LIGHT_TABLE * np.float32(_ELECTRONS_AT_WHITE / 2**level))
    electrons += np.sqrt(electrons + _READ_NOISE_ELECTRONS**2) * _sample_unit_noise(frame, rng)
    return _to_uint8(255 * cv2.pow(electrons.clip(0) / _ELECTRONS_AT_WHITE, 1 / _GAMMA))


def _compute_frame_scale(frame: np.ndarray) -> float:
    """Return the ratio of the side of `frame` to that of the reference frame."""
    return len(frame) / DEFAULT_SIZE


def _to_uint8(pixels: np.ndarray) -> np.ndarray:
    return pixels.round().clip(0, 255).astype(np.uint8)


def _sample_unit_noise(frame: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return Gaussian noise that has a standard deviation of 1 after downsampling to the reference size."""
    return rng.standard_normal(frame.shape, np.float32) * np.float32(_compute_frame_scale(frame))
