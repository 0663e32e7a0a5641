"""Rendering text labels for contact sheets (grids of sample faces) and other images."""

from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

_LINE_HEIGHT = 14
# The horizontal and the vertical margin, each summed over both sides, in pixels.
_TOTAL_MARGIN = 2
_MIN_FONT_SIZE = 6
_MAX_FONT_SIZE = 11
# In characters. The other sizes are in pixels.
_MAX_LINE_LENGTH = 60
_HIGHLIGHT_COLOR = (0, 114, 178)


@cache
def _load_font(font_size: int) -> ImageFont.FreeTypeFont:
    """Load matplotlib's DejaVu Sans, which covers accents, Greek and Cyrillic, without the slow matplotlib import."""
    matplotlib_spec = find_spec("matplotlib")
    assert matplotlib_spec and matplotlib_spec.origin
    font_path = Path(matplotlib_spec.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf"
    return ImageFont.truetype(font_path, font_size, layout_engine=ImageFont.Layout.BASIC)


def _select_font(text: str, width: int) -> ImageFont.FreeTypeFont:
    """Return the largest font in which `text` fits `width` pixels, or else the smallest font."""
    full_size_width = max(1, _load_font(_MAX_FONT_SIZE).getlength(text))
    fitting_size = int(_MAX_FONT_SIZE * (width - _TOTAL_MARGIN) / full_size_width)
    return _load_font(max(_MIN_FONT_SIZE, min(_MAX_FONT_SIZE, fitting_size)))


def render_caption(
    lines: Sequence[str], width: int, height: int | None = None, is_highlighted: bool = False
) -> np.ndarray:
    """Render centred `lines` of text as a (height, width, 3) uint8 RGB image.

    Args:
        lines: The text. A long line is truncated and gets a smaller font.
        width: The image's width in pixels.
        height: The image's height in pixels. By default it fits the lines.
        is_highlighted: Whether to draw white on blue instead of black on white.
    """
    background_color = _HIGHLIGHT_COLOR if is_highlighted else "white"
    text_color = "white" if is_highlighted else "black"
    height = height or _LINE_HEIGHT * len(lines) + _TOTAL_MARGIN
    image = Image.new("RGB", (width, height), background_color)
    for line_index, line in enumerate(lines):
        text = " ".join(line.split())[:_MAX_LINE_LENGTH]
        centre_y = height / 2 + _LINE_HEIGHT * (line_index - (len(lines) - 1) / 2)
        ImageDraw.Draw(image).text((width / 2, centre_y), text, text_color, _select_font(text, width), anchor="mm")
    return np.asarray(image)


def append_caption(image: np.ndarray, lines: Sequence[str], is_highlighted: bool = False) -> np.ndarray:
    """Return the (height, width, 3) uint8 RGB `image` with `lines` rendered below it by `render_caption`."""
    return np.vstack([image, render_caption(lines, image.shape[1], is_highlighted=is_highlighted)])
