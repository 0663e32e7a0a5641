"""Converting high-bit-depth and HDR samples to the 8-bit sRGB that detectors and recognizers were trained on.

A sample is one channel's value at one pixel. PQ (perceptual quantizer) and HLG (hybrid log-gamma) are the two HDR
transfer functions. Nits are cd/m².
"""

import re
from dataclasses import dataclass
from functools import cache

import cv2
import numpy as np

# Code points of ITU-T H.273.
TRANSFER_PQ = 16
TRANSFER_HLG = 18
_PRIMARIES_BT709 = 1
_PRIMARIES_DISPLAY_P3 = 12

_BT2020_TO_BT709 = np.array([[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]])
_MATRICES_TO_BT709 = {
    _PRIMARIES_BT709: np.eye(3),
    _PRIMARIES_DISPLAY_P3: np.array([[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0982]]),
}
# ITU-R BT.2408 puts diffuse white at 203 cd/m², also on the 1,000 cd/m² reference display of HLG.
_REFERENCE_WHITE_NITS = 203
_HLG_PEAK_NITS = 1000
_HLG_SYSTEM_GAMMA = 1.2
_BT2020_LUMINANCE_WEIGHTS = np.array([[0.2627, 0.6780, 0.0593]])
# Linear light above this fraction of reference white is compressed, so that highlights do not clip.
_TONE_MAPPING_KNEE = 0.7
# Linear light is held in uint16, with reference white at this value.
_LINEAR_WHITE_LEVEL = 8192
_LINEAR_LEVELS_PER_NIT = _LINEAR_WHITE_LEVEL / _REFERENCE_WHITE_NITS
_SENSOR_BIT_DEPTHS = (8, 10, 12, 14, 16, 24, 32)
# At these depths, scaling by an outlier such as a defective pixel's 65535 would leave the image nearly black.
_OUTLIER_SENSITIVE_BIT_DEPTHS = (10, 12)
# Float samples up to this value are taken to have white at 1.
_MAX_NORMALIZED_FLOAT = 4.0
# The percentage of samples that may be ignored when the value range is estimated.
_OUTLIER_PERCENT = 0.1
# The factor by which float samples may exceed the maximum of their bit depth.
_FLOAT_OVERSHOOT = 1.1

_PNG_COLOR_CHUNK = re.compile(rb"\0\0\0\x04cICP(.)(.)", re.DOTALL)
_ICC_COLOR_TAG = re.compile(rb"cicp\0\0\0\0(.)(.)", re.DOTALL)
_AVIF_COLOR_BOX = re.compile(rb"colr(?:nclx\0(.)\0(.)|prof|rICC)", re.DOTALL)


@dataclass(frozen=True)
class ColorTags:
    """The colour primaries and the transfer function of an image, as code points of ITU-T H.273."""

    # The code point 2 means "unspecified".
    primaries: int = 2
    transfer: int = 2

    @property
    def is_hdr(self) -> bool:
        """Whether the transfer function is PQ or HLG."""
        return self.transfer in (TRANSFER_PQ, TRANSFER_HLG)


def parse_color_tags(image_format: str, header: bytes, icc_profile: bytes) -> ColorTags:
    """Return the tags in the first bytes of a PNG or AVIF file, or else those of `icc_profile`, which may be empty."""
    match = None
    if image_format == "PNG":
        match = _PNG_COLOR_CHUNK.search(header.partition(b"IDAT")[0])
    elif image_format == "AVIF":
        # The first box describes the primary image. A later one may describe a gain map's HDR rendition.
        match = _AVIF_COLOR_BOX.search(header.partition(b"mdat")[0])
    if match is None or match[1] is None:
        match = _ICC_COLOR_TAG.search(icc_profile)
    return ColorTags(ord(match[1]), ord(match[2])) if match else ColorTags()


def _decode_pq(signal: np.ndarray) -> np.ndarray:
    """Return cd/m² for a signal from 0 to 1, by SMPTE ST 2084."""
    root = signal ** (1 / 78.84375)
    return 10_000 * (np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)) ** (1 / 0.1593017578125)


def _decode_hlg(signal: np.ndarray) -> np.ndarray:
    """Return scene light from 0 to 1 for a signal from 0 to 1, by ITU-R BT.2100."""
    return np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)


@cache
def _create_linearization_table(transfer: int, level_count: int) -> np.ndarray:
    """Return a lookup table from each of `level_count` signal levels to uint16 linear light."""
    signal = np.linspace(0, 1, level_count)
    nits = _decode_pq(signal) if transfer == TRANSFER_PQ else _HLG_PEAK_NITS * _decode_hlg(signal)
    return (nits * _LINEAR_LEVELS_PER_NIT).round().clip(0, 65535).astype(np.uint16)


@cache
def _create_hlg_gain_table() -> np.ndarray:
    """Return the system gamma as a gain for each level of luminance, in units of 1 / 65535."""
    luminance = np.minimum(np.arange(65536) / (_HLG_PEAK_NITS * _LINEAR_LEVELS_PER_NIT), 1)
    return (65535 * luminance ** (_HLG_SYSTEM_GAMMA - 1)).round().astype(np.uint16)


@cache
def _create_tone_mapping_table() -> np.ndarray:
    """Return a lookup table from uint16 linear light to uint8 sRGB, with highlights compressed."""
    linear = np.arange(65536) / _LINEAR_WHITE_LEVEL
    excess = np.maximum(linear - _TONE_MAPPING_KNEE, 0)
    linear = np.minimum(linear, _TONE_MAPPING_KNEE) + excess / (1 + excess / (1 - _TONE_MAPPING_KNEE))
    signal = np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)
    return (255 * signal).round().astype(np.uint8)


def convert_hdr_to_srgb(pixels: np.ndarray, tags: ColorTags) -> np.ndarray:
    """Tone-map PQ or HLG `pixels`, which are full-range uint8 or uint16 RGB, to uint8 sRGB of the same shape."""
    linear = cv2.LUT(pixels, _create_linearization_table(tags.transfer, 256**pixels.itemsize))
    if tags.transfer == TRANSFER_HLG:
        gain = cv2.LUT(cv2.transform(linear, _BT2020_LUMINANCE_WEIGHTS), _create_hlg_gain_table())
        linear = cv2.multiply(linear, cv2.cvtColor(gain, cv2.COLOR_GRAY2RGB), scale=1 / 65535)
    linear = cv2.transform(linear, _MATRICES_TO_BT709.get(tags.primaries, _BT2020_TO_BT709))
    return cv2.LUT(linear, _create_tone_mapping_table())


def _get_bit_depth(max_sample: float) -> int:
    """Return the smallest of `_SENSOR_BIT_DEPTHS` that can hold `max_sample`, or else the largest."""
    return next((depth for depth in _SENSOR_BIT_DEPTHS if max_sample < 2**depth), _SENSOR_BIT_DEPTHS[-1])


def _scale_floats_to_uint8(samples: np.ndarray) -> np.ndarray:
    """Scale from an estimated range: an integer bit depth's, -1 to 1 if clearly negative, or else 0 to 1."""
    samples = np.nan_to_num(samples.astype(np.float32), nan=0, posinf=0, neginf=0)
    # Resampling and denoising leave some samples outside the nominal range.
    low, high = np.percentile(samples, [_OUTLIER_PERCENT, 100 - _OUTLIER_PERCENT])
    if high > _MAX_NORMALIZED_FLOAT:
        samples /= 2 ** _get_bit_depth(high / _FLOAT_OVERSHOOT) - 1
    elif low < -0.25:
        samples = (samples + 1) / 2
    return (255 * samples.clip(0, 1)).round().astype(np.uint8)


def scale_to_uint8(samples: np.ndarray) -> np.ndarray:
    """Scale integer or float `samples` of any shape to uint8.

    Cameras store 10, 12 or 14 bits in a 16-bit file without saying so, so the range is that of the smallest usual bit
    depth that holds the samples. If fewer than `_OUTLIER_PERCENT` percent of 16-bit samples exceed 10 or 12 bits, they
    are clipped to that depth. Floats may also span 0 to 1, or -1 to 1.
    """
    if samples.dtype.kind == "f":
        return _scale_floats_to_uint8(samples)
    samples = np.maximum(samples, 0, dtype=np.result_type(samples.dtype, np.uint8))
    bit_depth = _get_bit_depth(int(samples.max()))
    for depth in _OUTLIER_SENSITIVE_BIT_DEPTHS:
        if depth < bit_depth == 16 and 100 * np.count_nonzero(samples >> depth) < _OUTLIER_PERCENT * samples.size:
            bit_depth = depth
    if 8 < bit_depth < 16 and not (samples % 257).any():  # A dark 8-bit image that was widened to 16 bits.
        bit_depth = 16
    return np.minimum(samples >> (bit_depth - 8), 255).astype(np.uint8)
