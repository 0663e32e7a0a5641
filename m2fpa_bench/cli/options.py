"""The click arguments and options that several commands share.

Each lower-case name is a decorator for a command function. The parameter that it fills has the name of the keyword
in the Python API, so a command passes its options on as `**arguments`.

Terms in the help texts: a *prepared* set is the directory of aligned faces that `prepare` writes. The *gallery* is the
enrolled images, and *probes* are the queries. A *track* is several images of one face that are scored as one probe. The
layout `folders` has one directory for each subject, `own` is a CSV file that lists the user's images, and a `pack` is a
`.bin` file of aligned verification pairs. `given` means that the data supplies the landmarks or masks, and `aligned112`
that the images are already 112x112 crops.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

PATH = click.Path(path_type=Path)
POSITIVE_INTEGER = click.IntRange(min=1)


def _require_data_path(context: click.Context, _parameter: click.Parameter, path: Path | None) -> Path:
    is_completing = context.resilient_parsing  # Shell completion parses an unfinished command line.
    if path is None and not is_completing:
        raise click.UsageError("DATA is missing. Give the dataset's directory, or set M2FPA_ROOT.")
    return path or Path()


def _require_single_model(context: click.Context, _parameter: click.Parameter, models: tuple[str, ...]) -> str | None:
    if len(models) <= 1:
        return models[0] if models else None
    if context.info_name == "evaluate":
        remedy = "Run one `evaluate` for each, with its own --out, and then `compare`."
    else:
        remedy = "Give one."
    raise click.UsageError(f"--model was given {len(models)} times. {remedy}")


def create_model_option(help: str, default: str | None = None, required: bool = False) -> Callable[..., Any]:
    """Create a `--model` option that rejects a second value, where click would silently keep only the last."""
    default_or_required: dict[str, Any] = {"default": [default]} if default else {"required": required}
    return click.option(
        "--model", multiple=True, callback=_require_single_model, metavar="NAME|FILE", help=help, **default_or_required
    )


def create_out_option(default: str | None, help: str = "The output directory.") -> Callable[..., Any]:
    """Create an `--out` option, which is required if `default` is None."""
    default_or_required: dict[str, Any] = {"default": default} if default else {"required": True}
    return click.option("--out", type=PATH, help=help, **default_or_required)


data_argument = click.argument("data", type=PATH, envvar="M2FPA_ROOT", required=False, callback=_require_data_path)
prepared_argument = click.argument("prepared", type=PATH, default="prepared")
images_argument = click.argument("images", nargs=-1, required=True, type=PATH, metavar="IMAGE_OR_DIR...")

dataset = click.option(
    "--dataset",
    metavar="NAME",
    help="m2fpa, pointing04, london, multipie, caspeal, lfw, cfp, aflw2000, 300w-lp, folders, own or pack. "
    "By default it is detected from the layout.",
)
lists = click.option(
    "--lists", type=PATH, metavar="DIR", help="The directory of the dataset's official lists, if it is outside DATA."
)
protocol = click.option(
    "--protocol", metavar="NAME|FILE", help="The gallery/probe protocol. The default is the dataset's."
)
pitch = click.option(
    "--pitch", "pitches", multiple=True, metavar="DEGREES", help="Keep this pitch only; may be repeated."
)
sample = click.option(
    "--sample", type=POSITIVE_INTEGER, metavar="N", help="Keep a fixed sample of N probes for each pose."
)
degrade = click.option(
    "--degrade",
    multiple=True,
    metavar="NAME[=LEVEL,...]",
    help="Also use degraded probes: resolution, blur, motion, jpeg, noise, dark, mask, sunglasses or all; "
    "may be repeated.",
)
tracks = click.option(
    "--tracks", is_flag=True, help="Treat each subdirectory of a subject's directory as one track of still images."
)
size = click.option("--size", default=128, help="The side of the aligned crops in pixels: 64, 128, 256 or 512.")
dataset_landmarks = click.option(
    "--landmarks",
    metavar="NAME[=FILE]",
    help="The landmark source: yunet, retinaface, fan, given, aligned112 or none. "
    "The default is yunet, unless DATA is a pack or a CSV with landmarks.",
)
image_landmarks = click.option(
    "--landmarks",
    default="yunet",
    metavar="NAME[=FILE]",
    help="The landmark source: yunet, retinaface, fan, aligned112 or none.",
)
parser = click.option(
    "--parser",
    default="bisenet",
    metavar="NAME[=FILE]",
    help="The face parser that makes masks for training: bisenet, landmarks, given or none.",
)
device = click.option("--device", metavar="cpu|cuda[:N]", help="The default is a GPU if there is one, else the CPU.")
workers = click.option(
    "--workers", type=POSITIVE_INTEGER, help="The number of workers. The default is one for each CPU core."
)
allow_code = click.option(
    "--allow-code", is_flag=True, help="Load files that can execute or import code, such as .pt2 files."
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of tables.")
recognizers = click.option(
    "--recognizer",
    "recognizers",
    multiple=True,
    metavar="NAME[=FILE]",
    help="lightcnn29v2, ir50, irse50, sface, insightface=FILE, or your own; may be repeated. "
    "The default is the protocol's.",
)
