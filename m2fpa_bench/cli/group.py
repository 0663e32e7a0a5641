"""The root command group: it finds each subcommand, and sets up logging, signals and error reporting around it."""

import atexit
import gc
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.metadata import entry_points
from typing import Any, override

import click

from m2fpa_bench import __version__
from m2fpa_bench.cli.errors import convert_expected_errors
from m2fpa_bench.cli.signals import handle_sigterm_as_interrupt
from m2fpa_bench.core.errors import UserError
from m2fpa_bench.core.logging import PACKAGE_LOGGER

# Plugin commands, such as `train`, come from this entry point group. `--help` lists commands in workflow order.
_PLUGIN_ENTRY_POINT_GROUP = "m2fpa_bench.commands"
_COMMANDS_BEFORE_PLUGINS = ("demo", "inspect", "prepare")
_COMMANDS_AFTER_PLUGINS = (
    "evaluate",
    "frontalize",
    "pose",
    "compare",
    "verify",
    "report",
    "sheets",
    "export",
    "check-model",
    "synth",
    "profiles",
    "weights",
    "cache",
)
# The garbage collector's threshold for its oldest generation. Python's default is 10.
_FULL_COLLECTION_THRESHOLD = 300


@contextmanager
def _configure_logging(debug: bool, quiet: bool) -> Iterator[None]:
    """Set the package's log level for one command. At the debug level, log the traceback of whatever ends it."""
    previous_level = PACKAGE_LOGGER.level
    if debug:
        PACKAGE_LOGGER.setLevel(logging.DEBUG)
    elif quiet:
        PACKAGE_LOGGER.setLevel(logging.WARNING)
    try:
        yield
    except (UserError, OSError, MemoryError, ImportError, KeyboardInterrupt) as error:
        if debug:  # Most messages replace a library's exception, which `raise ... from None` hides.
            error.__suppress_context__ = False
        PACKAGE_LOGGER.debug("The command ended with this exception:", exc_info=True)
        raise
    finally:
        PACKAGE_LOGGER.setLevel(previous_level)


class _LazyCommandGroup(click.Group):
    """A group that imports a subcommand's module only when click asks for that subcommand."""

    @override
    def list_commands(self, ctx: click.Context) -> list[str]:
        # Reverse alphabetical order lists `train` before the other plugin commands.
        plugin_names = sorted(entry_points(group=_PLUGIN_ENTRY_POINT_GROUP).names, reverse=True)
        return [*_COMMANDS_BEFORE_PLUGINS, *plugin_names, *_COMMANDS_AFTER_PLUGINS]

    @override
    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in _COMMANDS_BEFORE_PLUGINS or cmd_name in _COMMANDS_AFTER_PLUGINS:
            module_name = cmd_name.replace("-", "_")
            return import_module(f"m2fpa_bench.cli.{module_name}").command
        for entry_point in entry_points(group=_PLUGIN_ENTRY_POINT_GROUP, name=cmd_name):
            return entry_point.load()
        return None

    @override
    def invoke(self, ctx: click.Context) -> Any:
        with (
            handle_sigterm_as_interrupt(),
            convert_expected_errors(),
            _configure_logging(ctx.params["debug"], ctx.params["quiet"]),
        ):
            return super().invoke(ctx)


def _skip_garbage_collection_at_exit() -> None:
    """Freeze all objects, so that the interpreter's final garbage collection does not traverse them."""
    if "triton" not in sys.modules:  # Its bindings would report each object that was not collected as a leak.
        gc.freeze()


def _configure_process() -> None:
    """Set the process-wide defaults that suit a command, and that the Python API must not impose on its caller."""
    # Full collections traverse all of torch's objects, which costs a second while it loads and another at exit.
    young_threshold, middle_threshold, _ = gc.get_threshold()
    gc.set_threshold(young_threshold, middle_threshold, _FULL_COLLECTION_THRESHOLD)
    atexit.register(_skip_garbage_collection_at_exit)
    # OpenCV logs notices about its inference engines that a user cannot act on.
    os.environ.setdefault("OPENCV_LOG_LEVEL", "ERROR")
    # Arrow's default allocator reserves a gigabyte at once, which counts against a cluster's memory limit.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")


@click.group(cls=_LazyCommandGroup, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(__version__, prog_name="m2fpa-bench")
@click.option("--debug", is_flag=True, help="Show the traceback of an error.")
@click.option("--quiet", is_flag=True, help="Show no progress or status messages. Tables and warnings remain.")
def main(debug: bool, quiet: bool) -> None:
    """Face recognition and frontalization across yaw and pitch.

    Start with `demo`. For real data: `inspect`, `prepare`, then `evaluate`.
    """
    _configure_process()
