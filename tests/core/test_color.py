import io
import struct
import zlib

import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image

from m2fpa_bench.core import limits
from m2fpa_bench.core.color import ColorTags, convert_hdr_to_srgb, scale_to_uint8
from m2fpa_bench.core.errors import BadImageError
from m2fpa_bench.core.image_arrays import encode_image
from m2fpa_bench.core.images import Photo
from tests.video_support import compute_chart_error, create_color_chart, encode_hdr


def decode_image(data):
    return Photo(data).get_scaled_pixels()[0]


def save_image(pixels, image_format, **options):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, image_format, **options)
    return file.getvalue()


@pytest.fixture(params=["grey", "rgb"])
def pixels(request):
    rgb_pixels = np.random.default_rng(0).integers(0, 256, (24, 32, 3), np.uint8)
    return rgb_pixels if request.param == "rgb" else rgb_pixels[..., 0]


@pytest.mark.parametrize("suffix", [".png", ".tif", ".pnm"])
@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14, 16])
def test_photo_scales_samples_in_16_bit_file(pixels, bit_depth, suffix):
    decoded = decode_image(encode_image(pixels.astype(np.uint16) << (bit_depth - 8), suffix))
    assert (decoded == np.atleast_3d(pixels)).all()


@pytest.mark.parametrize(("low", "high"), [(0, 1), (-1, 1), (0, 255), (0, 4095), (0, 65535)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_photo_scales_float_tiff(pixels, dtype, low, high):
    samples = (low + pixels / 255 * (high - low)).astype(dtype)
    data = cv2.imencode(".tif", samples[..., ::-1] if samples.ndim == 3 else samples, [cv2.IMWRITE_TIFF_COMPRESSION, 1])
    assert (decode_image(data[1].tobytes()) == np.atleast_3d(pixels)).all()


def test_photo_refuses_float_tiff_past_pixel_limit(monkeypatch):
    monkeypatch.setattr(limits, "MAX_IMAGE_PIXELS", 10)
    with pytest.raises(BadImageError, match="over the limit"):
        Photo(encode_image(np.zeros((4, 4, 3), np.float32), ".tif"))


@pytest.mark.parametrize("bit_depth", [10, 12])
def test_scale_clips_defective_pixel(bit_depth):
    expected = np.tile(np.arange(256, dtype=np.uint16), 20)
    samples = expected << (bit_depth - 8)
    samples[-1] = 65535
    assert (scale_to_uint8(samples) == expected).all()


def test_photo_scales_12_bit_samples_in_jpeg2000():
    data = encode_image(create_color_chart().astype(np.uint16) << 4, ".jp2")
    assert compute_chart_error(decode_image(data)) <= 1


def encode_planar_tiff(samples):
    file = io.BytesIO()
    tifffile.imwrite(file, samples.transpose(2, 0, 1), photometric="rgb", planarconfig="separate")
    return file.getvalue()


def test_photo_reads_full_range_planar_tiff():
    assert compute_chart_error(decode_image(encode_planar_tiff(create_color_chart().astype(np.uint16) * 257))) == 0


def test_photo_refuses_12_bit_samples_in_planar_tiff():
    with pytest.raises(BadImageError, match="interleaved"):
        decode_image(encode_planar_tiff(create_color_chart().astype(np.uint16) << 4))


def test_scale_keeps_dark_widened_image_dark():
    assert scale_to_uint8(np.arange(40, dtype=np.uint16) * 257).tolist() == list(range(40))


def test_scale_ignores_float_outliers():
    samples = np.append(np.full(5000, 0.4), [np.nan, np.inf, 900])
    assert set(scale_to_uint8(samples)[:5000]) == {102}


@given(arrays(st.sampled_from([np.uint16, np.int16, np.int32]), st.integers(1, 20)))
def test_scale_preserves_order(samples):
    assert (np.diff(scale_to_uint8(np.sort(samples)).astype(int)) >= 0).all()


def insert_png_chunk(data, chunk_type, payload):
    chunk = struct.pack(">I", len(payload)) + chunk_type + payload + struct.pack(">I", zlib.crc32(chunk_type + payload))
    return data[:33] + chunk + data[33:]


def encode_pq_still(kind):
    samples = encode_hdr(create_color_chart(), 16)
    narrow_samples = (samples / 257).round().astype(np.uint8)
    if kind == "png":
        return insert_png_chunk(encode_image(samples, ".png"), b"cICP", bytes([9, 16, 0, 1]))
    if kind == "avif":
        data = save_image(narrow_samples, "AVIF", quality=100, subsampling="4:4:4", speed=10)
        start = data.index(b"colrnclx") + 8
        return data[:start] + struct.pack(">HH", 9, 16) + data[start + 4 :]
    if kind == "icc":
        return save_image(narrow_samples, "TIFF", icc_profile=bytes(132) + b"cicp\0\0\0\0\x09\x10\0\x01")
    import pillow_heif

    file = io.BytesIO()
    heif_file = pillow_heif.from_bytes("RGB;16", (96, 64), samples.tobytes())
    heif_file.save(file, quality=95, color_primaries=9, transfer_characteristics=16, matrix_coefficients=9)
    return file.getvalue()


@pytest.mark.parametrize(("kind", "tolerance"), [("png", 1), ("avif", 12), ("heic", 8), ("icc", 5)])
def test_photo_converts_pq_still(kind, tolerance):
    """Only PNG reaches the conversion with more than 8 bits. Unconverted, the error is over 50."""
    assert compute_chart_error(decode_image(encode_pq_still(kind))) <= tolerance


@pytest.mark.parametrize("transfer", [16, 18])
def test_tone_mapping_is_monotonic_from_black_to_white(transfer):
    ramp = np.arange(256, dtype=np.uint8)[None, :, None].repeat(3, axis=2)
    levels = convert_hdr_to_srgb(ramp, ColorTags(9, transfer))[0, :, 1].astype(int)
    assert levels[0] == 0 and levels[-1] >= 250 and (np.diff(levels) >= 0).all()


def test_photo_reads_sdr_heic():
    import pillow_heif

    file = io.BytesIO()
    pillow_heif.from_bytes("RGB", (96, 64), create_color_chart().tobytes()).save(file, quality=95)
    assert compute_chart_error(decode_image(file.getvalue())) <= 3
