"""The sample table, which has one row per image of a dataset, and the names of its special columns.

A scene is a capture condition, such as one expression under one light. The reader names it in the column `scene`. The
frontal target of an image is the most frontal image of the same subject and scene. It is the ground truth for
frontalization (generating a frontal view). Angles follow `pose.Pose`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from m2fpa_bench.core.diagnostics import Diagnostic, DiagnosticTexts
from m2fpa_bench.core.errors import UserError, validate_choices

# Optional columns: five landmarks in pixels, the clockwise roll in degrees, and the centre and side of the face's
# square box.
LANDMARK_COLUMNS = [f"{axis}{number}" for number in range(1, 6) for axis in "xy"]
ROLL_COLUMN = "labelled_roll"
FACE_BOX_COLUMNS = ["labelled_x", "labelled_y", "labelled_side"]
# An image is frontal if neither its absolute pitch nor its absolute yaw exceeds this.
MAX_FRONTAL_DEGREES = 7.5
# Column names that prepared datasets and results use. A user's column of such a name gets `USER_COLUMN_SUFFIX`.
RESERVED_COLUMNS = (
    *("failure", "confidence", "faces", "crop", "mask", "shard", "slot", "mask_slot", "target", "points", "name"),
    *("file", "photo", "estimated", "enrollable", "recognizer", "scoring", "rank", "hit", "match", "genuine"),
    *("impostor", "all", "pose", "l1", "psnr", "ssim", "identity", "l1_mean_face", "hits", "probes", "failed"),
    *("rank1", "low", "high", "lpips", "face_found", "template_distance", "remaining_yaw", "abs_yaw", "error"),
    *("estimate", "sharpness", "rival", "fid", "yaw_error", "pitch_error", "yaw_bias", "pixel_hash"),
    *("miniature", "placement", "track", "degradation", ROLL_COLUMN, *FACE_BOX_COLUMNS),
)
USER_COLUMN_SUFFIX = "_given"

_REQUIRED_COLUMNS = {"path", "subject"}
# `prepare` adds these.
_FORBIDDEN_COLUMNS = {"crop", "mask", "failure", "points"}
_COLUMN_DEFAULTS = {"pitch": np.nan, "yaw": np.nan, "scene": ""}
# The values of the optional column `role` (see `dataset.roles`).
_VALID_ROLES = ("train", "gallery", "probe", "stranger", "test", "unused")


@dataclass
class Samples(DiagnosticTexts):
    """The index of a copy of a dataset, as a reader returns it.

    Attributes:
        layout: The reader's name.
        dataset: The namespace of the subject ids. Equal ids in different datasets are different persons.
        root: The directory to which the paths are relative.
        table: One row per image. `path` and `subject` are required. `pitch` and `yaw`, in degrees, default to NaN, and
            `scene` to "". Other columns are kept. The rows are sorted by subject and path.
        breakdowns: The columns by which results are also reported, such as `light`.
        pairs: For a verification dataset, the trials, with the columns `first` and `second` (paths), `same` (whether
            they show one subject) and `fold` (the cross-validation fold, from 1).
        encoded: The image files' bytes by path, for a dataset that is packed into one file.
        diagnostics: The reader's notes and departures (deviations from the evaluation protocol), which every result
            repeats.
        missing_paths: The paths that the dataset's list files name and this copy lacks.
        has_targets: Whether the images of one subject and scene share a frontal target.
    """

    layout: str
    dataset: str
    root: Path
    table: pd.DataFrame
    breakdowns: list[str] = field(default_factory=list)
    pairs: pd.DataFrame | None = None
    encoded: Mapping[str, bytes] | None = None
    diagnostics: list[Diagnostic] = field(default_factory=list)
    missing_paths: list[str] = field(default_factory=list)
    has_targets: bool = True

    def __post_init__(self) -> None:
        columns = set(self.table)
        if _REQUIRED_COLUMNS - columns or _FORBIDDEN_COLUMNS & columns:
            raise UserError("A reader's table needs a path and a subject, and no crop, mask, failure or points.")
        if "role" in columns:
            validate_choices(self.table.role.unique(), _VALID_ROLES, "Unknown role")
        table = self.table.assign(**{name: value for name, value in _COLUMN_DEFAULTS.items() if name not in columns})
        table[["pitch", "yaw"]] = table[["pitch", "yaw"]].astype(float) + 0.0  # Adding 0.0 turns -0.0 into 0.0.
        self.table = table.astype({"subject": str}).sort_values(["subject", "path"], ignore_index=True)

    def get_image_source(self, path: str) -> Path | bytes:
        """Return the file of the image with the relative `path`, or its bytes if the dataset is packed."""
        return self.root / path if self.encoded is None else self.encoded[path]


def is_synthetic(dataset: str) -> bool:
    """Return whether `dataset` is the name of one that the `synth` command generated."""
    return dataset.startswith("synthetic")


def validate_unique_images(table: pd.DataFrame, key_columns: Sequence[str]) -> None:
    """Raise a UserError if two rows of `table` are equal in `key_columns`, which together identify an image."""
    duplicates = table[table.duplicated(key_columns, keep=False)].sort_values([*key_columns, "path"])
    if len(duplicates):
        first_path, second_path = duplicates.path.iloc[:2]
        raise UserError(
            f"{first_path} and {second_path} are the same image of the dataset. "
            "Point at one copy, or remove the repeats."
        )


def compute_degrees_from_frontal(table: pd.DataFrame) -> pd.Series:
    """Return max(|pitch|, |yaw|) for each row of `table`, or NaN where either is unknown."""
    return np.maximum(table.pitch.abs(), table.yaw.abs())


def find_frontal_targets(table: pd.DataFrame) -> np.ndarray:
    """Return the position in `table` of each row's frontal target, or -1 if its scene has no frontal image."""
    scene_ids = table.groupby(["subject", "scene"], sort=False).ngroup().to_numpy()
    degrees = compute_degrees_from_frontal(table).to_numpy()
    frontal_positions = np.flatnonzero(degrees <= MAX_FRONTAL_DEGREES)
    sorted_positions = frontal_positions[np.argsort(degrees[frontal_positions], kind="stable")]
    frontal_scene_ids, first_occurrences = np.unique(scene_ids[sorted_positions], return_index=True)
    target_by_scene = np.full(len(table), -1)
    target_by_scene[frontal_scene_ids] = sorted_positions[first_occurrences]
    return target_by_scene[scene_ids]
