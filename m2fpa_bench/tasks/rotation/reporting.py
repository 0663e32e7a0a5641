"""The tables and charts of the rotation task.

A `view` argument is the recognizers and scorings that one report shows. In the report's text, a view is one probe: a
photograph from one direction.

A model turns a frontal image to a probe's pose (the scoring `generated`), and the output is compared with the probe's
photograph. L1 is their mean absolute pixel difference, and the identity similarity is the cosine of their embeddings.
The pose error is the angle between the requested pose and a pose estimator's estimate.
"""

from collections.abc import Sequence
from dataclasses import replace

from m2fpa_bench.metrics.image_quality import IDENTITY_SIMILARITY, L1
from m2fpa_bench.metrics.metric import Metric
from m2fpa_bench.results.reporting import layouts
from m2fpa_bench.results.reporting.presenter import Section
from m2fpa_bench.results.reporting.view import ReportView
from m2fpa_bench.results.scoring import Scoring
from m2fpa_bench.tasks.rotation.scoring import POSE_ERROR

# The upper end of the heat maps' color scale.
_POSE_ERROR_SCALE_DEGREES = 45
_OVERALL_NOTE = (
    "Each face is held against the real photograph of the pose that was asked for, and `original` is the frontal image "
    "left as it is. The pose error is that of head-pose's estimate, and `Real` its error on the photograph."
)


def create_sections(view: ReportView, metrics: Sequence[Metric], failure_treatment: str) -> list[Section]:
    """Return every section but the list of failures.

    Args:
        view: The recognizers and scorings to show.
        metrics: The columns of the overall table.
        failure_treatment: The words for how failed probes are counted.
    """
    title = f"All {view.results[0].summary.data.probes:,} views"
    overall_tables = [
        replace(table, note=_OVERALL_NOTE)
        for table in layouts.build_overall_table(view, "overall", title, metrics, with_intervals=False)
    ]
    # Only identity depends on the recognizer.
    first_recognizer_view = next(iter(view.split_by_recognizer().values()))
    generated_entries = [entry for entry in first_recognizer_view.entries if entry.scoring == Scoring.GENERATED]
    pose_error_maps = list(layouts.build_pose_maps(generated_entries, POSE_ERROR, _POSE_ERROR_SCALE_DEGREES))
    return [
        Section("The answer", overall_tables, pose_error_maps),
        _create_pose_section(view, IDENTITY_SIMILARITY, failure_treatment),
        _create_pose_section(first_recognizer_view, L1, failure_treatment),
        _create_pose_section(first_recognizer_view, POSE_ERROR, failure_treatment),
    ]


def _create_pose_section(view: ReportView, metric: Metric, failure_treatment: str) -> Section:
    capitalized_label = metric.label[0].upper() + metric.label[1:]
    tables = list(layouts.build_pitch_tables(view, metric, failure_treatment))
    return Section(f"{capitalized_label} by pose", tables, list(layouts.build_yaw_chart(view, metric)))
