"""Opening and decoding image files with Pillow, and with OpenCV where Pillow would lose precision.

A `source` is a file's path or its bytes, and a sample is one channel's value at one pixel. An unusable image raises
`BadImageError`. Its message is stored in output files as the image's failure reason, so changing one requires a new
`images.DECODER_VERSION`.
"""

import errno
import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, TiffImagePlugin

from m2fpa_bench.core import limits
from m2fpa_bench.core.color import ColorTags, convert_hdr_to_srgb, parse_color_tags, scale_to_uint8
from m2fpa_bench.core.errors import BadImageError

REASON_NOT_AN_IMAGE = "empty or not an image"
REASON_DAMAGED = "truncated or damaged"
_REASON_TOO_LARGE = f"over the limit of {limits.MAX_IMAGE_PIXELS:,} pixels"
_REASON_MISSING = "missing file"
_REASON_BY_ERRNO: dict[object, str] = {
    errno.ENOENT: _REASON_MISSING,
    errno.ENOTDIR: _REASON_MISSING,
    errno.EISDIR: _REASON_MISSING,
    errno.ENAMETOOLONG: _REASON_MISSING,
    errno.EACCES: "no permission to read",
    errno.EINVAL: REASON_DAMAGED,
}

# Pillow only identifies these formats, or decodes them by running another program.
_EXCLUDED_FORMATS = ("EPS", "WMF", "MPEG", "HDF5", "BUFR", "GRIB")
# Pillow reads these camera formats only with a plugin. Listing them reports such a file as failed, not as absent.
_CAMERA_SUFFIXES = (".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2")
_HEIF_SUFFIXES = (".heic", ".heics", ".heif", ".heifs", ".hif")

_SIGNATURE_BYTES = 12
_HEADER_BYTES = 65_536
_HEIF_SIGNATURE = re.compile(rb"....ftyp(he[iv][cxms]|mif1|msf1)", re.DOTALL)
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*")
_TIFF_HEADER_BYTES = 8
# The value of the tag PlanarConfiguration for channels that are stored pixel by pixel.
_TIFF_INTERLEAVED = 1
_PNG_BIT_DEPTH_OFFSET = 24
_16_BIT_PPM_HEADER = re.compile(rb"P6(?:(?:\s|#.*\n)+\d+){2}(?:\s|#.*\n)+65535\s")
_16_BIT_JPEG2000_HEADER = re.compile(rb"\0\0\0\x16ihdr.{10}\x0f", re.DOTALL)
# The high byte of a sample of up to 14 bits is at most this.
_MAX_14_BIT_HIGH_BYTE = 63
_UINT8_TO_UINT16_FACTOR = 257
_OPENCV_LOG_LEVEL_SILENT = 0

# Pillow warns from 89 megapixels, which is below `limits.MAX_IMAGE_PIXELS`.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


@contextmanager
def convert_decoding_errors(reason: str) -> Iterator[None]:
    """Convert the many exception types that Pillow raises for bad data to `BadImageError(reason)`.

    A missing, forbidden or oversized file gets a more specific reason. Disk, network and memory errors are not
    properties of the image, so they propagate.
    """
    try:
        yield
    except (BadImageError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise BadImageError(_REASON_TOO_LARGE) from None
    except Exception as error:
        error_number = getattr(error, "errno", None)
        if error_number and error_number not in _REASON_BY_ERRNO:
            raise
        raise BadImageError(_REASON_BY_ERRNO.get(error_number, reason)) from None


@cache
def _list_pillow_formats() -> tuple[str, ...]:
    """Return the names of the formats to try, with the commonest first."""
    Image.init()
    return tuple(name for name in dict.fromkeys(("JPEG", "PNG", *Image.ID)) if name not in _EXCLUDED_FORMATS)


@cache
def _register_heif_format() -> str:
    """Import Pillow's HEIF plugin, which only such a file needs, and return the name of its format."""
    from pillow_heif import register_heif_opener

    register_heif_opener(decode_threads=1, thumbnails=False, depth_images=False, aux_images=False)
    return "HEIF"


@cache
def list_image_suffixes() -> tuple[str, ...]:
    """Return the file name suffixes that denote an image, in lower case and with the dot."""
    formats = (*_list_pillow_formats(), "MPO")
    pillow_suffixes = [suffix for suffix, name in Image.registered_extensions().items() if name in formats]
    return (*pillow_suffixes, *_HEIF_SUFFIXES, *_CAMERA_SUFFIXES)


def has_image_header(path: Path) -> bool:
    """Return whether the file at `path` opens as an image, whatever its suffix."""
    try:
        open_image(path).close()
    except BadImageError:
        return False
    return True


def read_source_bytes(source: Path | bytes, max_size: int | None = None) -> bytes:
    """Return the first `max_size` bytes of `source`, or all of them."""
    if isinstance(source, bytes):
        return source[:max_size]
    with source.open("rb") as file:
        return file.read(max_size)


def _decode_with_opencv(source: Path | bytes) -> np.ndarray:
    """Return grey or RGB samples in the file's dtype, where Pillow keeps 8 bits. A TIFF's orientation is applied."""
    # An error becomes the image's failure reason, so OpenCV need not print it.
    previous_log_level = cv2.utils.logging.setLogLevel(_OPENCV_LOG_LEVEL_SILENT)
    try:
        samples = cv2.imdecode(np.frombuffer(read_source_bytes(source), np.uint8), cv2.IMREAD_UNCHANGED)
    finally:
        cv2.utils.logging.setLogLevel(previous_log_level)
    if samples is None:
        raise BadImageError(REASON_DAMAGED)
    if samples.ndim == 2:
        return samples
    return np.ascontiguousarray(samples[..., 2::-1])  # From BGR or BGRA.


def _open_unidentified_tiff(source: Path | bytes) -> Image.Image:
    """Decode a TIFF for which Pillow has no mode, such as one with float RGB samples."""
    file = io.BytesIO(read_source_bytes(source))
    tags = TiffImagePlugin.ImageFileDirectory_v2(file.read(_TIFF_HEADER_BYTES))
    file.seek(tags.next)
    tags.load(file)
    if tags[TiffImagePlugin.IMAGEWIDTH] * tags[TiffImagePlugin.IMAGELENGTH] > limits.MAX_IMAGE_PIXELS:
        raise BadImageError(_REASON_TOO_LARGE)
    is_planar = tags.get(TiffImagePlugin.PLANAR_CONFIGURATION, _TIFF_INTERLEAVED) != _TIFF_INTERLEAVED
    if tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 1) > 1 and is_planar:
        raise BadImageError("a TIFF of this sample type needs interleaved channels, not planar ones")
    return Image.fromarray(scale_to_uint8(_decode_with_opencv(source)))


def open_image(source: Path | bytes) -> Image.Image:
    """Parse the header of `source`, validate its size, and return the Pillow image, which the caller closes."""
    with convert_decoding_errors(REASON_NOT_AN_IMAGE):
        signature = read_source_bytes(source, _SIGNATURE_BYTES)
    formats = _list_pillow_formats()
    if _HEIF_SIGNATURE.match(signature):
        formats = (*formats, _register_heif_format())
    image: Image.Image
    with convert_decoding_errors(REASON_NOT_AN_IMAGE):
        try:
            image = Image.open(io.BytesIO(source) if isinstance(source, bytes) else source, formats=formats)
        except Image.UnidentifiedImageError:
            if not signature.startswith(_TIFF_SIGNATURES):
                raise
            image = _open_unidentified_tiff(source)
    if image.width * image.height > limits.MAX_IMAGE_PIXELS:
        image.close()
        raise BadImageError(_REASON_TOO_LARGE)
    return image


def _has_16_bit_color(image: Image.Image, header: bytes) -> bool:
    """Return whether Pillow would drop the low byte of each sample of `image`, whose file starts with `header`."""
    if image.mode not in ("RGB", "RGBA"):
        return False
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return image.tag_v2[TiffImagePlugin.BITSPERSAMPLE][0] == 16
    if image.format == "JPEG2000":
        return _16_BIT_JPEG2000_HEADER.search(header) is not None
    if image.format == "PNG":
        return header[_PNG_BIT_DEPTH_OFFSET] == 16
    return _16_BIT_PPM_HEADER.match(header) is not None


def _decode_16_bit_color(image: Image.Image, source: Path | bytes) -> np.ndarray:
    """Return RGB samples as uint16. OpenCV misreads planar TIFF channels, of which Pillow gives the high bytes."""
    is_planar_tiff = (
        isinstance(image, TiffImagePlugin.TiffImageFile)
        and image.getexif().get(TiffImagePlugin.PLANAR_CONFIGURATION, _TIFF_INTERLEAVED) != _TIFF_INTERLEAVED
    )
    if not is_planar_tiff:
        return _decode_with_opencv(source)
    high_bytes = np.asarray(image.convert("RGB"))
    if high_bytes.max() <= _MAX_14_BIT_HIGH_BYTE:
        raise BadImageError(
            "a 16-bit TIFF with samples of 14 bits or fewer needs interleaved channels, not planar ones"
        )
    return high_bytes.astype(np.uint16) * _UINT8_TO_UINT16_FACTOR


def _read_color_tags(image: Image.Image, header: bytes) -> ColorTags:
    """Return the colour primaries and transfer function, from HEIF metadata, the `header` or the ICC profile."""
    if heif_profile := image.info.get("nclx_profile"):
        return ColorTags(heif_profile["color_primaries"], heif_profile["transfer_characteristics"])
    return parse_color_tags(image.format or "", header, image.info.get("icc_profile") or b"")


def decode_to_srgb(image: Image.Image, source: Path | bytes) -> np.ndarray:
    """Decode `image`, which was opened from `source`, to (height, width, 3) uint8 sRGB."""
    header = read_source_bytes(source, _HEADER_BYTES)
    tags = _read_color_tags(image, header)
    if _has_16_bit_color(image, header):
        samples = _decode_16_bit_color(image, source)
    elif image.mode.startswith(("I", "F")):  # Grey samples that are wide integers or floats.
        samples = np.asarray(image)
    else:
        if image.mode == "P":
            image = image.convert("RGBA")
        samples = np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    if samples.dtype != np.uint8 and not (tags.is_hdr and samples.dtype == np.uint16):
        samples = scale_to_uint8(samples)
    if samples.ndim == 2:
        samples = cv2.cvtColor(samples, cv2.COLOR_GRAY2RGB)
    return convert_hdr_to_srgb(samples, tags) if tags.is_hdr else samples
