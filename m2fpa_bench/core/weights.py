"""Locating, verifying and downloading the weight files of published models.

Each published model is described by `protocols/published/NAME.toml`. A parameter `name` is such a NAME, like "sface".
"""

import tomllib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib import resources
from pathlib import Path
from typing import Any

from m2fpa_bench.core import fingerprint
from m2fpa_bench.core.errors import UserError, map_collecting_errors, validate_choices
from m2fpa_bench.core.files import write_atomically
from m2fpa_bench.core.logging import get_logger
from m2fpa_bench.core.user_directories import get_weights_directory

logger = get_logger(__name__)

_DOWNLOAD_TIMEOUT_SECONDS = 60
_HEADER_BYTES = 256
# How a web page and a Git LFS pointer start. A failed download often saves one of these.
_NON_WEIGHTS_PREFIXES = (b"<", b"version https://git-lfs")


@dataclass(frozen=True)
class PublishedModel:
    """The content of one TOML file in `protocols/published`.

    Attributes:
        title: The model's display name.
        terms: Its licence terms.
        file: The name of its file in the weights directory, or of its subdirectory if it has `parts`.
        sources: The download URLs, in the order to try. With `parts`, the prefixes of their URLs.
        sha256: The file's SHA-256, or a prefix of it. It is empty if none was published.
        by_hand: Whether the user must download the file, from a link on the web page `sources[0]`.
        optional: Whether `fetch` downloads it only when it is named.
        takes_any_file: Whether an option value `NAME=FILE` can select a user's file with another hash.
        constructor: For a recognizer (a face embedding model), the import path of the function that builds it.
        backends: The inference backends that are tested with that recognizer.
        input: That recognizer's input specification, such as its image size and channel order.
        parts: The SHA-256 of each file by name, for a model that consists of several files.
    """

    title: str
    terms: str
    file: str = ""
    sources: Sequence[str] = ()
    sha256: str = ""
    by_hand: bool = False
    optional: bool = False
    takes_any_file: bool = True
    constructor: str = ""
    backends: Sequence[str] = ()
    input: Mapping[str, Any] = field(default_factory=dict)
    parts: Mapping[str, str] = field(default_factory=dict)

    @property
    def path(self) -> Path:
        """The local path of its file or subdirectory."""
        return get_weights_directory() / self.file

    @property
    def files(self) -> list["PublishedModel"]:
        """One record per file, with that file's path, URLs and hash. Without `parts`, it is this record."""
        if not self.parts:
            return [self]
        return [
            replace(self, file=f"{self.file}/{part}", sources=[url + part for url in self.sources], sha256=sha256)
            for part, sha256 in self.parts.items()
        ]


def _load_published_models() -> dict[str, PublishedModel]:
    directory = resources.files("m2fpa_bench.protocols") / "published"
    return {
        Path(file.name).stem: PublishedModel(**tomllib.loads(file.read_text()))
        for file in sorted(directory.iterdir(), key=str)
    }


PUBLISHED_MODELS = _load_published_models()
# The models that have a file in the weights directory. For the others, the user always names a file.
MODELS_WITH_WEIGHTS = {name: model for name, model in PUBLISHED_MODELS.items() if model.file}


@dataclass(frozen=True)
class WeightsFile:
    """A local weight file, with its SHA-256 and its `fingerprint.get_change_token` from when it was hashed."""

    path: Path
    sha256: str
    change_token: str

    def is_unchanged(self) -> bool:
        """Return whether the file is unmodified since it was hashed."""
        return fingerprint.get_change_token(self.path) == self.change_token


def parse_name_and_path(option_value: str) -> tuple[str, Path | None]:
    """Parse `NAME` or `NAME=FILE` into the name in lower case and the file's path, or None without one."""
    name, _, file = option_value.partition("=")
    return name.strip().lower(), Path(file).expanduser() if file else None


def format_download_hint(name: str, file_record: PublishedModel | None = None) -> str:
    """Return instructions for obtaining `file_record`, which by default is the first missing file of model `name`."""
    file_records = MODELS_WITH_WEIGHTS[name].files
    if file_record is None:
        file_record = next((record for record in file_records if not record.path.is_file()), file_records[0])
    url = file_record.sources[0]
    if file_record.by_hand:
        return f"Download it by hand from the link in the README of {url} and save it as {file_record.path}"
    return f"Run `m2fpa-bench weights fetch {name}`, or save {url} as {file_record.path}"


def inspect_weights_file(path: Path) -> WeightsFile:
    """Hash the file at `path`, accepting any hash. Raise a UserError if it is missing or is a failed download."""
    if not path.is_file():
        raise UserError(f"The file {path} does not exist.")
    with path.open("rb") as file:
        header = file.read(_HEADER_BYTES).lstrip().lower()
    if not header or header.startswith(_NON_WEIGHTS_PREFIXES):
        raise UserError(f"{path} is damaged: it is empty, a web page or a Git LFS pointer. Download it again.")
    # The token is taken first, so that a change during hashing is detected.
    change_token = fingerprint.get_change_token(path)
    return WeightsFile(path, fingerprint.hash_file(path), change_token)


def _verify_published_file(name: str, file_record: PublishedModel) -> WeightsFile:
    """Return one file of model `name`, or raise a UserError if it is missing or has the wrong hash."""
    if not file_record.path.is_file():
        raise UserError(
            f"The {name} weights, {file_record.file}, are missing. {format_download_hint(name, file_record)}"
        )
    weights_file = inspect_weights_file(file_record.path)
    if not weights_file.sha256.startswith(file_record.sha256):
        alternative = f" (to use it as it is, write {name}=FILE)." if file_record.takes_any_file else ""
        raise UserError(
            f"{weights_file.path} is damaged or is another file: its SHA-256 is {weights_file.sha256}, "
            f"not {file_record.sha256}. {format_download_hint(name, file_record)}{alternative}"
        )
    return weights_file


def _is_valid_file(name: str, file_record: PublishedModel) -> bool:
    try:
        _verify_published_file(name, file_record)
    except UserError:
        return False
    return True


def locate_weights(name: str, custom_path: Path | None = None) -> WeightsFile:
    """Return the file at `custom_path`, or else the published file of model `name` after verifying its hash.

    For a model with several files, the result has their directory and a combined hash.
    """
    if custom_path:
        return inspect_weights_file(custom_path)
    model = MODELS_WITH_WEIGHTS[name]
    weights_files = [_verify_published_file(name, file_record) for file_record in model.files]
    if not model.parts:
        return weights_files[0]
    combined_hash = fingerprint.hash_values([weights_file.sha256 for weights_file in weights_files])
    return WeightsFile(model.path, combined_hash, change_token="")


def locate_all_weights(custom_paths: Mapping[str, Path | None]) -> dict[str, WeightsFile]:
    """Call `locate_weights` for each name in `custom_paths`. One UserError lists all missing or damaged files."""
    return dict(map_collecting_errors(lambda name: (name, locate_weights(name, custom_paths[name])), custom_paths))


def state(name: str) -> str:
    """Return the status of the local weights of model `name`.

    Returns:
        "missing", "damaged", "ok" if the hashes match, or "present" if there is no published hash to verify.
    """
    file_records = MODELS_WITH_WEIGHTS[name].files
    invalid_records = [record for record in file_records if not _is_valid_file(name, record)]
    if invalid_records:
        return "damaged" if any(record.path.exists() for record in invalid_records) else "missing"
    return "ok" if file_records[0].sha256 else "present"


def fetch(names: Iterable[str] = ()) -> None:
    """Download and verify the weights of the models `names`, or by default of all models that are not optional.

    Raises:
        UserError: If a download fails, or a model in `names` must be downloaded manually.
    """
    requested_names = [name.lower() for name in names]
    validate_choices(requested_names, MODELS_WITH_WEIGHTS, "Unknown weights")
    default_names = [name for name, model in MODELS_WITH_WEIGHTS.items() if not model.optional]
    map_collecting_errors(
        lambda name: _fetch_model(name, is_requested=name in requested_names), requested_names or default_names
    )


def _fetch_model(name: str, is_requested: bool) -> None:
    """Download the invalid files of model `name`. A manual download is an error if `is_requested`, else a warning."""
    model = MODELS_WITH_WEIGHTS[name]
    if state(name) in ("ok", "present"):
        logger.info(f"{name}: already in {model.path}")
        return
    if model.by_hand:
        message = f"{name}: {format_download_hint(name)}"
        if is_requested:
            raise UserError(message)
        logger.warning(message)
        return
    for file_record in model.files:
        if not _is_valid_file(name, file_record):
            _download_file(name, file_record)


def _download_file(name: str, file_record: PublishedModel) -> None:
    """Download from the first URL that gives the expected hash, or raise a UserError with the error of each URL."""
    import pooch

    error_messages = []
    for url in file_record.sources:
        logger.info(f"{name}: downloading {url}")
        try:
            with write_atomically(file_record.path) as temporary_path:
                pooch.HTTPDownloader(timeout=_DOWNLOAD_TIMEOUT_SECONDS)(url, str(temporary_path), None)
                actual_hash = fingerprint.hash_file(temporary_path)
                if not actual_hash.startswith(file_record.sha256):
                    raise UserError(f"the download is damaged (SHA-256 {actual_hash}, not {file_record.sha256}).")
            return
        except (OSError, UserError) as error:
            error_messages.append(f"{name}: {url}: {error}")
    error_messages.append(f"Try again, or save {file_record.sources[0]} as {file_record.path}")
    raise UserError("\n".join(error_messages))
