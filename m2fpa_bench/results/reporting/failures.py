"""The table of images that could not be read, aligned or generated, which `prepare` and `evaluate` show."""

import pandas as pd

from m2fpa_bench.dataset.pose import format_signed_angle
from m2fpa_bench.results.reporting.table import Table


def build_failure_table(failed_images: pd.DataFrame) -> Table:
    """Build a table with the count and one example path of each failure reason and pose.

    Args:
        failed_images: One row for each image, with its `path`, its reason as `failure`, and its `pitch` and `yaw` in
            degrees, which are NaN if unknown.
    """
    grouping = failed_images.groupby(["failure", "pitch", "yaw"], dropna=False)
    rows = grouping.path.agg(count="size", example="first").reset_index()
    rows["pitch / yaw"] = rows.pitch.map(format_signed_angle) + " / " + rows.yaw.map(format_signed_angle)
    values = rows.set_index(["failure", "pitch / yaw"])[["count", "example"]]
    return Table("failures", "Failures by reason and pose", values)
