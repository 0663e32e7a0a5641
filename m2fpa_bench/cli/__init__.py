"""The `m2fpa-bench` command line, with one module for each command, which `group` loads by its attribute `command`.

A command module only declares options and calls the Python API. It imports that API inside the command function, so
that `--help` does not load numpy, pandas or torch.
"""

from m2fpa_bench.cli.group import main

__all__ = ["main"]
