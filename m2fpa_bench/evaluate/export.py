"""The command `export`: write a prepared set's crops for models in other frameworks, or a checkpoint as ONNX.

A prepared set is the dataset that `prepare` writes. It stores each aligned face as a square *frame*, of which a
recognizer takes a smaller window. A row's *target* is the frontal image of the same subject and scene. The outputs that
another framework computes from the exported crops can be given to `evaluate` in place of a model.

A *scene* is one capture condition, such as one expression under one light. A *stranger* is a test image of a subject
who is not in the gallery. A *degradation* is an image corruption, such as `blur=2`. `prepared.pairs` is the list of
image pairs of a verification dataset such as LFW, which has no gallery; for other datasets it is None.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from m2fpa_bench.core.errors import UserError
from m2fpa_bench.core.files import lock_output_directory, write_atomically, write_or_verify_text
from m2fpa_bench.core.image_arrays import encode_image
from m2fpa_bench.core.outputs import write_output
from m2fpa_bench.core.progress import track_progress
from m2fpa_bench.core.text import format_csv
from m2fpa_bench.dataset.samples import LANDMARK_COLUMNS
from m2fpa_bench.dataset.sampling import sample_per_pose
from m2fpa_bench.dataset.tracks import expand_to_track_frames
from m2fpa_bench.degrade import CLEAN_LABEL, parse_degradations
from m2fpa_bench.inference.crop_names import compute_crop_names
from m2fpa_bench.inference.crop_reader import DegradedCropReader
from m2fpa_bench.models.interface import Model
from m2fpa_bench.models.kinds import MODEL_KINDS, Frontalizer, Recognizer
from m2fpa_bench.models.loading.load import load_model
from m2fpa_bench.models.loading.spec import resolve_model_spec
from m2fpa_bench.models.preprocessor import PixelCropper
from m2fpa_bench.models.windows import CROP_WINDOWS
from m2fpa_bench.runtime.pools import map_in_threads
from m2fpa_bench.store.prepared import PreparedDataset

MANIFEST = "manifest.csv"

_TEST_ROLES = ("probe", "stranger", "gallery")
_ROLES_BY_SPLIT = {"test": _TEST_ROLES, "train": ("train",), "all": ("train", *_TEST_ROLES)}
_IMAGES_PER_BATCH = 32
_LANDMARK_DECIMALS = 2


class _ImageFiles(NamedTuple):
    """The relative `paths` of some images, indexed by their row, and the function that reads the frames of rows."""

    paths: pd.Series
    read_frames: Callable[[np.ndarray], np.ndarray]


def _validate_export_options(
    prepared: PreparedDataset, crop: str, split: str, sample: int | None, is_degraded: bool
) -> None:
    if crop not in CROP_WINDOWS:
        raise UserError(f"--crop must be one of {', '.join(CROP_WINDOWS)}, got {crop!r}.")
    if split not in _ROLES_BY_SPLIT:
        raise UserError(f"--split must be test, train or all, got {split!r}.")
    if sample is not None and sample < 1:
        raise UserError(f"--sample needs 1 or more images of each pose, got {sample}.")
    if sample is not None and prepared.pairs is not None:
        raise UserError("A list of pairs is exported whole, so leave out --sample.")
    if is_degraded and (prepared.pairs is not None or split == "train"):
        raise UserError("--degrade applies to the probes of a gallery, and this export has none. Leave it out.")


def _find_target_rows(index: pd.DataFrame) -> pd.Series:
    """Return the row of each row's target, or -1 if it has none or the target could not be aligned."""
    return index.target.where(index.failure.to_numpy()[index.target] == "", -1)


def _assign_roles(prepared: PreparedDataset, protocol: str | Path | None, sample: int | None) -> pd.Series:
    """Return each row's role in the protocol: `train`, `probe`, `stranger`, `gallery` or `other`."""
    split = prepared.create_split(prepared.resolve_protocol(protocol).with_sample(sample))
    rows_by_role = {
        "train": sample_per_pose(split.train, sample),
        "probe": split.probes,
        "stranger": split.strangers,
        "gallery": split.gallery,
    }
    roles = pd.Series("other", prepared.index.index)
    for role, rows in rows_by_role.items():
        roles.loc[expand_to_track_frames(prepared.index, rows.index)] = role
    return roles


def _select_rows(
    prepared: PreparedDataset, crop: str, split: str, sample: int | None, protocol: str | Path | None
) -> pd.DataFrame:
    """Return the aligned rows to export, with their `role`, their exported `name`, and that of their `target`.

    Besides the roles of `_assign_roles`, there are `pair` for every image of a verification dataset, and `target` for
    an image that is exported only as another's target.
    """
    index = prepared.index
    target_rows = _find_target_rows(index)
    rows = index.assign(role="pair", name=compute_crop_names(index, is_whole_frame=crop == "frame"))
    rows["target"] = np.where(target_rows >= 0, rows["name"].to_numpy()[target_rows], "")
    if prepared.pairs is None:
        rows["role"] = _assign_roles(prepared, protocol, sample)
        if split != "all" or sample:
            is_selected = rows.role.isin(_ROLES_BY_SPLIT[split])
            # The targets of the selected rows are exported too, so that the manifest names no missing file.
            is_target = rows.index.isin(target_rows[is_selected])
            rows = rows.assign(role=rows.role.where(is_selected, "target"))[is_selected | is_target]
    return rows[rows.failure == ""]


def _format_crop_paths(names: pd.Series) -> pd.Series:
    return "crops/" + names + ".png"


def _list_mask_paths(prepared: PreparedDataset, rows: pd.DataFrame) -> pd.Series:
    """Return the mask file of each of `rows` that is a training image's target and has a mask, indexed by row."""
    training_target_rows = _find_target_rows(prepared.index)[rows.index[rows.role == "train"]]
    # `mask_slot` is the index of the row's segmentation mask in storage, or -1.
    has_mask = rows.index.isin(training_target_rows) & (rows.mask_slot >= 0)
    return ("masks/" + rows["name"] + "-mask.png")[has_mask]


def _create_manifest(
    prepared: PreparedDataset,
    rows: pd.DataFrame,
    mask_paths: pd.Series,
    crop: str,
    cropper: PixelCropper,
    sample: int | None,
) -> pd.DataFrame:
    """Return the manifest of the clean crops of `rows`. An optional column that would be empty is left out."""
    manifest = rows.assign(file=_format_crop_paths(rows["name"]), crop=crop, sample=sample)
    landmarks = cropper.transform_landmarks(prepared.get_landmarks(rows.index))
    manifest[LANDMARK_COLUMNS] = landmarks.reshape(len(rows), -1).astype(float).round(_LANDMARK_DECIMALS)
    manifest["mask"] = mask_paths.reindex(rows.index, fill_value="")
    columns = ["name", "file", "crop", "role", "subject", "pitch", "yaw", *prepared.breakdowns, "target", "path"]
    columns += LANDMARK_COLUMNS
    if len(mask_paths):
        columns.append("mask")
    if sample:
        columns.append("sample")
    if (rows.track != "").any():
        columns.append("track")
    return manifest[columns]


def _add_degraded_probes(
    clean_manifest: pd.DataFrame, crop_readers: Mapping[str, DegradedCropReader]
) -> tuple[pd.DataFrame, list[_ImageFiles]]:
    """Return the manifest with its probes repeated under each degradation in `crop_readers`, and those new images."""
    probes = clean_manifest[clean_manifest.role == "probe"]
    manifests = [clean_manifest.assign(degradation=CLEAN_LABEL)]
    image_files = []
    for degradation_name, crop_reader in crop_readers.items():
        names = probes["name"] + crop_reader.export_suffix
        paths = _format_crop_paths(names)
        manifests.append(probes.assign(name=names, file=paths, degradation=degradation_name))
        image_files.append(_ImageFiles(paths, crop_reader.read_frames))
    return pd.concat(manifests), image_files


def _write_images(
    output_directory: Path,
    image_files: Sequence[_ImageFiles],
    cropper: PixelCropper,
    advance_progress: Callable[[int], object],
) -> None:
    def write_batch(batch: _ImageFiles) -> int:
        crops = cropper(batch.read_frames(batch.paths.index.to_numpy()))
        for path, pixels in zip(batch.paths, crops, strict=True):
            write_output(output_directory, path, encode_image(pixels, ".png"), durable=False)
        return len(batch.paths)

    batches = (
        _ImageFiles(paths.iloc[start : start + _IMAGES_PER_BATCH], read_frames)
        for paths, read_frames in image_files
        for start in range(0, len(paths), _IMAGES_PER_BATCH)
    )
    for image_count in map_in_threads(write_batch, batches):
        advance_progress(image_count)


def export_crops(
    prepared: str | Path,
    out: str | Path,
    *,
    crop: str = "frame",
    split: str = "test",
    sample: int | None = None,
    protocol: str | Path | None = None,
    degrade: str | Sequence[str] = (),
    seed: int = 0,
) -> Path:
    """Write `crops/NAME.png` and `manifest.csv`, which lists each crop's role, labels and landmarks.

    The targets of training images also get their face-parsing masks, as `masks/NAME-mask.png`.

    Args:
        prepared: The directory that `prepare` wrote.
        out: The output directory.
        crop: `frame` for a frontalizer, or the name of a recognizer's window, which is written at its usual size.
        split: `test`, `train` or `all`.
        sample: Keeps the probes that `evaluate` scores with the same value, and as many training images of each pose.
        protocol: The protocol's name or file. The default is the dataset's.
        degrade: The degradations under which the probes are written again, for an `evaluate` with the same ones.
        seed: The seed of the random degradations. `evaluate` needs the same one.

    Returns:
        The output directory.
    """
    prepared_set = PreparedDataset(prepared)
    output_directory = Path(out)
    degradations = parse_degradations(degrade)
    _validate_export_options(prepared_set, crop, split, sample, is_degraded=bool(degradations))
    degraded_readers = {
        str(degradation): DegradedCropReader(prepared_set, degradation, seed) for degradation in degradations
    }
    rows = _select_rows(prepared_set, crop, split, sample, protocol)
    if rows.empty:
        raise UserError(f"{prepared} has no aligned {split} images. Choose another --split or --protocol.")
    cropper = PixelCropper(crop, prepared_set.size)
    mask_paths = _list_mask_paths(prepared_set, rows)
    manifest = _create_manifest(prepared_set, rows, mask_paths, crop, cropper, sample)
    image_files = [
        _ImageFiles(manifest.file, prepared_set.read_crops),
        _ImageFiles(mask_paths, prepared_set.read_masks),
    ]
    if degraded_readers:
        manifest, degraded_files = _add_degraded_probes(manifest, degraded_readers)
        image_files += degraded_files

    image_count = sum(len(files.paths) for files in image_files)
    with (
        lock_output_directory(output_directory, MANIFEST),
        track_progress("Exporting", image_count) as advance_progress,
    ):
        write_or_verify_text(output_directory / MANIFEST, format_csv(manifest))
        _write_images(output_directory, image_files, cropper, advance_progress)
    return output_directory


def _load_model_of_any_kind(name: str | Path, allow_code: bool) -> Model:
    """Load a model of the kind that its checkpoint states. A published one is a recognizer, any other a frontalizer."""
    from m2fpa_bench.models.loading.checkpoint import load_torch_file

    spec = resolve_model_spec(name, allow_code)
    stated_kind = load_torch_file(spec.file.path).get("kind") if spec.file and spec.form == "checkpoint" else None
    if stated_kind:
        return load_model(spec, MODEL_KINDS.get(stated_kind, Frontalizer))
    # `defaults` is not empty for a published model's name, or with `like=NAME`.
    return load_model(spec, Recognizer) if spec.defaults else load_model(spec, Frontalizer)


def export_onnx(model: str | Path | Model, out: str | Path, allow_code: bool = False) -> Path:
    """Write a torch model as one ONNX file, which also holds its input declaration and what it was trained on.

    Args:
        model: The model, named as on the command line or as an object.
        out: The new file, whose name ends in `.onnx`.
        allow_code: Whether to load files that run or name code.

    Returns:
        The path `out`.
    """
    from m2fpa_bench.models.onnx_export import export_to_onnx

    output_path = Path(out)
    if output_path.suffix.lower() != ".onnx" or output_path.exists():
        raise UserError(f"With --model, --out must be a new file that ends in .onnx, and {output_path} is not.")
    if not isinstance(model, Model):
        model = _load_model_of_any_kind(model, allow_code)
    onnx_bytes = export_to_onnx(model)
    with write_atomically(output_path) as temporary_path:
        temporary_path.write_bytes(onnx_bytes)
    return output_path
