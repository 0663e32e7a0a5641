"""The report's picture of the probes that identification gets most wrong.

A probe's genuine score is that with its own subject. Its rival is the best-scoring other subject of the gallery, and
the column `impostor` holds that score.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from m2fpa_bench.core.captions import append_caption
from m2fpa_bench.core.image_arrays import encode_image, resize_square_image, tile_images
from m2fpa_bench.results.result import Result
from m2fpa_bench.store.prepared import PreparedDataset
from m2fpa_bench.tasks.common.selection import Selection

_MAX_PROBE_COUNT = 9
_FACE_SIDE_PIXELS = 128
_MAX_PATH_LENGTH = 24


def render_worst_probes(selection: Selection, result: Result) -> bytes | None:
    """Render the probes whose genuine score is furthest below their rival's, under the first recognizer and scoring.

    Returns:
        A JPEG with a column for each probe, and rows for the probe, its subject's gallery image and its rival's. It
        is None if no probe has a rival.
    """
    # `Result.methods` maps each (recognizer, scoring) to a table with one row for each probe. The selection's index
    # gives each the row number by which `prepared`, the stored face crops, finds its image.
    probes = next(iter(result.methods.values())).set_axis(selection.probes.index).query("rival != ''")
    margins = (probes.genuine - probes.impostor).sort_values(kind="stable")
    worst_probes = probes.loc[margins.index[:_MAX_PROBE_COUNT]]
    if worst_probes.empty:
        return None
    gallery_row_by_subject = pd.Series(selection.gallery.index, selection.gallery.subject).groupby(level=0).first()
    probe_captions = [(probe.subject, probe.path[-_MAX_PATH_LENGTH:]) for probe in worst_probes.itertuples()]
    subject_captions = [("own", f"{probe.genuine:.3f}") for probe in worst_probes.itertuples()]
    rival_captions = [(probe.rival, f"{probe.impostor:.3f}") for probe in worst_probes.itertuples()]
    grid = [
        _render_faces(selection.prepared, worst_probes.index, probe_captions),
        _render_faces(selection.prepared, gallery_row_by_subject[worst_probes.subject], subject_captions),
        _render_faces(selection.prepared, gallery_row_by_subject[worst_probes.rival], rival_captions),
    ]
    return encode_image(tile_images(grid), ".jpg")


def _render_faces(
    prepared: PreparedDataset, row_numbers: pd.Index | pd.Series, captions: Sequence[tuple[str, str]]
) -> list[np.ndarray]:
    """Return the face crop of each of `row_numbers`, with its two lines of caption."""
    faces = prepared.read_crops(row_numbers)
    return [
        append_caption(resize_square_image(face, _FACE_SIDE_PIXELS), lines)
        for face, lines in zip(faces, captions, strict=True)
    ]
