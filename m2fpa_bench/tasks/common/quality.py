"""Quality measures of single images, from what `prepare` recorded, without any recognizer.

The prepared set is the directory of aligned face crops that `prepare` wrote, and a row number is a position in its
index. A track is a sequence of frames of one person whose embeddings are pooled.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from m2fpa_bench.core import frame
from m2fpa_bench.store.prepared import PreparedDataset

# A frame with fewer pixels between the eyes in its source photograph gets a proportionally lower weight.
_FULL_WEIGHT_EYE_DISTANCE = 24
_MIN_FRAME_WEIGHT = 1e-6


class QualityMeasure(NamedTuple):
    """A built-in quality measure. `unit` is empty if it has none that a reader would know."""

    unit: str
    higher_is_better: bool


QUALITY_MEASURES = {
    "pose": QualityMeasure("degrees from frontal", higher_is_better=False),
    # The face detector's confidence.
    "confidence": QualityMeasure("", higher_is_better=True),
    # In the source photograph, as if the face were frontal.
    "size": QualityMeasure("pixels between the eyes", higher_is_better=True),
    # The standard deviation of the image's Laplacian.
    "sharpness": QualityMeasure("", higher_is_better=True),
}


def measure_quality(prepared: PreparedDataset, row_numbers: pd.Index) -> pd.DataFrame:
    """Return a column for each of `QUALITY_MEASURES`, with NaN for a failed image or an unknown value."""
    images = prepared.index.loc[row_numbers]
    # cos(pitch) * cos(yaw) is the cosine of the angle between the face's direction and the camera.
    pose_cosines = np.cos(np.radians(prepared.get_poses(row_numbers).astype(float))).prod(axis=1)
    # The column `placement` starts with the row-major 2x3 similarity transform from the photograph's pixel coordinates
    # to the crop's. The length of its first column is the scale.
    alignment_scales = np.array(
        [np.nan if matrix is None else np.hypot(matrix[0], matrix[3]) for matrix in images.placement.tolist()]
    )
    # `frame` defines the geometry of a crop, not of a video frame. Dividing by the scale gives the photograph's pixels.
    eye_distances = frame.EYE_DISTANCE * prepared.size / frame.DEFAULT_SIZE / alignment_scales
    columns = {
        "pose": np.degrees(np.arccos(pose_cosines)).round(3),
        "confidence": images.confidence,
        "size": eye_distances.round(3),
        "sharpness": images.sharpness,
    }
    return pd.DataFrame(columns, row_numbers, dtype=float).where(images.failure == "")


def compute_frame_weights(prepared: PreparedDataset, tracks: pd.Series) -> pd.Series:
    """Return each frame's weight in its track: the product of one factor from 0 to 1 for each quality measure.

    Args:
        prepared: The prepared set. A measure that it lacks has the factor 1.
        tracks: Identifies the track of each frame, by the frame's row number.
    """
    quality = measure_quality(prepared, tracks.index)
    # Heuristic factors. The exponents set how strongly each measure lowers the weight.
    factors = {
        "pose": np.cos(np.radians(quality.pose) / 2) ** 4,
        "confidence": quality.confidence**4,
        "size": (quality["size"] / _FULL_WEIGHT_EYE_DISTANCE).clip(upper=1),
        "sharpness": (quality.sharpness / quality.sharpness.groupby(tracks).transform("max")) ** 0.5,
    }
    return pd.DataFrame(factors).prod(axis=1).clip(lower=_MIN_FRAME_WEIGHT)
