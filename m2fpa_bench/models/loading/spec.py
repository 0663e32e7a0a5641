"""Resolution of a model argument to a `ModelSpec`: the model is found and hashed, but not yet loaded.

The command line accepts these forms, each optionally followed by settings such as `,channels=rgb,range=-1:1`:

    NAME                      a published model, or one that an entry point installs
    [NAME=]FILE               a model's file, or a file or directory of outputs that were computed elsewhere
    [NAME=]module:callable    Python code that returns a model

The settings are the model's declaration, the description of the input that it expects (see `loading.declaration`). A
published model has a record in `protocols/published`, which supplies its declaration. Nothing here imports torch, so
mistakes are reported quickly.
"""

import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, Self

from m2fpa_bench.core import fingerprint, weights
from m2fpa_bench.core.errors import UserError, map_collecting_errors
from m2fpa_bench.core.plugins import hash_plugin_source, is_import_path, validate_code_allowed
from m2fpa_bench.core.weights import WeightsFile
from m2fpa_bench.models.interface import ARCHITECTURE_ENTRY_POINT_GROUP
from m2fpa_bench.models.loading.declaration import PUBLISHED_DECLARATIONS, parse_setting

_MODEL_ENTRY_POINT_GROUP = "m2fpa_bench.models"
_LAST_SETTING_PATTERN = re.compile(r",\s*([A-Za-z_-]+)=([^,]*)$")
# A file with any other suffix is taken for a checkpoint.
_FORM_BY_SUFFIX = {
    ".onnx": "onnx",
    ".pt2": "exported",
    ".npz": "embeddings",
    ".npy": "embeddings",
    ".csv": "predictions",
    ".tsv": "predictions",
    ".txt": "predictions",
}


@dataclass(frozen=True)
class ModelSpec:
    """Everything that `load_model` needs to build a model.

    Attributes:
        name: The model's key in results. It is empty for unnamed code, whose model supplies the name.
        form: How it is loaded: `published`, `checkpoint`, `onnx`, `exported` (by `torch.export`) or `code`. Outputs
            that were computed elsewhere are `embeddings`, `predictions` (poses) or `folder` (images).
        source: The file's name, the directory's path, or `module:callable`.
        file: The file with its hash, if the model has one.
        declared: The user's parsed settings, as arguments of `Model`.
        defaults: The settings that a published model's name implies, or that `like=NAME` copies from that model.
        allow_code: Whether loading may run code that the file names.
        guesses: Settings that apply only where no other source gives one. The command `check-model` sets them.
        label: The name that is displayed for an unnamed checkpoint of a training run, such as `gan/best`.
    """

    name: str
    form: str
    source: str
    file: WeightsFile | None = None
    declared: dict[str, Any] = field(default_factory=dict)
    defaults: dict[str, Any] = field(default_factory=dict)
    allow_code: bool = False
    guesses: dict[str, Any] = field(default_factory=dict)
    label: str | None = None

    @property
    def display_name(self) -> str:
        """The name in tables and messages."""
        return self.label or self.name

    @property
    def sha256(self) -> str | None:
        """The hash of the model's file, or None if it has no file."""
        return self.file.sha256 if self.file else None

    @property
    def content_hash(self) -> str | None:
        """A hash of everything that determines the model's output, or None if that is unknown before loading it."""
        # Such a checkpoint may import a user's code, which can change while the file does not.
        if self.sha256 is None or (self.allow_code and self.form == "checkpoint"):
            return None
        code_hashes = []
        if self.form == "checkpoint":
            # Which architecture a checkpoint names is known only once torch has read it, so all are hashed.
            architectures = sorted(entry_points(group=ARCHITECTURE_ENTRY_POINT_GROUP), key=str)
            code_hashes = [hash_plugin_source(entry.value, ARCHITECTURE_ENTRY_POINT_GROUP) for entry in architectures]
        return fingerprint.hash_values(
            self.name, self.label, self.form, self.sha256, self.declared, self.defaults, code_hashes
        )


@dataclass(frozen=True)
class ModelArgument:
    """The parts of `[NAME=]SOURCE[,key=value]...`, still as text. `str` joins them again.

    Attributes:
        name: The name, or an empty string.
        source: The file, directory, entry point or code. It is empty if only a published model's name was given.
        declared: The values of the settings, by their lowercase keys.
    """

    name: str
    source: str
    declared: dict[str, str]

    @classmethod
    def parse(cls, argument: str | Path, path_exists: Callable[[str], bool] = os.path.exists) -> Self:
        """Split a model argument into its parts.

        Args:
            argument: The text. A `Path` is never taken for a published model's name.
            path_exists: Tests for a file. An existing path is not split, even if it contains `,` or `=`.
        """
        text = str(argument)
        settings: dict[str, str] = {}
        while not path_exists(text):
            setting_match = _LAST_SETTING_PATTERN.search(text)
            if not setting_match:
                break
            key, value = setting_match.groups()
            settings = {key.lower(): value} | settings  # Of two equal keys, the later one wins.
            text = text[: setting_match.start()]

        name = ""
        source = text
        if "=" in text and not path_exists(text):
            name, _, source = text.partition("=")
        if not name and isinstance(argument, str) and source.lower() in PUBLISHED_DECLARATIONS:
            name = source
            source = ""
        if name.lower() in PUBLISHED_DECLARATIONS:
            name = name.lower()
        return cls(name, source, settings)

    def __str__(self) -> str:
        name_and_source = "=".join(part for part in (self.name, self.source) if part)
        return ",".join([name_and_source, *(f"{key}={value}" for key, value in self.declared.items())])


def is_installed_model(name: str) -> bool:
    """Return whether an entry point of any package installs a model with this name."""
    return name in entry_points(group=_MODEL_ENTRY_POINT_GROUP).names


def is_shipped_model(name: str) -> bool:
    """Return whether `name` resolves to a model that comes with this package, and not to a file of that name."""
    matching_entry_points = entry_points(group=_MODEL_ENTRY_POINT_GROUP, name=name)
    is_in_this_package = any(entry_point.value.startswith("m2fpa_bench.") for entry_point in matching_entry_points)
    return is_in_this_package and not Path(name).is_file()


def _include_external_data_in_hash(file: WeightsFile) -> WeightsFile:
    """Return an ONNX file with a hash that also covers the weights in its external data files."""
    from m2fpa_bench.models.backends.onnx import find_external_data_files

    data_hashes = [fingerprint.hash_file(path) for path in find_external_data_files(file.path)]
    if not data_hashes:
        return file
    return replace(file, sha256=fingerprint.hash_values(file.sha256, data_hashes))


def _derive_checkpoint_label(path: Path) -> str | None:
    """Return `gan` for `gan/ckpt.pt` and `gan/best` for `gan/best.pt`, or None for a file outside a training run.

    Every run's files have the same names, so the name of its directory is what tells them apart.
    """
    run_name = path.parent.resolve().name
    is_in_run = path.stem in ("ckpt", "best") or path.with_name("run.json").exists()
    if not run_name or not is_in_run:
        return None
    if path.stem == "ckpt" and run_name not in PUBLISHED_DECLARATIONS:
        return run_name
    return f"{run_name}/{path.stem}"


def _is_published_as_onnx(name: str) -> bool:
    """Return whether a published model is an ONNX file. A record that names no file is a family of ONNX files."""
    return Path(weights.PUBLISHED_MODELS[name].file).suffix in ("", ".onnx")


def _resolve_path(
    name: str, path: Path, declared: dict[str, Any], defaults: dict[str, Any], allow_code: bool
) -> ModelSpec:
    """Return the spec of a file or a directory. `name` is empty if the user gave none."""
    if path.is_dir():
        return ModelSpec(name or path.resolve().name, "folder", str(path), None, declared)
    form = _FORM_BY_SUFFIX.get(path.suffix.lower(), "checkpoint")
    file = weights.inspect_weights_file(path)
    if form == "exported":
        validate_code_allowed(path, "the code in it", allow_code)
    if form == "onnx":
        file = _include_external_data_in_hash(file)
    if name in PUBLISHED_DECLARATIONS and (form == "checkpoint" or (form == "onnx" and _is_published_as_onnx(name))):
        form = "published"
    label = _derive_checkpoint_label(path) if form == "checkpoint" and not name else None
    return ModelSpec(name or path.stem, form, path.name, file, declared, defaults, allow_code, label=label)


def resolve_model_spec(argument: str | Path, allow_code: bool = False) -> ModelSpec:
    """Find and hash the model that `argument` names, without loading it.

    Args:
        argument: One of the forms that this module lists.
        allow_code: Whether loading may run code that the file holds or names.

    Raises:
        UserError: If a setting is invalid, or the model does not exist.
    """
    parsed_argument = ModelArgument.parse(argument)
    name = parsed_argument.name
    source = parsed_argument.source
    declared: dict[str, Any] = {}
    for key, value in parsed_argument.declared.items():
        declared |= parse_setting(key, value)
    defaults = declared.pop("like", PUBLISHED_DECLARATIONS.get(name, {}))

    if not source:
        if name not in weights.MODELS_WITH_WEIGHTS:
            raise UserError(f"Give the file of {name}, as {name}=FILE.")
        file = weights.locate_weights(name)
        return ModelSpec(name, "published", file.path.name, file, declared, defaults)

    path = Path(source).expanduser()
    installed_models = entry_points(group=_MODEL_ENTRY_POINT_GROUP)
    # Only a file takes precedence over an installed model, since a training run's directory may have the same name.
    if source in installed_models.names and not path.is_file():
        entry_point = installed_models[source]
        target = entry_point.load()
        if isinstance(target, Path):  # An entry point is the path of a model's file, or code that builds a model.
            return _resolve_path(name or source, target, declared, defaults, allow_code)
        return ModelSpec(name or source, "code", entry_point.value, None, declared, defaults)

    if not path.exists():
        if is_import_path(source):
            return ModelSpec(name, "code", source, None, declared, defaults)
        if not name and not path.suffix:
            known_names = ", ".join([*PUBLISHED_DECLARATIONS, *sorted(installed_models.names)])
            raise UserError(f"{source} is neither a file nor a known model. The names are {known_names}.")
    return _resolve_path(name, path, declared, defaults, allow_code)


def resolve_model_specs(arguments: Iterable[str | Path], allow_code: bool = False) -> list[ModelSpec]:
    """Apply `resolve_model_spec` to each argument, and report all failures together in one UserError."""
    return map_collecting_errors(lambda argument: resolve_model_spec(argument, allow_code), arguments)
