import errno
import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from m2fpa_bench.core.errors import BadImageError
from m2fpa_bench.core.image_arrays import encode_image
from m2fpa_bench.core.images import Photo, read_image
from tests.support import write_random_image

# The operation that converts an upright image to one that is stored with the EXIF orientation.
INVERSE_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


@pytest.fixture(scope="module")
def pixels(tmp_path_factory):
    """A smooth RGB image of 160x96 pixels."""
    return write_random_image(tmp_path_factory.mktemp("image") / "a.png", 0, 160)[:96]


def encode_with_pillow(image, image_format, **options):
    file = io.BytesIO()
    image.save(file, image_format, **options)
    return file.getvalue()


def decode_image(data):
    decoded_pixels, _ = Photo(data).get_scaled_pixels()
    return decoded_pixels


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", INVERSE_TRANSPOSE_BY_ORIENTATION)
def test_photo_applies_exif_orientation(pixels, image_format, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    stored_image = Image.fromarray(pixels).transpose(INVERSE_TRANSPOSE_BY_ORIENTATION[orientation])
    photo = Photo(encode_with_pillow(stored_image, image_format, exif=exif))
    assert (photo.width, photo.height) == (160, 96)
    quarter_size_pixels, _ = photo.get_scaled_pixels(0.25)
    assert abs(quarter_size_pixels - pixels.reshape(24, 4, 40, 4, 3).mean(axis=(1, 3))).mean() < 6
    full_size_pixels, _ = photo.get_scaled_pixels()
    assert abs(full_size_pixels.astype(int) - pixels).mean() < 4


@pytest.mark.parametrize("exif", [b"Exif\0\0garbage!", b"Exif\0\0II*\0"])
def test_photo_ignores_unreadable_exif(pixels, exif):
    assert decode_image(encode_with_pillow(Image.fromarray(pixels), "JPEG", exif=exif)).shape == pixels.shape


@pytest.mark.parametrize(("mode", "image_format"), [("P", "PNG"), ("RGBA", "PNG"), ("CMYK", "JPEG"), ("CMYK", "TIFF")])
def test_photo_converts_color_mode_to_rgb(pixels, mode, image_format):
    image = Image.fromarray(pixels)
    converted_image = image.quantize() if mode == "P" else image.convert(mode)
    decoded_pixels = decode_image(encode_with_pillow(converted_image, image_format))
    assert abs(decoded_pixels.astype(int) - pixels).mean() < 7


@pytest.mark.parametrize("image_format", ["PNG", "TIFF"])
@pytest.mark.parametrize(("dtype", "factor"), [(np.uint8, 1), (np.uint16, 257)])
def test_photo_reads_grey_image(pixels, image_format, dtype, factor):
    grey_pixels = pixels[..., 0]
    data = encode_with_pillow(Image.fromarray(grey_pixels.astype(dtype) * factor), image_format)
    assert (decode_image(data) == grey_pixels[..., None]).all()


@pytest.mark.parametrize("suffix", [".png", ".tiff"])
def test_photo_reads_16_bit_rgb(pixels, suffix):
    assert (decode_image(encode_image(pixels.astype(np.uint16) * 257, suffix)) == pixels).all()


def test_read_image_decodes_heic(shared_data_directory):
    actual = read_image(shared_data_directory / "faults/london.heic")
    expected = read_image(shared_data_directory / "data/london/neutral_front/001_03.jpg")
    assert np.allclose(actual.mean(axis=(0, 1)), expected.mean(axis=(0, 1)), atol=3)


@given(st.sampled_from([".jpg", ".png", ".tif", ".bmp"]), st.integers(0, 400), st.binary(max_size=8), st.booleans())
def test_photo_gives_pixels_or_reason_for_damaged_bytes(suffix, offset, replacement, is_truncated):
    data = encode_image(np.arange(1200, dtype=np.uint8).reshape(20, 20, 3), suffix)
    remainder = b"" if is_truncated else data[offset + len(replacement) :]
    try:
        decoded_pixels = decode_image(data[:offset] + replacement + remainder)
    except BadImageError as error:
        assert str(error)
    else:
        assert decoded_pixels.dtype == np.uint8
        assert decoded_pixels.shape[2] == 3


def test_photo_propagates_disk_error(monkeypatch):
    def raise_io_error(*_, **__):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(Image, "open", raise_io_error)
    with pytest.raises(OSError, match="Input/output"):
        Photo(b"")
