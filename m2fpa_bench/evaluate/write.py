"""The last stage of `evaluate`: assemble the result and write it to the output directory.

A result consists of a `Summary` (`result.json`, which says what was run on what), the tables of scores, and the
pictures of faces for the HTML report.

A *prepared set* is the dataset of aligned faces that `prepare` writes. The *gallery* is its enrolled images, and the
*probes* are the queries. A *degradation* is a corruption of the probes, such as blur; *clean* means without one. A
*departure* is a deviation from the published protocol.
"""

import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version

from m2fpa_bench import __version__
from m2fpa_bench.core import fingerprint
from m2fpa_bench.core.diagnostics import Diagnostic
from m2fpa_bench.core.image_arrays import encode_image
from m2fpa_bench.dataset.samples import is_synthetic
from m2fpa_bench.evaluate import pictures
from m2fpa_bench.evaluate.diagnose import find_departures
from m2fpa_bench.evaluate.plan import EvaluationPlan
from m2fpa_bench.evaluate.predict import InferenceOutputs
from m2fpa_bench.evaluate.score import CleanScores, DegradedScores, concatenate_scores
from m2fpa_bench.inference.crop_reader import DegradedCropReader
from m2fpa_bench.inference.values import RowValues
from m2fpa_bench.results import result_directory
from m2fpa_bench.results.record import DataRecord, ModelRecord, Summary
from m2fpa_bench.results.result import Result
from m2fpa_bench.results.write import write_result
from m2fpa_bench.store import cache
from m2fpa_bench.tasks import Scores

_RECORDED_LIBRARIES = ("numpy", "opencv-python", "pillow", "onnxruntime", "ncnn", "torch")


def _get_library_versions() -> dict[str, str]:
    versions = {"m2fpa-bench": __version__, "python": ".".join(map(str, sys.version_info[:3]))}
    for library in _RECORDED_LIBRARIES:
        with suppress(PackageNotFoundError):
            versions[library] = version(library)
    return versions


def _hash_gallery_and_probes(plan: EvaluationPlan, column: str) -> tuple[str, str]:
    """Hash which images the gallery and the probes are, as identified by `name` or by a column of content hashes."""
    gallery, probes = plan.task.list_image_identifiers(plan.selection, column)
    return fingerprint.hash_values(gallery), fingerprint.hash_values(probes)


def _hash_contents(plan: EvaluationPlan, column: str) -> tuple[str | None, str | None]:
    """Like `_hash_gallery_and_probes`, with None for a column that an older prepared set leaves empty."""
    if (plan.selection.rows[column] == "").all():
        return None, None
    return _hash_gallery_and_probes(plan, column)


def _create_data_record(plan: EvaluationPlan) -> DataRecord:
    manifest = plan.prepared.manifest
    selection = plan.selection
    gallery_hash, probes_hash = _hash_gallery_and_probes(plan, "name")
    # The column `photo` is the hash of the source file, `pixel_hash` of its decoded pixels, and `crop` of the aligned
    # face.
    gallery_photos_hash, probe_photos_hash = _hash_contents(plan, "photo")
    gallery_pixels_hash, probe_pixels_hash = _hash_contents(plan, "pixel_hash")
    return DataRecord(
        dataset=manifest.dataset,
        synthetic=is_synthetic(manifest.dataset),
        protocol=plan.protocol.name,
        protocol_version=plan.protocol.version,
        protocol_hash=plan.protocol.hash,
        prepared=manifest.get_crop_settings(),
        crops_hash=fingerprint.hash_values(sorted(selection.rows.crop.tolist())),
        gallery_hash=gallery_hash,
        probes_hash=probes_hash,
        gallery_photos_hash=gallery_photos_hash,
        photos_hash=probe_photos_hash,
        gallery_pixels_hash=gallery_pixels_hash,
        pixels_hash=probe_pixels_hash,
        subjects=selection.gallery.subject.nunique(),
        probes=plan.task.count_probes(selection),
        breakdowns=selection.breakdowns,
    )


def describe_inputs(plan: EvaluationPlan) -> Summary:
    """Return the part of the result's summary that is known before inference: the data, the models and the settings."""
    request = plan.request
    selection = plan.selection
    models = plan.models
    invocation = request.invocation
    has_departures = any(find_departures(plan))
    return Summary(
        task=request.task_name,
        task_code=request.task_code_hash,
        data=_create_data_record(plan),
        recognizers=[model.record for model in models.scored_models],
        frontalizer=models.frontalizer.record if models.frontalizer else None,
        settings=selection.settings,
        # The pitches whose metric values remain comparable with published ones.
        comparable_pitches=[] if has_departures else selection.complete_pitches,
        poses_estimated=bool(selection.probes.estimated.any()),
        versions=_get_library_versions(),
        inputs=plan.inputs_hash,
        command=invocation.command if invocation else None,
        arguments=invocation.arguments if invocation else None,
        directory=invocation.directory if invocation else None,
    )


def _add_stored_images_hash(
    record: ModelRecord | None, inference: InferenceOutputs, degraded_scores: Sequence[DegradedScores]
) -> ModelRecord | None:
    """Return the frontalizer's `record`. That of a directory of images gets the hash of all those that were scored."""
    combined_hash = inference.stored_images_hash
    if record is None or combined_hash is None:
        return record
    for scores in degraded_scores:
        combined_hash = fingerprint.hash_values(combined_hash, scores.stored_images_hash)
    return record.model_copy(update={"sha256": combined_hash})


def _draw_faces(plan: EvaluationPlan, generated_faces: RowValues | None) -> dict[str, bytes]:
    """Return the JPEG of the displayed rows by pose, with their generated faces if there are any, by file name."""
    rows = plan.displayed_rows
    if rows.empty:
        return {}
    # A task that is `from_frontal` rotates frontal faces, so the row's own crop is the ground truth, not the input.
    real_label = "real" if plan.task.from_frontal else "input"
    faces_by_label = {real_label: plan.prepared.read_crops(rows.index)}
    if generated_faces is not None and generated_faces.unique_values.size:
        faces_by_label["output"] = generated_faces[rows.index]
    picture = pictures.draw_pose_grid(rows, faces_by_label, pictures.REPORT_FACE_SIDE)
    return {result_directory.FACES_FILE: encode_image(picture, ".jpg")}


def _draw_degraded_faces(plan: EvaluationPlan) -> dict[str, bytes]:
    """Return the JPEG of a few displayed rows under each degradation, by file name."""
    if plan.displayed_rows.empty or not plan.degradations:
        return {}
    rows = pictures.select_representative_yaws(plan.displayed_rows).index.to_numpy()
    faces_by_degradation = {}
    for degradation in plan.degradations:
        crop_reader = DegradedCropReader(plan.prepared, degradation, plan.selection.settings.seed)
        faces_by_degradation[str(degradation)] = crop_reader.read_frames(rows)
    return {
        result_directory.DEGRADATIONS_FILE: encode_image(pictures.draw_degradation_grid(faces_by_degradation), ".jpg")
    }


def _create_result(summary: Summary, tables: Scores) -> Result:
    return Result(summary, tables.probes, tables.statistics, tables.extras)


def write_evaluation(
    plan: EvaluationPlan,
    inference: InferenceOutputs,
    clean_scores: CleanScores,
    degraded_scores: Sequence[DegradedScores],
    diagnostics: Sequence[Diagnostic],
) -> None:
    """Write the result of the earlier stages to the output directory, and trim the cache to its size limit."""
    task = plan.task
    predictions = clean_scores.predictions
    summary = describe_inputs(plan)
    recognizer_records = [
        record.model_copy(update={"output_dimension": clean_scores.output_dimensions[record.name] or None})
        for record in summary.recognizers
    ]
    frontalizer_record = _add_stored_images_hash(summary.frontalizer, inference, degraded_scores)
    summary = summary.model_copy(update={"recognizers": recognizer_records, "frontalizer": frontalizer_record})
    summary = summary.with_diagnostics(diagnostics)
    result = _create_result(summary, concatenate_scores(clean_scores.scores_by_method))

    jpeg_files = _draw_faces(plan, predictions.faces)
    if plan.can_show_faces:
        jpeg_files |= task.render_pictures(plan.selection, result) | _draw_degraded_faces(plan)
    shared_tables = task.create_shared_tables(plan.selection, predictions, clean_scores.scores_by_method)
    result = replace(
        result,
        extras={**result.extras, **predictions.extras, **shared_tables},
        pictures=jpeg_files,
        degraded={str(scores.degradation): _create_result(summary, scores.tables) for scores in degraded_scores},
    )
    write_result(result, task, plan.request.output_directory)
    cache.evict_entries(plan.cache_limit_bytes)
