"""Selecting each subject's gallery (enrolled) photograph when the data names none: the most frontal good one.

A prepared set's index is the table that `prepare` writes, with one row for each image. A probe is a query image.
"""

import cv2
import numpy as np
import pandas as pd

from m2fpa_bench.dataset.roles import assign_gallery_roles

# A photograph's cost is its angle from frontal, in degrees, plus this penalty for each quality defect.
_DEFECT_PENALTY_DEGREES = 10
_UNKNOWN_POSE_DEGREES = 180
# A lower confidence of the face detector, from 0 to 1, is a defect.
_MIN_CONFIDENCE = 0.85
# A photograph is blurred below this fraction of the median sharpness of its subject's photographs.
_MIN_SHARPNESS_RATIO = 0.5


def compute_sharpness(crop: np.ndarray) -> float:
    """Return the standard deviation of the Laplacian of the green channel, in the centre of a uint8 RGB `crop`."""
    central_half = np.s_[len(crop) // 4 : -len(crop) // 4]
    laplacian = cv2.Laplacian(crop[central_half, central_half, 1], cv2.CV_16S)
    _, standard_deviation = cv2.meanStdDev(laplacian)
    return round(float(standard_deviation[0, 0]), 2)


def select_gallery(index: pd.DataFrame) -> pd.DataFrame:
    """Return a prepared set's `index` with the `role` of each `enrollable` row set to gallery or probe.

    Each subject's photograph of lowest cost is enrolled. The quality defects are a second face, a low confidence of
    the detector, and blur. `enrollable` marks the candidates, and `faces` is the number of faces in a photograph.
    """
    median_sharpness = index.groupby("subject").sharpness.transform("median")
    defects = [
        index.faces > 1,
        index.confidence < _MIN_CONFIDENCE,
        index.sharpness < _MIN_SHARPNESS_RATIO * median_sharpness,
    ]
    degrees_from_frontal = np.hypot(index.pitch, index.yaw).fillna(_UNKNOWN_POSE_DEGREES)
    costs = degrees_from_frontal + _DEFECT_PENALTY_DEGREES * sum(defects)
    # A photograph whose alignment failed gets the cost NaN.
    return assign_gallery_roles(index, costs.mask(index.failure != ""))
