"""The base class of every evaluation task.

A task selects images from a prepared set (the aligned face crops that `prepare` wrote), scores the models' outputs for
them, and creates the report. Probes are the images that are tested, and the gallery is what they are compared with. A
scoring says which version of the images is compared, such as `original` or `generated`. A method is one model under
one scoring.

A frontalizer generates a frontal view of a face. Strangers are probes of subjects who are not enrolled. A scene is a
subject's images that differ only in pose. A track is a sequence of video frames that counts as one image. A departure
is a deviation from the published protocol. A view (`ReportView`) holds the methods that a report shows, as entries.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import numpy as np
import pandas as pd

from m2fpa_bench.core.diagnostics import Diagnostic
from m2fpa_bench.core.errors import UserError
from m2fpa_bench.dataset.binning import bin_poses
from m2fpa_bench.dataset.protocol import Protocol
from m2fpa_bench.dataset.reader import get_reader
from m2fpa_bench.dataset.tracks import expand_to_track_frames, replace_paths_with_track_names
from m2fpa_bench.inference.source import Source
from m2fpa_bench.metrics.image_quality import L1, PSNR, SHARPNESS, SSIM
from m2fpa_bench.metrics.metric import ImageMetric, Metric
from m2fpa_bench.metrics.paired import ProbeOutcomes
from m2fpa_bench.models.interface import Model
from m2fpa_bench.models.kinds import Recognizer
from m2fpa_bench.results.record import EvaluationSettings
from m2fpa_bench.results.reporting import layouts
from m2fpa_bench.results.reporting.failures import build_failure_table
from m2fpa_bench.results.reporting.presenter import Section
from m2fpa_bench.results.reporting.view import ReportEntry, ReportView
from m2fpa_bench.results.result import METHOD_COLUMNS, Result
from m2fpa_bench.store.prepared import PreparedDataset
from m2fpa_bench.tasks.common.predictions import GalleryAndProbes, Predictions
from m2fpa_bench.tasks.common.selection import Selection, with_tracks
from m2fpa_bench.tasks.common.split_validation import validate_split
from m2fpa_bench.tasks.common.statistics import create_groupings, create_statistics_table, summarize_metrics


@dataclass(frozen=True)
class Scores:
    """The tables of one method.

    Attributes:
        probes: One row for each probe, with its measurements.
        statistics: One row for each metric and group of probes, with its confidence interval.
        extras: Additional tables, by name. Each becomes `NAME.parquet`.
    """

    probes: pd.DataFrame
    statistics: pd.DataFrame
    extras: dict[str, pd.DataFrame] = field(default_factory=dict)

    def with_extra(self, name: str, table: pd.DataFrame) -> Self:
        """Return a copy that also has the additional table `name`."""
        return replace(self, extras=self.extras | {name: table})


# The key is (model name, scoring).
ScoresByMethod = dict[tuple[str, str], Scores]


class Task:
    """The base class of every task. The simplest subclass sets `metrics` and implements `measure`.

    `evaluate` calls `assign_models` and `select`, runs the models, and then calls `score`, `diagnose`,
    `create_shared_tables` and `sections`. No method may modify its arguments.

    Attributes:
        metrics: The task's metrics. The first is the headline metric.
        model_kind: The class of the models that are scored.
        sources: Transformations of the probes. Each adds a scoring against the unchanged gallery.
        image_metrics: These compare the images of `sources` and of a frontalizer with the true frontal images.
        model_column: The heading of the column of model names in tables.
        row_noun: The plural noun for the rows of the result, as in "All 500 probes".
        failure_treatment: What happens to failed probes, as in "3 probes failed, and are left out".
        pairing_column: The column whose values are the independent units of `compare`'s paired tests.
        label_columns: Columns of ground truth, in which results must agree to be compared.
        from_frontal: Whether the model's input is the frontal image of a probe's scene, and the probe's own photograph
            is the expected output, as in the rotation task.
        supported_options: Which of the options `degrade` and `quality` the task accepts.
    """

    metrics: ClassVar[Sequence[Metric]]
    model_kind: ClassVar[type[Model]] = Recognizer
    sources: Sequence[Source] = ()
    image_metrics: Sequence[ImageMetric] = (L1, PSNR, SSIM, SHARPNESS)
    model_column = "recognizer"
    row_noun = "probes"
    failure_treatment = "left out"
    pairing_column = "subject"
    label_columns: Sequence[str] = ()
    from_frontal = False
    supported_options: Sequence[str] = ()

    @property
    def headline(self) -> Metric:
        """The task's primary metric, which the report shows first."""
        return self.metrics[0]

    # Selection.

    def assign_models(
        self, protocol: Protocol, model: object, recognizers: Sequence[object]
    ) -> tuple[list[object], object]:
        """Give the values of `--model` and `--recognizer` their roles.

        Returns:
            The models whose outputs are scored, and the frontalizer or None.
        """
        return list(recognizers or protocol.recognizers), model

    def select(self, prepared: PreparedDataset, protocol: Protocol, settings: EvaluationSettings) -> Selection:
        """Select the images to evaluate. By default they are the protocol's gallery, probes and strangers."""
        if prepared.pairs is not None:
            raise UserError(
                f"{prepared.directory} holds pairs for verification, and no gallery and probes. "
                "Use --task verification."
            )
        split = prepared.create_scorable_split(protocol, settings.pitches)
        split, split_diagnostics = validate_split(prepared, split, has_pitch_filter=bool(settings.pitches))
        selection = Selection(
            prepared,
            settings,
            rows=bin_poses(prepared.index, protocol.bin).loc[
                expand_to_track_frames(prepared.index, split.get_test_index())
            ],
            probes=replace_paths_with_track_names(split.probes),
            gallery=replace_paths_with_track_names(split.gallery),
            strangers=replace_paths_with_track_names(split.strangers),
            diagnostics=split.find_departures() + split_diagnostics,
            complete_pitches=split.find_complete_pitches(),
        )
        # Only embeddings can be averaged over the frames of a track.
        return with_tracks(selection) if self.model_kind is Recognizer else selection

    def list_image_identifiers(self, selection: Selection, column: str) -> tuple[list[object], list[object]]:
        """Identify the evaluated images in a fixed order, so that `compare` can tell whether two results share them.

        Args:
            selection: The evaluated images.
            column: `name` to identify an image by its name, or the column of one of its hashes.

        Returns:
            The identifiers of the gallery, and those of the probes and strangers.
        """
        prepared = selection.prepared
        # In a published dataset, the scene and the pose identify an image however a copy names its files.
        is_named_by_path = prepared.reader.is_user_data or not prepared.is_photographed

        def list_identifiers(images: pd.DataFrame) -> list[object]:
            if column != "name":
                keys = images[column]
            elif is_named_by_path:
                keys = images.path
            else:
                keys = images.scene + "/" + images.pitch.astype(str) + "/" + images.yaw.astype(str)
            return sorted((images.subject + "/" + keys).tolist())

        return list_identifiers(selection.gallery), list_identifiers(pd.concat([selection.probes, selection.strangers]))

    def count_probes(self, selection: Selection) -> int:
        """Return the number of rows that each method has in the result."""
        return len(selection.probes)

    # Scoring.

    def measure(self, selection: Selection, outputs: GalleryAndProbes) -> Mapping[str, np.ndarray]:
        """Return, by metric name, an array with one value for each of `selection.probes`."""
        raise NotImplementedError(f"The task {type(self).__name__} must implement `measure` or override `score`.")

    def score(self, selection: Selection, predictions: Predictions) -> Iterator[tuple[str, str, Scores]]:
        """Yield the model name, the scoring and the tables of each method.

        By default it summarizes the values of `measure`, with NaN for a probe that has no output.
        """
        probes = selection.probes
        probe_groupings = create_groupings(probes, probes.subject, selection.breakdowns)
        for model_name, scoring, comparisons in predictions.iter_scorings(selection.settings.real_gallery):
            if len(comparisons) > 1:
                continue  # `measure` takes one set of outputs, so there is no fused scoring.
            outputs = comparisons[0]
            is_scored = np.isfinite(outputs.probes.get_values_or_nan(probes.index)).all(axis=1)
            measurements = self.measure(selection, outputs)
            columns = {name: np.where(is_scored, values, np.nan) for name, values in measurements.items()}
            table = selection.create_result_rows(probes, is_scored, predictions).assign(**columns)
            statistics = create_statistics_table(summarize_metrics(probe_groupings, self.metrics, table))
            yield model_name, scoring, Scores(table, statistics)

    def diagnose(self, selection: Selection, predictions: Predictions, scores: ScoresByMethod) -> list[Diagnostic]:
        """Return the diagnostics that follow from the `predictions` and their `scores`."""
        return []

    def create_shared_tables(
        self, selection: Selection, predictions: Predictions, scores: ScoresByMethod
    ) -> dict[str, pd.DataFrame]:
        """Return, by name, additional tables of the result that belong to no single method's `Scores`."""
        return {}

    def score_degraded(
        self, selection: Selection, degraded: Predictions, clean: Predictions, scores: ScoresByMethod
    ) -> ScoresByMethod:
        """Score the `degraded` probes against the `clean` gallery, at the thresholds in the clean `scores`."""
        raise NotImplementedError(f"The task {type(self).__name__} must implement `score_degraded` for --degrade.")

    def compute_outcomes(self, entry: ReportEntry, probes: pd.DataFrame) -> dict[Metric, ProbeOutcomes]:
        """Return the per-probe values that `compare` tests, with the headline metric first.

        Args:
            entry: One method of a stored result.
            probes: That method's probes, in the order that pairs them with the other result's.
        """
        outcomes = {}
        for metric in self.metrics:
            is_tested = metric is self.headline or metric.higher_is_better is not None
            has_values = metric.value_function or metric.name in probes
            if is_tested and has_values:
                outcomes[metric] = ProbeOutcomes(metric.compute_values(probes))
        return outcomes

    # Reporting.

    def render_pictures(self, selection: Selection, result: Result) -> dict[str, bytes]:
        """Return JPEG files for the report, by file name. It is called only if `--faces` or its default allows."""
        return {}

    def format_title(self, result: Result) -> str:
        """Return the title of the report."""
        data = result.summary.data
        data_name = f"{data.dataset}, protocol {data.protocol}"
        if data.protocol == data.dataset and get_reader(data.dataset).is_user_data:
            data_name = "Your own images"
        return f"{data_name}: {data.probes:,} {self.row_noun}"

    def sections(self, view: ReportView) -> list[Section]:
        """Return the tables and charts of one result, or of several side by side, with the main metrics first."""
        headline = self.headline
        title = f"All {view.results[0].summary.data.probes:,} {self.row_noun}, with 95% intervals"
        overall_tables = list(layouts.build_overall_table(view, "overall", title, self.metrics))
        color_scale_max = (
            100 if headline.is_rate else 2 * max(entry.get_overall_value(headline) for entry in view.entries)
        )
        pose_tables = [
            *layouts.build_pitch_tables(view, headline, self.failure_treatment),
            *layouts.build_breakdown_tables(view, headline),
        ]
        return [
            Section(
                "The answer", overall_tables, list(layouts.build_pose_maps(view.entries, headline, color_scale_max))
            ),
            Section("By pose", pose_tables, list(layouts.build_yaw_chart(view, headline))),
            self.create_failure_section(view),
        ]

    def label_failed_rows(self, failed_rows: pd.DataFrame) -> pd.DataFrame:
        """Return `failed_rows` of the result with the columns that list them: `path`, `pitch` and `yaw`."""
        return failed_rows

    def create_failure_section(self, view: ReportView) -> Section:
        """Return the section that lists the failed probes of a single result."""
        result = view.results[0]
        failed_rows = self.label_failed_rows(result.probes.query("failure != ''"))
        has_frontalizer = result.summary.frontalizer is not None
        heading = "Failures to read, align or generate" if has_frontalizer else "Failures to read or align"
        if view.is_comparison or failed_rows.empty:
            return Section(heading, [])
        return Section(heading, [build_failure_table(failed_rows.drop_duplicates("path"))])

    def create_csv_table(self, result: Result) -> tuple[str, pd.DataFrame]:
        """Return the file name and the rows of the result's CSV file."""
        rows = result.statistics[result.statistics.by.isin(["all", "pose"])]
        return "metrics.csv", rows[[*METHOD_COLUMNS, "by", "pitch", "yaw", "metric", "value", "low", "high", "probes"]]

    def load_published_figures(self, view: ReportView) -> pd.DataFrame | None:
        """Return published metric values as `read_cited_figures` does, or None if none are comparable with `view`."""
        return None
