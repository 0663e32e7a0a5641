"""The images that a task evaluates, and their roles.

The prepared set is the directory of aligned face crops that `prepare` wrote. Its index has one row for each image, and
a row number is a position in that index. A track is a sequence of frames of one person that counts as a single probe
or gallery image. The row of its leading frame, the most frontal one that did not fail, represents the whole track.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd

from m2fpa_bench.core.diagnostics import Diagnostic
from m2fpa_bench.dataset.tracks import find_representative_frames
from m2fpa_bench.results.groups import bin_numeric_values
from m2fpa_bench.results.record import EvaluationSettings
from m2fpa_bench.store.prepared import PreparedDataset
from m2fpa_bench.tasks.common.predictions import MISSING_OUTPUT_REASON, Predictions

_MAX_BREAKDOWN_GROUP_COUNT = 50


@dataclass(frozen=True)
class Selection:
    """The images that a task uses. Every table here is a subset of the prepared set's index, by row number.

    Attributes:
        prepared: The prepared set.
        settings: The options of the evaluation.
        rows: All images that the models run on.
        probes: The images that each get a row in the result.
        gallery: The enrolled images, with which the probes are compared.
        strangers: Images of people who are not enrolled.
        diagnostics: Notes and warnings on the selection, and its departures (deviations) from the published protocol.
        complete_pitches: The pitches that have all of the protocol's probes, so that their metric values are comparable
            with published ones despite a departure.
        tracks: Maps the row number of each frame that is to be pooled to that of its track's leading frame.
    """

    prepared: PreparedDataset
    settings: EvaluationSettings
    rows: pd.DataFrame
    probes: pd.DataFrame
    gallery: pd.DataFrame
    strangers: pd.DataFrame
    diagnostics: list[Diagnostic] = field(default_factory=list)
    complete_pitches: list[float] = field(default_factory=list)
    tracks: pd.Series = field(default_factory=lambda: pd.Series(dtype=int))

    @cached_property
    def breakdowns(self) -> list[str]:
        """The metadata columns, such as lighting, that have few enough groups to report statistics by."""
        return [
            column
            for column in self.prepared.breakdowns
            if bin_numeric_values(self.rows[column]).nunique() <= _MAX_BREAKDOWN_GROUP_COUNT
        ]

    def create_result_rows(self, images: pd.DataFrame, is_scored: np.ndarray, predictions: Predictions) -> pd.DataFrame:
        """Return the columns that describe `images` in the result, to which a task adds its measurements.

        `photo` and `pixel_hash` are the hashes of an image's source file and of its pixels. `failure` is a reason, or
        empty.

        Args:
            images: Rows of the prepared set's index.
            is_scored: For each image, whether the model gave an output. An image without one gets a `failure`.
            predictions: Supplies the reasons for missing outputs.
        """
        table = images[["path", "subject", "pitch", "yaw", *self.breakdowns, "photo", "pixel_hash", "failure"]]
        needs_reason = ~is_scored & (table.failure == "")
        reasons = get_missing_output_reasons(images.index, predictions)
        return table.assign(failure=table.failure.mask(needs_reason, reasons))


def get_missing_output_reasons(row_numbers: np.ndarray | pd.Index, predictions: Predictions) -> np.ndarray:
    """Return, for each of `row_numbers`, the failure reason that applies if a model has no output for it.

    That is the frontalizer's reason if it could generate no face, and otherwise `MISSING_OUTPUT_REASON`.
    """
    return np.array([predictions.declined.get(row, MISSING_OUTPUT_REASON) for row in row_numbers.tolist()], object)


def with_tracks(selection: Selection) -> Selection:
    """Return a copy of `selection` whose `tracks` cover every track frame in its `rows`."""
    frame_rows = selection.rows.index[selection.rows.track != ""]
    leading_rows = find_representative_frames(selection.prepared.index)[frame_rows]
    return replace(selection, tracks=pd.Series(leading_rows, frame_rows))
