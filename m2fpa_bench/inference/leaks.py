"""The check for data leakage: that no test or validation photograph was used in training.

A checkpoint records two things about each training photograph: an exact hash, and a *signature*, which is a perceptual
hash that survives re-encoding and resizing.

A *prepared set* is the dataset of aligned face images (crops) that `prepare` writes, and a *row* is one image in its
index. Two signatures match if they differ in at most `MAX_HAMMING_DISTANCE` bits.
"""

import numpy as np
import pandas as pd

from m2fpa_bench.core.errors import UserError, format_truncated_list
from m2fpa_bench.models.provenance import truncate_hashes
from m2fpa_bench.store.prepared import PreparedDataset
from m2fpa_bench.store.signatures import MAX_HAMMING_DISTANCE, compute_hamming_distances

# The hashes of the decoded pixels, of the file, and of the crop. Prepared sets of formats 1 and 2 lack the first.
_HASH_COLUMNS = ("pixel_hash", "photo", "crop")


def validate_photos_unseen(
    model_name: str,
    trained_photos: np.ndarray | None,
    trained_signatures: np.ndarray | None,
    prepared: PreparedDataset,
    rows: pd.DataFrame,
    split: str = "test",
) -> None:
    """Raise `UserError` if any of `rows` is a training photograph, or a re-encoded, resized or mirrored copy of one.

    Args:
        model_name: The model's name in the error message.
        trained_photos: Exact hashes of the training photographs, int64 (N,), or None if they are unknown.
        trained_signatures: Their signatures, uint8 (N, 48), or None if they are unknown.
        prepared: The prepared set that holds `rows`.
        rows: The rows of its index to check. Failed images are ignored.
        split: The name of `rows` in the error message.
    """
    rows = rows[rows.failure == ""]
    is_leaked = np.zeros(len(rows), bool)
    if trained_photos is not None:
        for column in _HASH_COLUMNS:
            hashes = rows[column].to_numpy("S32")
            is_leaked |= (hashes != b"") & np.isin(truncate_hashes(hashes), trained_photos)
    if trained_signatures is not None:
        distances = compute_hamming_distances(prepared, rows[~is_leaked], trained_signatures)
        is_leaked[~is_leaked] = distances <= MAX_HAMMING_DISTANCE
    if is_leaked.any():
        raise UserError(
            f"{model_name} was trained on {is_leaked.sum():,} of the {split} photographs under other names (identical, "
            "re-encoded, resized or mirrored), so the result would be invalid: "
            f"{format_truncated_list(rows.path[is_leaked])}. "
            "Remove them, or test other people."
        )
