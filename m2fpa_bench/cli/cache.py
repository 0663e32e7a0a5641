"""The `cache` commands, which list and clear the on-disk cache of embeddings and generated images."""

import click

from m2fpa_bench.cli import output

_BYTES_PER_MEGABYTE = 1e6
_BYTES_PER_GIGABYTE = 1e9


@click.group("cache")
def command() -> None:
    """List or clear the cache of embeddings."""


@command.command("list")
def list_entries() -> None:
    """List the cache entries, the most recently used first."""
    from m2fpa_bench.core.user_directories import get_cache_directory
    from m2fpa_bench.store import cache

    entries = cache.entries()
    for entry in entries:
        output.print_text(f"{entry.size_bytes / _BYTES_PER_MEGABYTE:10,.1f} MB  {entry.description}")
    used_megabytes = sum(entry.size_bytes for entry in entries) / _BYTES_PER_MEGABYTE
    limit_gigabytes = cache.get_size_limit() / _BYTES_PER_GIGABYTE
    output.print_text(f"{used_megabytes:10,.1f} MB of {limit_gigabytes:g} GB, in {get_cache_directory()}")


@command.command("clear")
def clear_entries() -> None:
    """Remove every entry. Weights and results are not touched."""
    from m2fpa_bench.store import cache

    cache.clear()
