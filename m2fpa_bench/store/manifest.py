"""The file names of a prepared set, and its manifest, `prepared.json`.

A prepared set is the directory of aligned face crops that `m2fpa-bench prepare` writes. The manifest is written first
and records the settings. The index, a table with one row per image, is written last, so a set is complete exactly when
it has one.
"""

from pathlib import Path
from typing import Any, ClassVar

from pydantic import Field

from m2fpa_bench.core.errors import UserError
from m2fpa_bench.core.records import DirectoryRecord

INDEX_FILE_NAME = "index.parquet"
# The image pairs of a verification dataset.
PAIRS_FILE_NAME = "pairs.parquet"
# A shard holds one subject's crops.
SHARD_DIRECTORY_NAME = "shards"
# A grid of sample crops, for visual inspection.
CONTACT_SHEET_FILE_NAME = "contact-sheet.png"


class Manifest(DirectoryRecord):
    """The settings of a prepared set. A later run into the same directory must have the same settings.

    Attributes:
        format: The version of the prepared set's file format.
        layout: The name of the reader that read the data, or "rendered" for the output of `profiles`.
        dataset: The name that qualifies subject ids, as in `dataset/id`.
        source: The absolute path of the data.
        size: The side of a crop, in pixels.
        landmarks: The method of `--landmarks`, which locates the faces for alignment, such as "yunet".
        parser: The method of `--parser`, which segments the frontal images.
        approximate_masks: Whether the masks are ellipses around the landmarks.
        weights: The SHA-256 of each weights file that was used, by the model's name.
        split: The protocol's split (train or test) to which the set is restricted, such as "test of m2fpa".
        pitches: The pitches, in degrees, to which the set is restricted. Empty means all.
        options: The options of `m2fpa-bench profiles`, for a set of views rendered from frontal photographs.
        alignment: The version of the code that detected and cropped the faces.
        estimator: A hash that identifies the model that estimated missing poses, if any were missing.
    """

    FILE: ClassVar[str] = "prepared.json"
    KIND: ClassVar[str] = "prepared set"
    # These fields may differ between runs.
    UNCOMPARED_FIELDS: ClassVar[set[str]] = {"format", "estimator"}

    format: int = 4
    layout: str
    dataset: str
    source: str
    size: int
    landmarks: str
    parser: str
    approximate_masks: bool = False
    weights: dict[str, str] = Field(default_factory=dict)
    split: str | None = None
    pitches: list[float] = Field(default_factory=list)
    options: dict[str, int] = Field(default_factory=dict)
    alignment: int = 1
    estimator: str | None = None

    def get_crop_settings(self) -> dict[str, Any]:
        """Return the fields that an evaluation's result records about its crops."""
        return self.model_dump(exclude={"source", "dataset", "format"})


def load_complete_manifest(directory: Path) -> Manifest:
    """Return the manifest of the prepared set in `directory`. Raise a UserError if it is missing or incomplete."""
    if not directory.exists():
        raise UserError(
            f"There is no prepared set at {directory}. Run `m2fpa-bench prepare DATA --out {directory}` first."
        )
    manifest = Manifest.read(directory)
    if not (directory / INDEX_FILE_NAME).exists():
        raise UserError(f"The prepared set {directory} is unfinished. Run the same `prepare` command again.")
    return manifest
