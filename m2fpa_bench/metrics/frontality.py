"""Metrics of whether generated faces are frontal, which neither recognition rates nor pixel errors show.

A frontalizer is a model that generates a frontal view of a face. The functions here take a table of measurements with
one row for each image, and these columns:

- `images_of`: `input` for the frontalizer's input, `generated` for its output, or `frontal` for a real frontal image.
- `yaw`: the labelled yaw of the input, in degrees.
- `face_found`: whether the face detector found a face.
- `template_distance`: the mean distance in pixels of the five detected landmarks from the template, their standard
  positions in an aligned frontal face.
- `remaining_yaw`: the absolute yaw that a pose estimator measures in the image, in degrees.
"""

import numpy as np
import pandas as pd

from m2fpa_bench.core.diagnostic_codes import Code
from m2fpa_bench.core.diagnostics import Diagnostic, create_diagnostic
from m2fpa_bench.metrics.metric import Metric

FACE_FOUND = Metric("face_found", "Face found", "%", digits=0)
TEMPLATE_DISTANCE = Metric("template_distance", "Distance from the template", "pixels", higher_is_better=False)
REMAINING_YAW = Metric("remaining_yaw", "Estimated yaw", "degrees", higher_is_better=False)
FRONTALITY_METRICS = (FACE_FOUND, TEMPLATE_DISTANCE, REMAINING_YAW)

# An image counts as a profile from an absolute yaw of 60, or from 30 if no image reaches 60.
_PROFILE_YAWS_DEGREES = (60, 30)
# A metric says nothing about a model unless the inputs' median exceeds the frontal images' median by more than this,
# in the metric's unit.
_MIN_INPUT_GAPS = {TEMPLATE_DISTANCE: 2, REMAINING_YAW: 10}
# Nor does it if it is missing for a larger fraction of the inputs than this.
_MAX_MISSING_FRACTION = 0.5


def summarize_frontality(measurements: pd.DataFrame, group_columns: list[str]) -> pd.DataFrame:
    """Return, for each group, the percentage of faces found, the other two metrics' medians, and the image count.

    An image in which no face was found has no template distance, so it does not enter that median.
    """
    groups = measurements.groupby(group_columns, sort=False, dropna=False)
    found_percents = 100 * groups[FACE_FOUND.name].mean()
    medians = groups[[TEMPLATE_DISTANCE.name, REMAINING_YAW.name]].median()
    image_counts = groups.size().rename("images")
    return pd.concat([found_percents, medians, image_counts], axis=1).reset_index()


def _create_warning(
    frontalizer_name: str, metric: Metric, non_frontal_rows: pd.DataFrame, frontal_median: float
) -> Diagnostic:
    """Create the warning. It quotes the largest yaw, as the last column of a report's frontality table does."""
    absolute_yaws = non_frontal_rows.yaw.abs()
    max_yaw = float(absolute_yaws.max())
    summary = summarize_frontality(non_frontal_rows[absolute_yaws == max_yaw], ["images_of"]).set_index("images_of")
    medians = summary[metric.name]
    if np.isnan(medians["generated"]):
        return create_diagnostic(Code.NO_GENERATED_FACE, frontalizer=frontalizer_name, yaw=max_yaw)
    found_percent = summary[FACE_FOUND.name]["generated"]
    return create_diagnostic(
        Code.NOT_FRONTAL,
        frontalizer=frontalizer_name,
        yaw=max_yaw,
        measure=metric.label.lower(),
        unit=metric.unit,
        generated=medians["generated"],
        input=medians["input"],
        frontal=frontal_median,
        found_percent=found_percent if found_percent < 100 else None,
    )


def _select_profile_rows(non_frontal_rows: pd.DataFrame) -> pd.DataFrame:
    absolute_yaws = non_frontal_rows.yaw.abs()
    min_yaw = next((yaw for yaw in _PROFILE_YAWS_DEGREES if (absolute_yaws >= yaw).any()), np.inf)
    return non_frontal_rows[absolute_yaws >= min_yaw]


def check_frontality(measurements: pd.DataFrame, frontalizer_name: str) -> list[Diagnostic]:
    """Return one warning if the frontalizer brings profiles less than halfway to frontal, and otherwise none.

    A generated face that the detector does not find counts as being as far from frontal as the median input.
    """
    frontal_rows = measurements[measurements.images_of == "frontal"]
    non_frontal_rows = measurements[measurements.images_of != "frontal"]
    profile_rows = _select_profile_rows(non_frontal_rows)
    input_rows = profile_rows[profile_rows.images_of == "input"]
    generated_rows = profile_rows[profile_rows.images_of == "generated"]
    if input_rows.empty or generated_rows.empty:
        return []
    for metric, min_input_gap in _MIN_INPUT_GAPS.items():
        if input_rows[metric.name].isna().mean() > _MAX_MISSING_FRACTION:
            continue
        frontal_values = frontal_rows[metric.name]
        frontal_median = frontal_values.median() if frontal_values.notna().any() else 0
        input_median = input_rows[metric.name].median()
        generated_median = generated_rows[metric.name].fillna(input_median).median()
        input_gap = input_median - frontal_median
        generated_gap = generated_median - frontal_median
        if input_gap > min_input_gap and generated_gap > input_gap / 2:
            return [_create_warning(frontalizer_name, metric, non_frontal_rows, frontal_median)]
    return []
