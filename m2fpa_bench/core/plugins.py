"""Loading plugins, and hashing their source code for cache keys.

A plugin is an object, such as a model, task or dataset reader, that is named by an entry point or by an import path.
An import path has the form `package.module:name`.
"""

import ast
import pkgutil
import re
import sys
from contextlib import suppress
from functools import cache, lru_cache
from importlib.machinery import PathFinder
from importlib.metadata import entry_points
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple

from m2fpa_bench import __version__
from m2fpa_bench.core import fingerprint
from m2fpa_bench.core.errors import UserError, describe_exception, validate_choices

_IMPORT_PATH = re.compile(r"[A-Za-z_][\w.]+:[A-Za-z_][\w.]*")
_MAX_PARSED_SOURCE_COUNT = 1024
_PACKAGE_NAME = "m2fpa_bench"


class _ModuleLocation(NamedTuple):
    """A module's source file or a package's `__init__.py`, and the directory at which its dotted name starts."""

    source_file: Path
    import_root: Path


def is_import_path(name: str) -> bool:
    """Return whether `name` has the form `package.module:name`."""
    return bool(_IMPORT_PATH.fullmatch(name))


def _add_working_directory_to_sys_path() -> None:
    if "" not in sys.path:
        sys.path.append("")


def import_object(import_path: str) -> Any:
    """Import and return the object at `import_path`. The working directory is appended to `sys.path`."""
    _add_working_directory_to_sys_path()
    try:
        return pkgutil.resolve_name(import_path)
    except Exception as error:  # A user's code can raise anything.
        raise UserError(f"Could not import {import_path}: {describe_exception(error)}") from error


def load_plugin(name: str, group: str, kind: str) -> Any:
    """Import and return a plugin.

    Args:
        name: An entry point's name, or an import path.
        group: The entry point group.
        kind: What the plugin is, for the error message, such as "dataset".
    """
    if is_import_path(name):
        return import_object(name)
    installed_plugins = entry_points(group=group)
    validate_choices([name], [*sorted(installed_plugins.names), "package.module:name"], f"Unknown {kind}")
    return installed_plugins[name].load()


def validate_code_allowed(source: object, code_description: str, allow_code: bool) -> None:
    """Raise a UserError unless the user permits a data file to run the code that it names.

    Args:
        source: The file that is being loaded, for the message.
        code_description: What loading it would run, for the message.
        allow_code: Whether --allow-code was passed.
    """
    if not allow_code:
        raise UserError(f"Loading {source} runs {code_description}. If you trust the file, add --allow-code.")


@lru_cache(maxsize=_MAX_PARSED_SOURCE_COUNT)
def _parse_imported_names(source: bytes, package: str) -> frozenset[str]:
    """Return the absolute dotted name of everything that `source`, a module of `package`, imports."""
    imported_names: set[str] = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and (package or not node.level):
            base_module = resolve_name("." * node.level + (node.module or ""), package)
            imported_names.update(f"{base_module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            imported_names.update(alias.name for alias in node.names)
    return frozenset(imported_names)


def _locate_module(dotted_name: str, search_path: list[str] | None) -> _ModuleLocation | None:
    """Locate the first component of `dotted_name` that has a source file. A `search_path` of None means sys.path."""
    for depth, component in enumerate(dotted_name.split(".")):
        spec = find_spec(component) if search_path is None else PathFinder.find_spec(component, search_path)
        search_path = list((spec and spec.submodule_search_locations) or ())
        # Any directory is a namespace package, which has no source file, so the search continues inside it.
        if spec and spec.origin and spec.origin.endswith(".py"):
            source_file = Path(spec.origin)
            is_package = bool(search_path)
            return _ModuleLocation(source_file, source_file.parents[depth + 1 if is_package else depth])
    return None


def _collect_source_files(dotted_name: str, search_path: list[str] | None, collected_files: set[Path]) -> None:
    """Add the source file of a module, or all those of a package, to `collected_files`.

    Unless the code is installed in site-packages, its imports from the same import root are added recursively.
    """
    if dotted_name.partition(".")[0] == _PACKAGE_NAME:
        return
    location = _locate_module(dotted_name, search_path)
    if location is None or location.source_file in collected_files:
        return
    source_files = [location.source_file]
    if location.source_file.stem == "__init__":
        source_files = list(filter(Path.is_file, location.source_file.parent.rglob("*.py")))
    collected_files.update(source_files)
    if location.import_root.name == "site-packages":
        return
    imported_names: set[str] = set()
    for source_file in source_files:
        # Importing the file will report such an error.
        with suppress(ImportError, SyntaxError, ValueError):
            package = ".".join(source_file.relative_to(location.import_root).parts[:-1])
            imported_names |= _parse_imported_names(source_file.read_bytes(), package)
    for imported_name in sorted(imported_names):
        with suppress(ImportError, ValueError):
            _collect_source_files(imported_name, [str(location.import_root)], collected_files)


def hash_plugin_source(name: str, group: str) -> str | None:
    """Return a hash of a plugin's source files, without importing it.

    For an import path outside this package, the working directory is appended to `sys.path`.

    Args:
        name: An entry point's name, or an import path.
        group: The entry point group.

    Returns:
        The hash, or None if there is no source file or the plugin is part of m2fpa-bench, whose version identifies it.
    """
    if is_import_path(name):
        import_path = name
        if not name.startswith(f"{_PACKAGE_NAME}."):
            _add_working_directory_to_sys_path()
    else:
        # An unknown name falls back to this package, for which no file is collected.
        import_path = next((entry.value for entry in entry_points(group=group, name=name)), _PACKAGE_NAME)
    source_files: set[Path] = set()
    with suppress(ValueError):  # A running script has no module spec.
        _collect_source_files(import_path.partition(":")[0], None, source_files)
    if not source_files:
        return None
    return fingerprint.hash_values(sorted(map(fingerprint.hash_file, source_files)))


@cache
def _hash_loaded_function(function: FunctionType) -> str | None:
    """Hash `function` once per process, since its file may be edited while the old code is still running."""
    code = function.__code__
    import_path = f"{function.__module__}:{code.co_qualname}"
    if not is_import_path(import_path):
        return None
    is_builtin = import_path.startswith(f"{_PACKAGE_NAME}.")
    source_version = __version__ if is_builtin else hash_plugin_source(import_path, group="")
    if not source_version:
        return None
    constants = [repr(constant) for constant in code.co_consts if isinstance(constant, int | float | str)]
    return fingerprint.hash_values(import_path, source_version, code.co_code.hex(), constants)


def hash_function(function: object) -> str | None:
    """Return a cache key for the results of `function`, or None for a lambda, a closure or a callable object."""
    return _hash_loaded_function(function) if isinstance(function, FunctionType) else None
