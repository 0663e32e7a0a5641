"""The command `sheets`: draw image grids of frontalizers' inputs and outputs, like those in the M2FPA paper.

A frontalizer is a model that turns a face to the frontal pose. A *sheet* is one such grid:

- `poses`: one subject's inputs and the first model's outputs at every pose.
- `extreme`: the same for the profile views only.
- `pairs`: one line per subject, with the input, the first model's output and the real frontal image.
- `methods`: the same with one column per model.

A *prepared set* is the dataset of aligned face images (crops) that `prepare` writes, and a *row* is one image in its
index. A *line* is a horizontal row of a sheet. No face is enlarged: a sheet's cells have the smallest side among the
crops and the outputs that it shows.
"""

import io
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from m2fpa_bench.core.diagnostic_codes import Severity
from m2fpa_bench.core.diagnostics import format_texts
from m2fpa_bench.core.errors import UserError, format_truncated_list
from m2fpa_bench.core.files import lock_output_directory
from m2fpa_bench.core.image_arrays import encode_image
from m2fpa_bench.core.logging import get_logger
from m2fpa_bench.core.outputs import write_output
from m2fpa_bench.dataset.binning import bin_poses
from m2fpa_bench.dataset.pose import parse_angle
from m2fpa_bench.evaluate import pictures
from m2fpa_bench.evaluate.generated_images import create_generated_images
from m2fpa_bench.inference.crop_reader import CropReader
from m2fpa_bench.inference.measures import FrameMeasure
from m2fpa_bench.inference.model_set import LoadedModel
from m2fpa_bench.inference.pipeline import choose_batch_config, run_measures
from m2fpa_bench.models import Frontalizer
from m2fpa_bench.models.engine import Engine
from m2fpa_bench.models.loading.spec import resolve_model_spec
from m2fpa_bench.runtime.devices import resolve_device
from m2fpa_bench.store.prepared import PreparedDataset

logger = get_logger(__name__)

_MIN_EXTREME_YAW_DEGREES = 67
_MAX_LINE_COUNT = 200
_PDF_DOTS_PER_INCH = 150
_PDF_JPEG_QUALITY = 98
# It names the dataset, the subject and the models, and marks the directory as this command's.
_LEGEND_FILE = "sheets.txt"


@dataclass(frozen=True)
class _GeneratedFaces:
    """One frontalizer's outputs.

    Attributes:
        model_name: Its display name.
        model_hash: The hash of its weights or, if it is a directory of precomputed images, of the files that were read.
        faces: uint8 RGB (row count, side, side, 3). The side is the model's output size, which may not be the crops'.
    """

    model_name: str
    model_hash: str | None
    faces: np.ndarray


def _generate_faces(
    model: LoadedModel, prepared: PreparedDataset, rows: pd.DataFrame, engine: Engine
) -> _GeneratedFaces:
    """Generate the faces of `rows`, with black for a missing one.

    They are few, so under torchrun the work is not divided: the calling process generates them all (`local_only`).
    """
    crop_reader = CropReader(prepared)
    generated = create_generated_images(model, crop_reader, rows.index, local_only=True)
    # `run_measures` computes and caches one array per image. For a `FrameMeasure`, that array is the image itself.
    measure = FrameMeasure(generated.images)
    config = replace(choose_batch_config(engine, prepared.size, [], len(rows)), compile=False)
    values = run_measures(crop_reader, [generated.images], [measure], engine, config, local_only=True)[measure]
    # `unique_values` stores one face for all rows whose images have the same hash. It is empty if no row has a face.
    if not (values.unique_values.size or generated.images.failure_reasons):
        notes = " ".join(format_texts(generated.diagnostics, Severity.NOTE))
        raise UserError(f"{model.display_name} has none of the faces that the sheets show. {notes}")
    if not values.has_value[rows.index].all():
        logger.warning(f"{model.display_name} lacks some of the faces, which are left black.")
    faces = values[rows.index] if values.unique_values.size else np.zeros_like(prepared.read_crops(rows.index))
    return _GeneratedFaces(model.display_name, generated.stored_images_hash or model.record.sha256, faces)


def _draw_model_columns(
    prepared: PreparedDataset, rows: pd.DataFrame, outputs: Sequence[_GeneratedFaces]
) -> np.ndarray:
    columns = [("input", prepared.read_crops(rows.index))]
    columns += [(output.model_name, output.faces) for output in outputs]
    # The row of the real frontal image of the same subject and capture conditions, or -1.
    frontal_rows = CropReader(prepared).target_rows[rows.index]
    if (frontal_rows >= 0).all():
        columns.append(("frontal", prepared.read_crops(frontal_rows)))
    return pictures.draw_comparison_grid(rows, columns)


def draw_methods_sheet(
    prepared: PreparedDataset, rows: pd.DataFrame, models: Sequence[LoadedModel], engine: Engine
) -> np.ndarray:
    """Draw one line per row: the input, each model's output, and the real frontal image if every row has one.

    Returns:
        A uint8 RGB image.
    """
    return _draw_model_columns(prepared, rows, [_generate_faces(model, prepared, rows, engine) for model in models])


def _draw_pose_sheets(
    prepared: PreparedDataset, rows: pd.DataFrame, model: LoadedModel, engine: Engine
) -> dict[str, np.ndarray]:
    """Return the sheet `poses` of one subject's `rows`, and the sheet `extreme` if they include a profile view."""
    faces_by_label = {
        "input": prepared.read_crops(rows.index),
        "output": _generate_faces(model, prepared, rows, engine).faces,
    }
    sheets = {"poses": pictures.draw_pose_grid(rows, faces_by_label, prepared.size)}
    is_extreme = (rows.yaw.abs() >= _MIN_EXTREME_YAW_DEGREES).to_numpy()
    if is_extreme.any():
        extreme_faces = {label: faces[is_extreme] for label, faces in faces_by_label.items()}
        sheets["extreme"] = pictures.draw_pose_grid(rows[is_extreme], extreme_faces, prepared.size)
    return sheets


def _encode_pdf(sheet: np.ndarray) -> bytes:
    """Encode `sheet` without dates, so that the same sheet always gives the same file."""
    buffer = io.BytesIO()
    Image.fromarray(sheet).save(
        buffer,
        "PDF",
        resolution=_PDF_DOTS_PER_INCH,
        quality=_PDF_JPEG_QUALITY,
        subsampling=0,
        creationDate=None,
        modDate=None,
    )
    return buffer.getvalue()


def _load_frontalizers(
    models: Sequence[str | Path | Frontalizer], prepared: PreparedDataset, allow_code: bool, engine: Engine
) -> list[LoadedModel]:
    if not models:
        raise UserError("Sheets need a --model: a frontalizer, or a directory of its outputs.")
    specs = [resolve_model_spec(model, allow_code) if isinstance(model, str | Path) else model for model in models]
    loaded_models = [LoadedModel(spec, Frontalizer, engine) for spec in specs]
    first_model = loaded_models[0].model
    if first_model and first_model.size > prepared.size and not first_model.input.get("any_size"):
        raise UserError(
            f"Sheets need crops no smaller than the model's {first_model.size} pixels, and {prepared.directory} has "
            f"{prepared.size} pixels. Run `prepare` with --size {first_model.size}."
        )
    return loaded_models


def _filter_poses(rows: pd.DataFrame, yaws: Sequence[float | str], pitches: Sequence[float | str]) -> pd.DataFrame:
    """Keep the rows at `yaws` and `pitches`, where empty means all. Yaws alone are taken at the pitch nearest to 0."""
    for column, requested_angles in (("pitch", pitches), ("yaw", yaws)):
        if requested_angles:
            available_angles = sorted(rows[column].dropna().unique())
            rows = rows[rows[column].isin([parse_angle(angle, available_angles, column) for angle in requested_angles])]
    if yaws and not pitches:
        absolute_pitches = rows.pitch.abs()
        rows = rows[absolute_pitches == absolute_pitches.groupby(rows.yaw).transform("min")]
    if rows.empty:
        raise UserError("There is no aligned test image to show. Check --protocol, --yaw and --pitch.")
    return rows


def _normalize_subject(name: str) -> str:
    return name.lstrip("0").casefold()


def _resolve_subjects(rows: pd.DataFrame, requested_names: Sequence[str]) -> list[str]:
    """Return the subjects of `rows` that the user named, ignoring case and leading zeros. Commas may separate names."""
    subject_by_name = {}
    for subject in rows.subject.unique():
        subject_by_name[_normalize_subject(subject)] = subject
        subject_by_name[subject] = subject
    names = []
    for text in requested_names:
        names += [text] if text in subject_by_name else text.split(",")
    subjects = []
    for name in map(str.strip, names):
        subject = subject_by_name.get(name) or subject_by_name.get(_normalize_subject(name))
        if subject is None:
            raise UserError(
                f"There is no aligned image of the subject {name}. Test subjects: "
                f"{format_truncated_list(rows.subject.unique())}."
            )
        subjects.append(subject)
    return list(dict.fromkeys(subjects))


def write_sheets(
    prepared: str | Path,
    out: str | Path,
    models: Sequence[str | Path | Frontalizer],
    *,
    subject: str | Sequence[str] | None = None,
    yaws: Sequence[float | str] = (),
    pitches: Sequence[float | str] = (),
    protocol: str | Path | None = None,
    allow_code: bool = False,
    device: str | None = None,
) -> Path:
    """Draw test subjects without enlarging any face, and write each sheet as PNG and as PDF.

    Args:
        prepared: The directory that `prepare` wrote.
        out: The output directory.
        models: Frontalizers, or directories of their outputs. `methods` shows all, and the other sheets the first.
        subject: The subject or subjects to show, by default the first few. `poses` and `extreme` show the first.
        yaws: The yaws in degrees at which every subject is shown. By default each is shown at a different one.
        pitches: The pitches in degrees to keep. The default is all.
        protocol: The protocol's name or file, which determines the test subjects. The default is the dataset's.
        allow_code: Whether to load files that run or name code.
        device: `cpu`, `cuda` or `cuda:N`. The default is the fastest one available.

    Returns:
        The output directory.
    """
    prepared_set = PreparedDataset(prepared)
    output_directory = Path(out)
    engine = Engine.from_options(resolve_device(device))
    frontalizers = _load_frontalizers(models, prepared_set, allow_code, engine)
    loaded_protocol = prepared_set.resolve_protocol(protocol)
    rows = prepared_set.index
    # A verification dataset, such as LFW, has a list of image `pairs` and no training split: all its rows are test
    # rows.
    if prepared_set.pairs is None:
        rows = rows.loc[prepared_set.create_split(loaded_protocol).get_test_index()]
    for frontalizer in frontalizers:
        frontalizer.validate_no_training_overlap(prepared_set, rows)

    rows = _filter_poses(bin_poses(rows[rows.failure == ""], loaded_protocol.bin), yaws, pitches)
    subjects = _resolve_subjects(rows, [subject] if isinstance(subject, str) else subject or ())
    pose_rows = pictures.select_poses_of_first_subject(rows[rows.subject == subjects[0]] if subjects else rows)
    line_rows = pictures.select_rows_across_subjects(rows, subjects, every_pose=bool(yaws))
    if len(line_rows) > _MAX_LINE_COUNT:
        raise UserError(
            f"The sheets would have {len(line_rows):,} lines, over the limit of {_MAX_LINE_COUNT}. "
            "Choose fewer with --subject, --yaw or --pitch."
        )

    sheets = _draw_pose_sheets(prepared_set, pose_rows, frontalizers[0], engine)
    outputs = [_generate_faces(frontalizer, prepared_set, line_rows, engine) for frontalizer in frontalizers]
    sheets["pairs"] = _draw_model_columns(prepared_set, line_rows, outputs[:1])
    sheets["methods"] = _draw_model_columns(prepared_set, line_rows, outputs)
    legend = f"{prepared_set.manifest.dataset}, subject {pose_rows.subject.iloc[0]}\n"
    legend += "".join(f"{output.model_name} {output.model_hash}\n" for output in outputs)
    with lock_output_directory(output_directory, _LEGEND_FILE):
        write_output(output_directory, _LEGEND_FILE, legend)
        for name, sheet in sheets.items():
            write_output(output_directory, f"{name}.png", encode_image(sheet, ".png"))
            write_output(output_directory, f"{name}.pdf", _encode_pdf(sheet))
    return output_directory
