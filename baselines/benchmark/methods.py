"""The benchmark's methods, their tasks, and the layout of its output directory.

A GAN has one directory `METHOD/seed-N` for each seed, with its training run in `run`. A method that needs no training
has the one directory `METHOD`. Each of these holds one result for each task, under the task's name: `identification`
scores frontalized faces, and `rotation` scores frontal faces that are turned to other poses.

A method is a model that generates faces. A result is the directory that `evaluate` writes.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from m2fpa_bench.core import weights
from m2fpa_bench.core.errors import validate_choices
from m2fpa_bench.core.logging import get_logger
from m2fpa_bench.results.record import Summary
from m2fpa_bench.training.record import CHECKPOINT_FILE

from ..capg_gan.method import CapgGan
from ..dr_gan.method import DrGan
from ..ff_gan.method import FfGan
from ..gan.method import AdversarialMethod
from ..m2fpa_gan.method import M2fpaGan
from ..morphable.method import WEIGHTS_NAMES
from ..tp_gan.method import TpGan

logger = get_logger(__name__)

IDENTIFICATION_TASK = "identification"
ROTATION_TASK = "rotation"
RUN_DIRECTORY_NAME = "run"

GAN_METHODS: dict[str, type[AdversarialMethod[Any]]] = {
    "dr-gan": DrGan,
    "tp-gan": TpGan,
    "ff-gan": FfGan,
    "capg-gan": CapgGan,
    "m2fpa-gan": M2fpaGan,
}
# The first three warp the face over a 3-D head, and need no training.
FRONTALIZING_METHODS = ("warp3d", "hpen", "ferrari", *GAN_METHODS)
# The methods that can generate a face at any requested pose.
_ROTATING_METHODS = ("render3d", "dr-gan", "capg-gan")
# In the order of the tables.
ALL_METHODS = ("render3d", *FRONTALIZING_METHODS)
# These need the files of the morphable head model and of the face mesh, which the user must fetch.
_METHODS_NEEDING_HEAD_FILES = ("hpen", "ferrari", "ff-gan")


def _parse_method_names(requested: str | Sequence[str]) -> list[str]:
    text = requested if isinstance(requested, str) else " ".join(requested)
    return re.findall(r"[^,;\s]+", text.lower().replace("_", "-"))


def select_methods(requested: str | Sequence[str], available: Sequence[str] = ALL_METHODS) -> list[str]:
    """Return the `requested` methods in the order of `available`, or raise a UserError if one cannot run.

    Args:
        requested: Names in any case, separated by commas, semicolons or spaces. If it is empty, all methods whose
            files are present are selected.
        available: The valid names.
    """
    names = _parse_method_names(requested)
    validate_choices(names, available, "Unknown method")
    if names:
        if set(names) & set(_METHODS_NEEDING_HEAD_FILES):
            # This raises a UserError that lists the missing files.
            weights.locate_all_weights(dict.fromkeys(WEIGHTS_NAMES))
        return [name for name in available if name in names]
    # The state `ok` means that the files are present and valid.
    if all(weights.state(weights_name) == "ok" for weights_name in WEIGHTS_NAMES):
        return list(available)
    omitted_names = ", ".join(name for name in available if name in _METHODS_NEEDING_HEAD_FILES)
    fetch_command = f"m2fpa-bench weights fetch {' '.join(WEIGHTS_NAMES)}"
    logger.warning(f"Left out: {omitted_names}. `{fetch_command}` gets the morphable head's files.")
    return [name for name in available if name not in _METHODS_NEEDING_HEAD_FILES]


def list_method_directories(output_directory: Path, method: str, seed_count: int) -> list[Path]:
    """Return one directory for each seed of a GAN, or the only directory of a method that is not trained."""
    if method in GAN_METHODS:
        return [output_directory / method / f"seed-{seed}" for seed in range(seed_count)]
    return [output_directory / method]


def list_tasks(method: str) -> list[str]:
    """Return the names of the tasks on which `method` is evaluated."""
    tasks = []
    if method in FRONTALIZING_METHODS:
        tasks.append(IDENTIFICATION_TASK)
    if method in _ROTATING_METHODS:
        tasks.append(ROTATION_TASK)
    return tasks


def has_result(method_directory: Path, task: str) -> bool:
    """Return whether `method_directory` holds a finished result of `task`."""
    return (method_directory / task / Summary.FILE).exists()


def format_model_argument(method_directory: Path, method: str) -> str:
    """Return the value of `--model` for `method`: its name and, for a GAN, its checkpoint in `method_directory`."""
    if method in GAN_METHODS:
        return f"{method}={method_directory / RUN_DIRECTORY_NAME / CHECKPOINT_FILE}"
    return method
