"""The per-user directories for downloaded weights and for the cache of model outputs.

A cache entry is a subdirectory of the cache that holds one kind of output, and is named by a hash `key`.
"""

import os
from pathlib import Path

CACHE_ENVIRONMENT_VARIABLE = "M2FPA_BENCH_CACHE"
_WEIGHTS_ENVIRONMENT_VARIABLE = "M2FPA_BENCH_WEIGHTS"
# The cache directory may contain a user's files. Only directories with this prefix are ever deleted from it.
CACHE_ENTRY_PREFIX = "m2fpa-entry-"


def _resolve_directory(environment_variable: str, default_name: str) -> Path:
    """Return the path in `environment_variable`, or else `default_name` in the platform's cache directory."""
    if os.environ.get(environment_variable):
        return Path(os.environ[environment_variable]).expanduser()
    from platformdirs import user_cache_path

    return user_cache_path("m2fpa-bench") / default_name


def get_weights_directory() -> Path:
    """Return the directory of the published weight files. It may not exist."""
    return _resolve_directory(_WEIGHTS_ENVIRONMENT_VARIABLE, "weights")


def get_cache_directory() -> Path:
    """Return the directory of the cache entries. It may not exist."""
    return _resolve_directory(CACHE_ENVIRONMENT_VARIABLE, "cache")


def get_cache_entry_directory(key: str) -> Path:
    """Return the directory of the cache entry `key`. It may not exist."""
    return get_cache_directory() / f"{CACHE_ENTRY_PREFIX}{key}"
