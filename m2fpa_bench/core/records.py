"""Base classes for validated, immutable pydantic models and for the versioned JSON files that store them."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from m2fpa_bench.core.errors import UserError, format_truncated_list
from m2fpa_bench.core.files import write_text
from m2fpa_bench.core.formats import validate_format_version

_MAX_REPORTED_ERRORS = 5
# A hexadecimal hash. The group is the prefix that messages show.
_HASH = re.compile(r"^([0-9a-f]{8})[0-9a-f]{24,}$")


def _format_validation_error(error: ValidationError) -> str:
    descriptions = []
    for details in error.errors()[:_MAX_REPORTED_ERRORS]:
        field_path = ".".join(map(str, details["loc"]))
        descriptions.append(f"{field_path}: {details['msg']}" if field_path else details["msg"])
    return "; ".join(descriptions)


class StrictModel(BaseModel):
    """An immutable model that rejects unknown fields."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    @classmethod
    def from_user_data(cls, data: object, source: object) -> Self:
        """Validate `data` and return the model, or raise a UserError that names `source`, such as a file's path."""
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise UserError(f"{source} is not valid. {_format_validation_error(error)}.") from None


class DirectoryRecord(StrictModel):
    """The JSON file that describes an output directory, such as a prepared dataset, a result or a training run.

    Attributes:
        FILE: The file's name.
        KIND: What the directory is, for messages, such as "prepared set".
        UNCOMPARED_FIELDS: The fields that `write_or_verify` ignores, so they may change when a command resumes.
        format: The version of the file format. A subclass's default is the newest version that it reads.
    """

    FILE: ClassVar[str]
    KIND: ClassVar[str]
    UNCOMPARED_FIELDS: ClassVar[set[str]] = {"format"}
    format: int = 1

    @classmethod
    def read(cls, directory: Path) -> Self:
        """Read, migrate and validate the record in `directory`. Raise a UserError if it is missing or invalid."""
        path = directory / cls.FILE
        if not path.is_file():
            raise UserError(f"{directory} is not a {cls.KIND}: it has no {cls.FILE}.")
        try:
            data = json.loads(path.read_bytes())
            validate_format_version(cls.KIND, data["format"], cls.model_fields["format"].default, path)
            data = cls.migrate_fields(data)
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{path} is damaged, or is not that of a {cls.KIND}.") from None
        return cls.from_user_data(data, path)

    @classmethod
    def migrate_fields(cls, data: dict[str, Any]) -> dict[str, Any]:
        """Convert the stored fields of any supported format version to the current fields. Subclasses override it."""
        return data

    def write(self, directory: Path) -> None:
        """Write this record atomically into `directory`."""
        write_text(directory / self.FILE, self.model_dump_json(indent=1) + "\n")

    def write_or_verify(self, directory: Path, stored_record: Self | None = None) -> None:
        """Write this record into `directory`, or raise a UserError if a different one is stored there.

        Args:
            directory: The output directory.
            stored_record: The record to compare with, in place of the one in the directory's file.
        """
        if not (directory / self.FILE).exists():
            self.write(directory)
            return
        stored_record = stored_record or self.read(directory)
        stored_fields = stored_record.model_dump(mode="json", exclude=self.UNCOMPARED_FIELDS)
        current_fields = self.model_dump(mode="json", exclude=self.UNCOMPARED_FIELDS)
        if changes := describe_differences(stored_fields, current_fields):
            raise UserError(
                f"{directory} holds a {self.KIND} with other settings ({'; '.join(changes)}). "
                "Choose another output directory, or repeat its settings."
            )


def describe_differences(stored_fields: Mapping[str, Any], current_fields: Mapping[str, Any]) -> list[str]:
    """Return a phrase for each value that differs between the two mappings, which are compared recursively."""
    descriptions = []
    for key in {**stored_fields, **current_fields}:
        stored_value = stored_fields.get(key)
        current_value = current_fields.get(key)
        if isinstance(stored_value, Mapping) and isinstance(current_value, Mapping):
            descriptions += describe_differences(stored_value, current_value)
        elif stored_value != current_value:
            descriptions.append(f"{key} is {_format_value(stored_value)} there and {_format_value(current_value)} now")
    return descriptions


def _format_value(value: object) -> str:
    """Format a JSON `value` for a message, with long lists, strings and hashes abbreviated."""
    if value is None:
        return "not set"
    if isinstance(value, list):
        return format_truncated_list(map(_format_value, value)) or "none"
    return _HASH.sub(r"hash \1", f"{value!s:.200}")
