"""`ImageSet`: one version of a prepared set's images, such as the originals or a frontalizer's outputs.

An image set holds no pixels. It holds a content hash for each row of the prepared set, under which results are cached,
and a function that produces the images of a batch when they are needed.

A *prepared set* is the dataset of aligned face images (crops) that `prepare` writes, and a *row* is one image in its
index. A *frame* is one such crop. *Conditions* are a model's inputs besides the image: poses and landmarks. A *measure*
computes one array per image.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from m2fpa_bench.core import fingerprint
from m2fpa_bench.inference.batch import ORIGINAL, InferenceBatch
from m2fpa_bench.inference.image_cache import GeneratedImageCache
from m2fpa_bench.inference.lazy_runner import LazyRunner

# 128-bit hashes as hexadecimal digits. An empty string marks a row without an image.
HASH_DTYPE = "S32"


def combine_row_hashes(hashes: np.ndarray, *other_columns: np.ndarray) -> np.ndarray:
    """Hash several columns into one hash per row.

    Args:
        hashes: Hashes, (row count,). Where one is empty, so is the result.
        other_columns: Further hashes (row count,), or numbers (row count, K).
    """
    columns = [column.tolist() if column.ndim == 1 else map(bytes, column) for column in (hashes, *other_columns)]
    combined = [fingerprint.hash_bytes(b"".join(cells)) if cells[0] else "" for cells in zip(*columns, strict=True)]
    return np.array(combined, HASH_DTYPE)


def _get_original_frames(batch: InferenceBatch, rows: np.ndarray) -> np.ndarray:
    return batch.images[ORIGINAL]


@dataclass(frozen=True, eq=False)
class ImageSet:
    """A named image for some rows of a prepared set. Instances are compared and hashed by identity.

    Attributes:
        name: The key of these images in `InferenceBatch.images`.
        cache_key: A hash of what determines the images and is common to all rows, such as a model's weights. None
            disables the caching of anything that is computed from them.
        row_hashes: A hash of what determines each row's image, (row count,). It is empty for a row without an image.
        generate: Takes a batch of original frames with the conditions in `needs`, and its row numbers. Returns the
            uint8 images (N, side, side, 3).
        needs: The names of the conditions that `generate` takes, such as `pose`.
        generator: The model behind `generate`, if there is one. A GPU runs it directly, without calling `generate`.
        image_cache: The disk cache of that model's images, if they can be cached.
        failure_reasons: By row, why that model cannot generate the row's image.
    """

    name: str
    cache_key: str | None
    row_hashes: np.ndarray
    generate: Callable[[InferenceBatch, np.ndarray], np.ndarray] = _get_original_frames
    needs: Sequence[str] = ()
    generator: LazyRunner | None = None
    image_cache: GeneratedImageCache | None = None
    failure_reasons: Mapping[int, str] = field(default_factory=dict)

    @property
    def row_mask(self) -> np.ndarray:
        """A boolean mask of the rows that have an image, (row count,)."""
        return self.row_hashes != b""

    def select_rows(self, row_mask: np.ndarray) -> "ImageSet":
        """Return a copy in which only the rows in the boolean `row_mask` have an image."""
        return replace(self, row_hashes=np.where(row_mask, self.row_hashes, b""))

    def extend_row_hashes(self, other_hashes: np.ndarray) -> "ImageSet":
        """Return a copy whose row hashes also cover `other_hashes`, for a measure that reads a second image."""
        return replace(self, row_hashes=combine_row_hashes(self.row_hashes, other_hashes))

    def with_dependency(self, other: "ImageSet") -> "ImageSet":
        """Return a copy whose hashes also cover those of `other`, for a model that takes its pose or landmarks."""
        cache_key = self.cache_key and f"{self.cache_key}{other.cache_key}"
        return replace(self.extend_row_hashes(other.row_hashes), cache_key=cache_key)
