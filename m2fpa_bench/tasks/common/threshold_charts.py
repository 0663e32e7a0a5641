"""The report's charts of similarity scores: the detection error trade-off (DET) curve, and histograms.

An entry is one recognizer and scoring of a result, and a view is the entries that one report shows. A genuine score
compares two images of one person, and an impostor score images of two people.

FMR is the percentage of impostor scores that a threshold accepts, FAR a target for it, and FNMR the percentage of
genuine scores that it rejects. A DET curve plots FNMR against FMR over all thresholds.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from m2fpa_bench.results.reporting.charts import Histogram, Line, LineChart
from m2fpa_bench.results.reporting.strings import to_file_name
from m2fpa_bench.results.reporting.view import ReportEntry, ReportView
from m2fpa_bench.tasks.common.operating_points import DET_TABLE, HISTOGRAM_TABLE, create_points


def compute_log_axis_start(min_percent: float) -> float:
    """Return the power of ten, at most 10, at which a logarithmic axis must start to show `min_percent`."""
    return float(10 ** min(1, np.floor(np.log10(min_percent))))


def create_det_charts(view: ReportView) -> list[LineChart]:
    """Return one chart with a DET curve for each entry, or an empty list if no entry has a false match."""
    lines = []
    rate_tables = []
    for entry in view.entries:
        curve = entry.get_extra_table(DET_TABLE)
        if curve is not None and (curve.fmr > 0).any():
            lines.append(Line(entry.label, curve.fmr.to_numpy(), curve.fnmr.to_numpy()))
            rate_tables.append(curve[["fmr", "fnmr"]])
    if not lines:
        return []
    rates = pd.concat(rate_tables)
    min_rates = rates[rates > 0].min().fillna(1)
    x_start = compute_log_axis_start(min_rates.fmr)
    y_start = compute_log_axis_start(min_rates.fnmr)
    x_label = "false match rate (%)"
    y_label = "false non-match rate (%)"
    return [LineChart("det", "Detection error trade-off", x_label, y_label, lines, (), x_start, y_start)]


def create_histogram_charts(entries: Sequence[ReportEntry]) -> Iterator[Histogram]:
    """Yield a histogram, with its thresholds marked, for each entry that has both genuine and impostor scores."""
    for entry in entries:
        histogram = entry.get_extra_table(HISTOGRAM_TABLE)
        if histogram is None or not histogram.genuine.any() or not histogram.impostor.any():
            continue
        # One empty bin is kept on either side of the scores.
        occupied_bins = np.flatnonzero(histogram.genuine + histogram.impostor)
        bin_range = slice(max(0, occupied_bins[0] - 1), occupied_bins[-1] + 2)
        counts = histogram.set_index("score")[["genuine", "impostor"]].iloc[bin_range]
        name = to_file_name(f"scores-{'-'.join(entry.labels)}")
        yield Histogram(name, f"Scores: {entry.label}", counts, _label_thresholds(entry))


def _label_thresholds(entry: ReportEntry) -> dict[str, float]:
    """Return the user's thresholds and those for each FAR, by their labels in a chart's legend."""
    settings = entry.settings
    thresholds = {}
    for point in [*create_points("threshold", settings.thresholds), *create_points("far", settings.fars)]:
        metric = point.create_metric("threshold")
        threshold = entry.get_overall_value(metric)
        if not np.isnan(threshold):
            origin = "your threshold" if point.is_user_threshold else f"FAR {point.value:g}"
            thresholds[f"{origin}: {metric.apply_display_rounding(threshold):.4f}"] = threshold
    return thresholds
