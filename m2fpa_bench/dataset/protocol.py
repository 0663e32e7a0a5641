"""Evaluation protocols: their schema, and loading the built-in ones and a user's TOML files.

A protocol says which rows of a dataset's sample table are for training, which are enrolled in the gallery, and which
are the probes that are matched against the gallery. `split.Split` applies it. The sample table has one row per image. A
layout is the name of a dataset's reader, such as "m2fpa".
"""

import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field

from m2fpa_bench.core import fingerprint, limits
from m2fpa_bench.core.errors import UserError
from m2fpa_bench.core.records import StrictModel
from m2fpa_bench.dataset.pose import get_protocols_directory, load_pose_grids

_PROTOCOL_FILE_SUFFIX = ".protocol.toml"
# The built-in protocol for a user's own images. It assigns rows by their `role` column, such as "gallery" or "probe".
_ROLE_PROTOCOL_NAME = "own"
# Fields that only command-line options set.
_RUNTIME_FIELDS = {"held_out", "sample"}


class NumberRange(StrictModel):
    """An inclusive range of numbers. A bound that is omitted is effectively infinite."""

    min: float = -1e18
    max: float = 1e18


# A value that a column must have, a list of alternatives, or a range.
Condition = str | bool | float | list[str | bool | float] | NumberRange
# Conditions by column name. A row matches if it meets all of them, so an empty filter matches every row.
RowFilter = dict[str, Condition]


class ExpectedCounts(StrictModel):
    """The numbers of images, or of verification pairs, in a complete copy of the dataset. None is not checked."""

    train: int | None = None
    gallery: int | None = None
    probes: int | None = None
    probes_per_pose: int | None = None
    pairs: int | None = None


class Protocol(StrictModel):
    """The content of a protocol's TOML file.

    Attributes:
        name: The name that results record.
        version: Incremented with any change, since results of different versions are not comparable.
        layout: The only layout that it applies to, or None for any.
        task: The default task of the `evaluate` command, such as "identification".
        recognizers: The default face embedding models of `evaluate`.
        poses: The name of a pose grid, a set of (pitch, yaw) in `protocols/poses.toml`. Images at other poses are not
            used.
        bin: The width in degrees of the bins in which pitch and yaw are reported. None keeps the exact angles.
        train: The training rows. None selects no rows.
        test: The rows from which the gallery and the probes are taken.
        gallery: The test rows that are enrolled. An empty filter means that the task has no gallery.
        probes: The test rows that are probes.
        not_probes: Rows that are excluded from the probes.
        trains_on_test: Whether a subject may be in both the training and the test rows.
        expected: The counts of a complete copy.
        held_out: Training subjects that replace the test subjects, for validation. A file cannot set it.
        sample: The maximum number of probes per pose. A file cannot set it.
    """

    name: str
    version: int = 1
    layout: str | None = None
    task: str = "identification"
    recognizers: list[str] = Field(["sface"], min_length=1)
    poses: str | None = None
    bin: Annotated[float, Field(ge=1, le=180)] | None = None
    train: RowFilter | None = None
    test: RowFilter = Field(default_factory=dict)
    gallery: RowFilter = Field(default_factory=dict)
    probes: RowFilter = Field(default_factory=dict)
    not_probes: RowFilter | None = None
    trains_on_test: bool = False
    expected: ExpectedCounts = Field(default_factory=ExpectedCounts)
    held_out: list[str] = Field(default_factory=list, exclude=True)
    sample: int | None = Field(None, exclude=True)

    @property
    def hash(self) -> str:
        """A hash of the definition, without `recognizers`, `held_out` and `sample`."""
        return fingerprint.hash_values(self.model_dump(exclude={"recognizers"}, exclude_defaults=True))

    def with_validation_subjects(self, subjects: Sequence[str], dataset: str) -> Self:
        """Return a copy whose `held_out` is those of `subjects`, each `dataset/id`, that belong to `dataset`."""
        prefix = f"{dataset}/"
        subject_ids = [subject.removeprefix(prefix) for subject in subjects if subject.startswith(prefix)]
        return self.model_copy(update={"held_out": subject_ids})

    def with_sample(self, max_probes_per_pose: int | None) -> Self:
        """Return a copy that keeps at most `max_probes_per_pose` probes of each pose. None keeps all."""
        return self.model_copy(update={"sample": max_probes_per_pose})

    def with_gallery_light(self, light: str | None) -> Self:
        """Return a copy whose gallery has the illumination `light`, such as "above" or "7". None changes nothing."""
        if light is None:
            return self
        if "light" not in self.gallery:
            raise UserError(f"The gallery of the protocol {self.name} is not chosen by light.")
        normalized_light = light.zfill(2) if light.isdigit() else light.lower()
        return self.model_copy(update={"gallery": self.gallery | {"light": normalized_light}})


def _parse_protocol(toml_data: bytes, source: object) -> Protocol:
    """Parse and validate a protocol file's content. Error messages name `source`."""
    try:
        fields = tomllib.loads(toml_data.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{source} is not a TOML file in UTF-8: {error}.") from None
    protocol = Protocol.from_user_data({key.lower(): value for key, value in fields.items()}, source)
    if forbidden_keys := protocol.model_fields_set & _RUNTIME_FIELDS:
        raise UserError(f"{source} is not valid. A protocol has no key {min(forbidden_keys)}.")
    if protocol.poses and protocol.poses not in load_pose_grids():
        raise UserError(f"{source}: poses must be one of {', '.join(load_pose_grids())}.")
    if not protocol.gallery and "task" not in protocol.model_fields_set:
        raise UserError(f'{source} must say which images form the gallery, like gallery = {{ role = "gallery" }}.')
    return protocol


def load_builtin_protocols() -> dict[str, Protocol]:
    """Return the protocols that are installed with the package, by name."""
    return {
        file.name.removesuffix(_PROTOCOL_FILE_SUFFIX): _parse_protocol(file.read_bytes(), file.name)
        for file in sorted(get_protocols_directory().iterdir(), key=str)
        if file.name.endswith(_PROTOCOL_FILE_SUFFIX)
    }


def _load_protocol_file(path: Path, layout: str, builtin_protocols: Mapping[str, Protocol]) -> Protocol:
    """Load a user's protocol file. For a user's own images, `bin` defaults to that of the built-in protocol."""
    # Readers import pandas and OpenCV, which other users of this module do not need.
    from m2fpa_bench.dataset.reader import get_reader

    if path.stat().st_size > limits.MAX_PROTOCOL_BYTES:
        raise UserError(f"{path} is larger than the limit of {limits.MAX_PROTOCOL_BYTES:,} bytes for a protocol.")
    protocol = _parse_protocol(path.read_bytes(), path)
    if protocol.name in builtin_protocols and protocol.hash != builtin_protocols[protocol.name].hash:
        raise UserError(f"{path} differs from the shipped protocol {protocol.name}. Give it a name of its own.")
    if protocol.bin is None and get_reader(layout).is_user_data:
        # A user's angles are continuous, so without bins every image would have its own pose.
        return protocol.model_copy(update={"bin": builtin_protocols[_ROLE_PROTOCOL_NAME].bin})
    return protocol


def load_protocol(name_or_path: str | Path | None, layout: str) -> Protocol:
    """Load a protocol and validate that it applies to `layout`.

    Args:
        name_or_path: A built-in protocol's name, or a TOML file. None selects the built-in protocol that is named like
            `layout`, or else one that assigns rows by their `role` column.
        layout: The dataset's layout.
    """
    builtin_protocols = load_builtin_protocols()
    name = str(name_or_path or layout).lower()
    if name in builtin_protocols:
        protocol = builtin_protocols[name]
    elif not name_or_path:
        protocol = builtin_protocols[_ROLE_PROTOCOL_NAME].model_copy(update={"name": layout, "layout": layout})
    elif Path(name_or_path).is_file():
        protocol = _load_protocol_file(Path(name_or_path), layout, builtin_protocols)
    else:
        choices = ", ".join(choice for choice, builtin in builtin_protocols.items() if builtin.layout == layout)
        raise UserError(f"{name_or_path} is neither a file nor a protocol. For this data there is: {choices}.")
    if protocol.layout not in (None, layout):
        raise UserError(f"The protocol {protocol.name} is for {protocol.layout}, and this data is {layout}.")
    return protocol
