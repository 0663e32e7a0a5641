"""The metric values of all the benchmark's results as one long table, and the check that each GAN has learned.

`figures` names that table, with one metric value in each row; it is not a picture. A row's `scoring` says which images
the recognizer compared: the `original` ones, the `generated` ones, or both `fused` (the mean of the two similarities).
Its `by` is `all` if it covers every probe (test image), and `pose` if it covers one `pitch` and `yaw`. `low` and `high`
bound the 95% confidence interval, and are NaN for the values that this module computes.

The task is `identification`, which scores frontalized faces, or `rotation`, which scores frontal faces turned to other
poses. Rank-1 is the percentage of probes whose best match is the correct subject. `FAILED` is the percentage of probes
that could not be processed. `REMAINING_YAW` is the absolute yaw that a pose estimator measures in the scored images,
and `POSE_ERROR` the angle between its estimate and the requested pose, both in degrees. `L1` is the mean absolute pixel
error, from 0 to 1, and `L1_MEAN_FACE` that of always returning the mean training face.
"""

from collections.abc import Iterator, Mapping, Sequence

import pandas as pd

from m2fpa_bench.metrics.frontality import REMAINING_YAW
from m2fpa_bench.metrics.image_quality import L1, L1_MEAN_FACE
from m2fpa_bench.metrics.metric import FAILED, Metric
from m2fpa_bench.metrics.ranks import RANK1
from m2fpa_bench.results.reporting.view import get_recognizer_title
from m2fpa_bench.results.result import Result
from m2fpa_bench.results.scoring import Scoring
from m2fpa_bench.tasks.rotation.scoring import POSE_ERROR

from .methods import GAN_METHODS

# The results of each (task, method), one for each training seed. A method is a model's name, such as `tp-gan`.
BenchmarkResults = Mapping[tuple[str, str], Sequence[Result]]

# Rank-1 over the probes whose absolute yaw is at most 45 degrees.
RANK1_TO_45 = Metric("rank1_to_45", "Rank-1 to ±45", "%")
_MAX_MODERATE_YAW = 45
_COLUMNS = ["task", "method", "seed", "recognizer", "scoring", "by", "pitch", "yaw", "metric", "value", "low", "high"]
# A scoring's images, as the column `images_of` of a result's frontality table names them.
_FRONTALITY_IMAGES_BY_SCORING: dict[str, str] = {Scoring.ORIGINAL: "input", Scoring.GENERATED: "generated"}
_MIN_MULTIPLE_OF_CHANCE = 10
_MAX_POSE_ERROR_DEGREES = 15


def _iterate_extra_metric_values(result: Result) -> Iterator[tuple[str, str, str, float]]:
    """Yield the recognizer, scoring, metric and value of each overall metric that `result.statistics` lacks."""
    # `result.methods` maps (recognizer, scoring) to a table with one row for each probe. Its column `hit` is whether
    # the best match is the correct subject.
    for (recognizer, scoring), probes in result.methods.items():
        yield recognizer, scoring, FAILED.name, FAILED.compute_values(probes).mean()
        is_identification = "hit" in probes
        if is_identification:
            moderate_yaw_hits = probes.hit[probes.yaw.abs() <= _MAX_MODERATE_YAW]
            yield recognizer, scoring, RANK1_TO_45.name, 100 * moderate_yaw_hits.mean()
            frontality = result.extras["frontality"]
            is_scored_image = frontality.images_of == _FRONTALITY_IMAGES_BY_SCORING.get(scoring)
            yield recognizer, scoring, REMAINING_YAW.name, frontality.remaining_yaw[is_scored_image].mean()


def _collect_result_metric_values(result: Result) -> pd.DataFrame:
    """Return the metric values of `result` overall and by pose, with the recognizers under their display names."""
    stored_figures = result.statistics[result.statistics.by.isin(["all", "pose"])]
    extra_figures = pd.DataFrame(
        _iterate_extra_metric_values(result), columns=["recognizer", "scoring", "metric", "value"]
    )
    figures = pd.concat([stored_figures, extra_figures.assign(by="all")])
    display_names = {record.name: get_recognizer_title(record.display_name) for record in result.summary.recognizers}
    return figures.assign(recognizer=figures.recognizer.map(display_names))


def collect_metric_values(results: BenchmarkResults) -> pd.DataFrame:
    """Return the rows of `benchmark.csv`: every metric over all probes, and Rank-1 also by pose."""
    figure_tables = []
    for (task, method), seed_results in results.items():
        for seed, result in enumerate(seed_results):
            figure_tables.append(_collect_result_metric_values(result).assign(task=task, method=method, seed=seed))
    figures = pd.concat(figure_tables, ignore_index=True)[_COLUMNS].dropna(subset="value")
    return figures[(figures.by == "all") | (figures.metric == RANK1.name)].reset_index(drop=True)


def find_gan_learning_failures(figures: pd.DataFrame, chance_percent: float) -> list[str]:
    """Return one sentence for each quality threshold that a GAN's generated faces fail.

    Rank-1 to ±45 must be at least ten times chance, L1 below the mean training face's, and the pose error at most 15
    degrees. The thresholds were set for `--scale small`, which trains narrow networks on synthetic subjects.

    Args:
        figures: The rows that `collect_metric_values` returns. A metric that a task lacks is not checked for it.
        chance_percent: The Rank-1 of random guessing, in percent.
    """
    is_checked = (figures.by == "all") & (figures.scoring == Scoring.GENERATED) & figures.method.isin(GAN_METHODS)
    values = figures[is_checked].pivot(index=["method", "seed", "task", "recognizer"], columns="metric", values="value")
    values = values.reindex(columns=[RANK1_TO_45.name, L1.name, L1_MEAN_FACE.name, POSE_ERROR.name])
    failures = []
    for (method, _, _, recognizer), rank1, l1, mean_face_l1, pose_error in values.itertuples(name=None):
        if rank1 < _MIN_MULTIPLE_OF_CHANCE * chance_percent:
            failures.append(f"{method}'s Rank-1 to ±45 with {recognizer}, {rank1:.1f}, is under ten times chance.")
        # DR-GAN has no pixel loss.
        if l1 >= mean_face_l1 and method != "dr-gan":
            failures.append(f"{method}'s L1, {l1:.4f}, does not beat the mean training face's, {mean_face_l1:.4f}.")
        if pose_error > _MAX_POSE_ERROR_DEGREES:
            failures.append(f"{method}'s turned faces miss their pose by {pose_error:.1f} degrees.")
    return list(dict.fromkeys(failures))
