"""The fifth stage of `evaluate`: gather the earlier stages' diagnostics, and add those about the data and the models.

A *diagnostic* is a code with parameters. Its severity is a note, a warning, or a *departure*: a deviation from the
published protocol, which makes the metric values incomparable with published ones. A *crop* is the aligned face image
that `prepare` stored, and a model's *window* is the region of it that the model receives. A *track* is the frames of
one video, or a burst of stills. A *breakdown* is a column, such as the light, by which metric values are grouped.
"""

from collections.abc import Iterable, Iterator, Sequence

from m2fpa_bench.core import frame
from m2fpa_bench.core.diagnostic_codes import Code, Severity
from m2fpa_bench.core.diagnostics import Diagnostic, create_diagnostic, filter_by_severity, report_items
from m2fpa_bench.core.weights import MODELS_WITH_WEIGHTS
from m2fpa_bench.dataset.protocol import load_builtin_protocols
from m2fpa_bench.dataset.samples import is_synthetic
from m2fpa_bench.evaluate.plan import EvaluationPlan
from m2fpa_bench.evaluate.predict import InferenceOutputs
from m2fpa_bench.evaluate.score import CleanScores, DegradedScores
from m2fpa_bench.inference.model_set import LoadedModel
from m2fpa_bench.models.windows import CROP_WINDOWS
from m2fpa_bench.results.migrations import BLACK_EDGES_ALIGNMENT_VERSION, check_crop_edges
from m2fpa_bench.results.record import find_recognizers_used_in_training
from m2fpa_bench.store.prepared import PreparedDataset
from m2fpa_bench.tasks import Selection

_MAX_EXAMPLE_COUNT = 20
# How far a model's input window may extend beyond the stored pixels without a note.
_OVERHANG_TOLERANCE_PIXELS = 1


def find_departures(plan: EvaluationPlan) -> Iterator[Diagnostic]:
    """Yield the departures that apply to every metric value, however many of the protocol's images are present."""
    prepared = plan.prepared
    manifest = prepared.manifest
    protocol = plan.request.protocol
    if is_synthetic(manifest.dataset):
        yield create_diagnostic(Code.SYNTHETIC_FACES)
    yield from filter_by_severity(prepared.diagnostics, Severity.DEPARTURE)
    # A protocol counts as published if it is built in and states the expected image counts.
    if protocol.name not in load_builtin_protocols() or not protocol.expected.model_dump(exclude_none=True):
        yield create_diagnostic(Code.UNPUBLISHED_PROTOCOL, protocol=protocol.name)
    # The hashes differ if `--gallery-light` replaced the illumination of the gallery images.
    if protocol.hash != plan.request.published_protocol.hash and not prepared.reader.has_selectable_gallery_light:
        yield create_diagnostic(Code.NONSTANDARD_GALLERY_LIGHT, light=str(protocol.gallery["light"]))
    if manifest.landmarks == "none":
        yield create_diagnostic(Code.UNALIGNED_FACES)
    if manifest.size < frame.DEFAULT_SIZE:
        yield create_diagnostic(Code.SMALL_CROPS, size=manifest.size, expected=frame.DEFAULT_SIZE)


def _report_duplicate_photographs(selection: Selection) -> list[Diagnostic]:
    """Report the photographs that appear under several paths. They are scored, since published lists have such too."""
    prepared = selection.prepared
    rows = selection.rows.assign(content_hash=prepared.get_content_hashes(selection.rows).astype(str))
    rows = rows[rows.content_hash != ""]
    # A video may repeat an image within one track.
    rows = rows[(rows.track == "") | ~rows.duplicated(["track", "content_hash"])]
    # Rendered views are excluded, because they carry the hash of the photograph from which they were rendered.
    rows = rows[rows.content_hash.duplicated(keep=False) & prepared.is_photographed]
    # Probes that are copies of a gallery image have their own diagnostic.
    is_gallery = rows.index.isin(selection.gallery.index)
    rows = rows[is_gallery | ~rows.content_hash.isin(rows.content_hash[is_gallery])]
    duplicates = rows[rows.content_hash.duplicated(keep=False)]
    descriptions = duplicates.groupby("content_hash").path.agg(" = ".join)
    return report_items(Code.DUPLICATE_PHOTOGRAPHS, descriptions, _MAX_EXAMPLE_COUNT)


def _report_automatic_gallery(selection: Selection) -> list[Diagnostic]:
    """Report the gallery images that were chosen automatically, because the dataset names none for their subject."""
    # `enrollable` marks the rows among which `prepare` chose the gallery images.
    if "enrollable" not in selection.gallery or not selection.gallery.enrollable.any():
        return []
    paths = selection.gallery.query("enrollable").drop_duplicates("subject").path
    return report_items(Code.AUTOMATIC_GALLERY, paths, _MAX_EXAMPLE_COUNT)


def _diagnose_model(loaded_model: LoadedModel, prepared: PreparedDataset) -> Iterator[Diagnostic]:
    """Report an input window that extends beyond the stored pixels, and weights that are not the published ones."""
    standard_window = CROP_WINDOWS["five-point"]
    window = loaded_model.model.window if loaded_model.model else standard_window
    # Faces that were supplied as aligned 112-pixel images fill only the standard window of the crop.
    is_below_standard_window = window.top + window.height > standard_window.height + _OVERHANG_TOLERANCE_PIXELS
    if window.overhang > _OVERHANG_TOLERANCE_PIXELS:
        yield create_diagnostic(Code.CROP_OUTSIDE_FRAME, model=loaded_model.display_name, pixels=window.overhang)
    elif prepared.manifest.landmarks == "aligned112" and is_below_standard_window:
        padding = "repeated edges" if prepared.manifest.alignment < BLACK_EDGES_ALIGNMENT_VERSION else "black"
        yield create_diagnostic(Code.PADDED_CROPS, model=loaded_model.display_name, padding=padding)
    name = loaded_model.name
    record = loaded_model.record
    if name in MODELS_WITH_WEIGHTS and not (record.sha256 or "").startswith(MODELS_WITH_WEIGHTS[name].sha256):
        yield create_diagnostic(Code.UNPUBLISHED_WEIGHTS, model=name, source=record.source)


def _drop_repeated_zero_embedding_notes(diagnostics: Iterable[Diagnostic]) -> list[Diagnostic]:
    """Keep only the first of equal notes about zero embeddings, which recur for each image set and degradation."""
    unique_diagnostics: list[Diagnostic] = []
    for diagnostic in diagnostics:
        if not (diagnostic.has_code(Code.ZERO_EMBEDDINGS) and diagnostic in unique_diagnostics):
            unique_diagnostics.append(diagnostic)
    return unique_diagnostics


def collect_diagnostics(
    plan: EvaluationPlan,
    inference: InferenceOutputs,
    clean_scores: CleanScores,
    degraded_scores: Sequence[DegradedScores],
) -> list[Diagnostic]:
    """Return all diagnostics of an evaluation, in the order of their display."""
    prepared = plan.prepared
    selection = plan.selection
    models = plan.models
    frontalizer_record = models.frontalizer.record if models.frontalizer else None
    skipped_breakdowns = [name for name in prepared.breakdowns if name not in selection.breakdowns]
    return _drop_repeated_zero_embedding_notes(
        [
            *find_departures(plan),
            *find_recognizers_used_in_training(frontalizer_record, [model.record for model in models.scored_models]),
            *check_crop_edges(prepared.manifest.get_crop_settings()),
            *_report_duplicate_photographs(selection),
            *filter_by_severity(prepared.diagnostics, Severity.NOTE, Severity.WARNING),
            *selection.diagnostics,
            *plan.imported_thresholds.diagnostics,
            *inference.diagnostics,
            *clean_scores.diagnostics,
            *(diagnostic for scores in degraded_scores for diagnostic in scores.diagnostics),
            *_report_automatic_gallery(selection),
            *(diagnostic for model in models.all_models for diagnostic in _diagnose_model(model, prepared)),
            # These have too many distinct values to report by.
            *report_items(Code.BREAKDOWNS_SKIPPED, skipped_breakdowns),
        ]
    )
