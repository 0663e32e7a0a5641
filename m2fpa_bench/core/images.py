"""Reading photographs as upright uint8 RGB arrays, and hashing them.

A `source` is a file's path or its bytes. An unusable one raises `BadImageError`. A reduction is a power of two by
which an image's width and height are divided.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from m2fpa_bench.core import fingerprint
from m2fpa_bench.core.errors import BadImageError
from m2fpa_bench.core.image_decoding import (
    REASON_DAMAGED,
    REASON_NOT_AN_IMAGE,
    convert_decoding_errors,
    decode_to_srgb,
    open_image,
    read_source_bytes,
)

# Increment it when a change to reading images or videos alters a crop or a failure, so that `prepare` redoes its work.
DECODER_VERSION = 2
_MAX_PRELOADED_BYTES = 10_000_000

_TRANSPOSE_BY_EXIF_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_AXIS_SWAPPING_TRANSPOSES = (
    Image.Transpose.TRANSPOSE,
    Image.Transpose.ROTATE_270,
    Image.Transpose.TRANSVERSE,
    Image.Transpose.ROTATE_90,
)

# libjpeg can decode directly at 1/2, 1/4 or 1/8 of the size.
_MAX_JPEG_REDUCTION = 8
_JPEG_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")
_JPEG_START_OF_SCAN = 0xDA
_JPEG_END_OF_IMAGE = 0xD9
# The application segments, such as EXIF, and the comment.
_JPEG_METADATA_MARKERS = {*range(0xE0, 0xF0), 0xFE}


def preload_small_file(source: Path | bytes) -> Path | bytes:
    """Return the bytes of the file `source`, so that it is read only once. A file of 10 MB or more stays a path."""
    with convert_decoding_errors(REASON_NOT_AN_IMAGE):
        if isinstance(source, Path) and source.stat().st_size < _MAX_PRELOADED_BYTES:
            return source.read_bytes()
    return source


def hash_encoded_image(source: Path | bytes) -> str:
    """Return a 128-bit hash of the file's bytes. Format 2 checkpoints and results identify a photograph by it."""
    with convert_decoding_errors(REASON_NOT_AN_IMAGE):
        if isinstance(source, Path):
            return fingerprint.hash_file(source)[: fingerprint.SHORT_HASH_LENGTH]
        return fingerprint.hash_bytes(source)


def _read_exif_transpose(image: Image.Image) -> Image.Transpose | None:
    """Return the operation that makes `image` upright, or None if none is needed or its EXIF data is unreadable."""
    with suppress(Exception):
        # Pillow applies a TIFF's orientation itself.
        if image.format != "TIFF" and "exif" in image.info:
            return _TRANSPOSE_BY_EXIF_ORIENTATION.get(image.getexif()[ExifTags.Base.Orientation])
    return None


def _iterate_jpeg_image_segments(data: bytes) -> Iterator[bytes]:
    """Yield the tables and scans of the JPEG `data`, without its metadata and any bytes after its end marker."""
    segment_end = 2  # The end of the start-of-image marker.
    while marker_match := _JPEG_MARKER.search(data, segment_end):
        segment_start = marker_match.end()
        marker = data[segment_start - 1]
        if marker == _JPEG_END_OF_IMAGE:
            return
        segment_end = segment_start + int.from_bytes(data[segment_start : segment_start + 2])
        if marker == _JPEG_START_OF_SCAN:
            # The stated length covers only the scan's header. Its data continues to the next marker.
            next_match = _JPEG_MARKER.search(data, segment_end)
            segment_end = next_match.start() if next_match else len(data)
        if marker not in _JPEG_METADATA_MARKERS:
            yield data[segment_start:segment_end].rstrip(b"\xff")


class Photo:
    """An image that is decoded on demand, at the lowest resolution that is needed.

    It is created from a file's path, a file's bytes, or a (height, width, 3) uint8 RGB array.

    Attributes:
        width: The upright image's full width in pixels.
        height: The upright image's full height in pixels.
    """

    def __init__(self, source: Path | bytes | np.ndarray) -> None:
        self._pixels_by_reduction: dict[int, np.ndarray] = {}
        if isinstance(source, np.ndarray):
            self._pixels_by_reduction[1] = source
            self.height, self.width = source.shape[:2]
            self._can_decode_reduced = False
            return
        self._source = preload_small_file(source)
        image = open_image(self._source)
        # MPO is a JPEG with further images appended, as some cameras write it.
        self._can_decode_reduced = image.format in ("JPEG", "MPO")
        self._transpose = _read_exif_transpose(image)
        self.width, self.height = image.size[::-1] if self._transpose in _AXIS_SWAPPING_TRANSPOSES else image.size
        # Holds the open image until the first decoding pops it. Parsing the header again would take 20% longer.
        self._undecoded_images = [image]

    def get_scaled_pixels(self, scale: float = 1.0) -> tuple[np.ndarray, int]:
        """Return the smallest reduced copy that has at least `scale` times the full resolution, and its reduction.

        The copy is a (height, width, 3) uint8 RGB array. It is cached, so do not modify it.
        """
        reduction = 1 << max(0, int(np.log2(1 / scale)))
        max_reduction = 1 << int(np.log2(min(self.width, self.height)))
        reduction = min(reduction, max_reduction)
        if reduction not in self._pixels_by_reduction:
            self._cache_reduced_pixels(reduction)
        return self._pixels_by_reduction[reduction], reduction

    def get_smallest_decoded_pixels(self) -> np.ndarray:
        """Return the smallest cached copy. If there is none, decode the image at full size."""
        if self._pixels_by_reduction:
            return self._pixels_by_reduction[max(self._pixels_by_reduction)]
        pixels, _ = self.get_scaled_pixels()
        return pixels

    def compute_pixel_hash(self) -> str:
        """Return a hash of the image content that ignores the file's name and metadata.

        A JPEG's compressed data is hashed without decoding. For any other image, the decoded pixels are hashed.
        """
        if not self._can_decode_reduced:
            pixels, _ = self.get_scaled_pixels()
            return fingerprint.hash_values(pixels.shape, fingerprint.hash_bytes(np.ascontiguousarray(pixels)))
        with convert_decoding_errors(REASON_DAMAGED):
            jpeg_data = read_source_bytes(self._source)
        return fingerprint.hash_bytes(b"".join(_iterate_jpeg_image_segments(jpeg_data)))

    def _cache_reduced_pixels(self, reduction: int) -> None:
        """Cache the copy at `reduction`, by downscaling the nearest larger cached copy or else by decoding."""
        smaller_reductions = [cached for cached in self._pixels_by_reduction if cached < reduction]
        if smaller_reductions:
            base_reduction = max(smaller_reductions)
        else:
            decoder_reduction = min(reduction, _MAX_JPEG_REDUCTION) if self._can_decode_reduced else 1
            base_reduction = self._decode_at_reduction(decoder_reduction)
        if base_reduction < reduction:
            base_image = Image.fromarray(self._pixels_by_reduction[base_reduction])
            self._pixels_by_reduction[reduction] = np.asarray(base_image.reduce(reduction // base_reduction))

    def _decode_at_reduction(self, reduction: int) -> int:
        """Decode and cache the image at a reduction of at most `reduction`, and return the actual one."""
        image = self._undecoded_images.pop() if self._undecoded_images else open_image(self._source)
        with image, convert_decoding_errors(REASON_DAMAGED):
            full_width = image.width
            draft = image.draft(None, (full_width // reduction, image.height // reduction)) if reduction > 1 else None
            actual_reduction = 1
            if draft:
                _, (_, _, reduced_width, _) = draft
                actual_reduction = round(full_width / reduced_width)
            pixels = decode_to_srgb(image, self._source)
            if self._transpose is not None:
                pixels = np.asarray(Image.fromarray(pixels).transpose(self._transpose))
            self._pixels_by_reduction[actual_reduction] = pixels
        return actual_reduction


def read_image(path: Path) -> np.ndarray:
    """Return the image at `path` as an upright (height, width, 3) uint8 RGB array."""
    pixels, _ = Photo(path).get_scaled_pixels()
    return pixels


def read_label_image(path: Path) -> np.ndarray:
    """Return the grey or palette image at `path` as a (height, width) uint8 array of segmentation classes."""
    with open_image(path) as image, convert_decoding_errors(REASON_DAMAGED):
        if image.mode not in ("L", "P"):
            raise BadImageError(f"{image.mode} pixels, not 8-bit labels")
        return np.asarray(image)
