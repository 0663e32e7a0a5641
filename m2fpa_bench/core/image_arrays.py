"""Encoding, resizing and tiling images that are uint8 arrays."""

from collections.abc import Sequence

import cv2
import numpy as np

_WHITE = 255


def encode_image(image: np.ndarray, suffix: str) -> bytes:
    """Encode an RGB (height, width, 3) or grey (height, width) `image` in the format of `suffix`, such as ".png"."""
    pixels = cv2.cvtColor(image, cv2.COLOR_RGB2BGR) if image.ndim == 3 else image
    _, encoded_image = cv2.imencode(suffix, pixels)
    return encoded_image.tobytes()


def resize_square_image(image: np.ndarray, size: int) -> np.ndarray:
    """Resize a square `image` to `size` pixels a side by area averaging. One of that size is returned, not copied."""
    return image if len(image) == size else cv2.resize(image, (size, size), interpolation=cv2.INTER_AREA)


def tile_images(rows: Sequence[Sequence[np.ndarray | None]], gap: int = 2) -> np.ndarray:
    """Arrange images in a grid on a white background, and return it as one RGB image.

    Args:
        rows: The grid's rows of (height, width, 3) images, all of one size. None leaves a cell empty.
        gap: The space between cells in pixels.
    """
    height, width = next(image.shape[:2] for row in rows for image in row if image is not None)
    row_stride = height + gap
    column_stride = width + gap
    column_count = max(map(len, rows))
    grid = np.full((len(rows) * row_stride - gap, column_count * column_stride - gap, 3), _WHITE, np.uint8)
    for row_index, row in enumerate(rows):
        for column_index, image in enumerate(row):
            if image is not None:
                top = row_index * row_stride
                left = column_index * column_stride
                grid[top : top + height, left : left + width] = image
    return grid
