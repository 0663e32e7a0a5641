"""The options of `evaluate`, declared once with their types, defaults and help.

The command's options and the Python function's signature and docstring are derived from `EvaluateOptions`. To add an
option, add a field. If it affects the result, also add its key to the stored schema, `results.arguments.Arguments`.

`m2fpa-bench --help` imports this module, so it must import nothing but the standard library.
"""

# `_declare_option` returns a `dataclasses.field`, which this rule takes for a shared mutable default.
# ruff: noqa: RUF009

import inspect
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from m2fpa_bench.models.interface import Model
    from m2fpa_bench.models.kinds import Recognizer

_DOCSTRING_WIDTH = 116


@dataclass(frozen=True)
class OptionDeclaration:
    """How one option appears on the command line and in the documentation.

    Attributes:
        default: Its default value.
        help: Its description.
        python_help: A further description that applies only to the Python function.
        value_type: The type to which the command line converts each value. `bool` makes it a flag.
        flag: Its name on the command line without the dashes, if that is not the field's name.
        metavar: The placeholder for its value in `--help`.
        is_positional: Whether the command line takes it without a flag.
        is_repeatable: Whether the command line takes it several times.
        choices: The values that the command line allows, if they are fixed.
        minimum: The lowest integer that the command line allows.
    """

    default: Any
    help: str
    python_help: str = ""
    value_type: type = str
    flag: str | None = None
    metavar: str | None = None
    is_positional: bool = False
    is_repeatable: bool = False
    choices: Sequence[str] = ()
    minimum: int | None = None

    def get_flag(self, field_name: str) -> str:
        """Return the option's name on the command line without the leading dashes, such as `gallery-light`."""
        return self.flag or field_name.replace("_", "-")


def _declare_option(default: Any, help: str, **attributes: Any) -> Any:
    """Return a dataclass field that carries an `OptionDeclaration` with these arguments."""
    return field(default=default, metadata={OptionDeclaration: OptionDeclaration(default, help, **attributes)})


@dataclass(frozen=True)
class EvaluateOptions:
    """The arguments of one call of `evaluate`, before validation."""

    prepared: str | Path = _declare_option(
        "prepared", "The directory that `prepare` wrote.", value_type=Path, is_positional=True
    )
    out: str | Path = _declare_option("results", "The output directory.", value_type=Path)
    _: KW_ONLY
    model: "str | Path | Model | None" = _declare_option(
        None,
        "The frontalizer, or a directory of its outputs. For head pose, the estimator.",
        python_help="It may also be a `Frontalizer` or a `PoseEstimator`.",
    )
    recognizers: "Sequence[str | Path | Recognizer]" = _declare_option(
        (),
        "lightcnn29v2, ir50, irse50, sface, insightface=FILE, or your own; may be repeated. "
        "The default is the protocol's.",
        python_help="Each may also be a `Recognizer`.",
        flag="recognizer",
        metavar="NAME[=FILE]",
        is_repeatable=True,
    )
    task: str | None = _declare_option(
        None,
        "enrolment (several gallery views), head-pose, rotation (generate other poses), or package.module:Task. "
        "The default is the protocol's task, usually identification or verification.",
        metavar="NAME",
    )
    protocol: str | Path | None = _declare_option(
        None,
        "The protocol, which selects the gallery and the probes. The default is the dataset's.",
        metavar="NAME|FILE",
    )
    split: str = _declare_option(
        "test", "validation scores the subjects that the model's training run held out.", choices=("test", "validation")
    )
    sample: int | None = _declare_option(
        None,
        "Score only a fixed sample of N probes of each pose. The result is marked as a subset.",
        minimum=1,
        metavar="N",
    )
    seed: int = _declare_option(
        0, "The seed of random degradations, and of a frontalizer that draws random numbers.", value_type=int
    )
    pitches: Sequence[float | str] = _declare_option(
        (),
        "Score this pitch only; may be repeated. The default is all.",
        flag="pitch",
        metavar="DEGREES",
        is_repeatable=True,
    )
    gallery_light: str | None = _declare_option(
        None, "Take the gallery images under this light, in place of the protocol's.", metavar="LIGHT"
    )
    real_gallery: bool = _declare_option(
        False,
        "Also score frontalized probes against the original gallery, under the name generated-probe. "
        "The other scorings of a frontalizer use the frontalized gallery.",
        value_type=bool,
    )
    ranks: Sequence[int] = _declare_option(
        (1, 5, 10), "Report the Rank-k identification rate for this k.", flag="rank", minimum=1, is_repeatable=True
    )
    fars: Sequence[float] = _declare_option(
        (1e-2, 1e-3, 1e-4),
        "Report verification at this false accept rate (FAR).",
        value_type=float,
        flag="far",
        is_repeatable=True,
    )
    fpirs: Sequence[float] = _declare_option(
        (0.1, 0.01),
        "Report the FNIR at this false positive identification rate (FPIR).",
        value_type=float,
        flag="fpir",
        is_repeatable=True,
    )
    threshold: float | str | Sequence[float | str] | Mapping[str, float] | None = _declare_option(
        None,
        "Report the error rates at this cosine similarity, for every recognizer or for one.",
        python_help="It may also be a mapping from recognizer names to thresholds.",
        metavar="[NAME=]T",
        is_repeatable=True,
    )
    threshold_from: str | Path | None = _declare_option(
        None, "Report the error rates at the thresholds of this other result.", value_type=Path, metavar="RESULTS"
    )
    degrade: str | Sequence[str] = _declare_option(
        (),
        "Score the probes again under resolution, blur, motion, jpeg, noise, dark, mask, sunglasses or all; "
        "may be repeated.",
        python_help="Levels are written as in `blur=1,2`.",
        metavar="NAME[=LEVEL,...]",
        is_repeatable=True,
    )
    quality: str | Sequence[str] = _declare_option(
        (),
        "Add an error-versus-discard curve for this column of the dataset, in which higher is better unless you add "
        "=lower; may be repeated.",
        metavar="COLUMN[=lower]",
        is_repeatable=True,
    )
    template: str = _declare_option(
        "max",
        "Score a subject with several gallery images by their highest score (max) or their mean embedding (mean).",
        choices=("max", "mean"),
    )
    perceptual: Sequence[str] = _declare_option(
        (), "Also report lpips or fid; may be repeated.", metavar="NAME[=FILE]", is_repeatable=True
    )
    faces: bool | None = _declare_option(
        None, "Show faces in the report. By default only synthetic ones and Pointing'04's are shown.", value_type=bool
    )
    allow_code: bool = _declare_option(
        False, "Load files that can execute or import code, such as .pt2 files.", value_type=bool
    )
    device: str | None = _declare_option(
        None, "The device on which the models run. The default is the fastest one available.", metavar="cpu|cuda[:N]"
    )
    precision: str | None = _declare_option(
        None, "float32, float16 or bfloat16. The default is float16 on a GPU, else float32.", metavar="TYPE"
    )
    compile: bool | None = _declare_option(
        None,
        "Use torch.compile, or compile nothing. With neither, a GPU builds only our fused Triton kernel, "
        "from 20,000 images.",
        value_type=bool,
    )
    batch_size: int | None = _declare_option(
        None, "The number of images in a batch. The default depends on the device and the models.", minimum=1
    )
    workers: int | None = _declare_option(
        None, "The number of threads, by default one per core. More can help on a slow disk.", minimum=1
    )


def get_option_declarations() -> dict[str, OptionDeclaration]:
    """Return the declaration of each field of `EvaluateOptions` by its name, in order."""
    return {option.name: option.metadata[OptionDeclaration] for option in fields(EvaluateOptions)}


def _format_args_section() -> str:
    """Return the `Args` section of a Google-style docstring that describes every option."""
    lines = ["Args:"]
    for name, declaration in get_option_declarations().items():
        description = f"{name}: {declaration.help} {declaration.python_help}"
        lines += textwrap.wrap(description, _DOCSTRING_WIDTH, initial_indent=" " * 4, subsequent_indent=" " * 8)
    return "\n".join(lines)


def expand_options[**Parameters](
    create_options: Callable[Parameters, EvaluateOptions],
) -> Callable[[Callable[[EvaluateOptions], Path]], Callable[Parameters, Path]]:
    """Return a decorator that makes a function of one `EvaluateOptions` take that class's fields as its parameters.

    Type checkers, `inspect.signature` and `help` all see each option with its type and default.

    Args:
        create_options: The class `EvaluateOptions`. Passing it lets type checkers infer the parameters.
    """

    def decorate_function(function: Callable[[EvaluateOptions], Path]) -> Callable[Parameters, Path]:
        @wraps(function)
        def call_function(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Path:
            return function(create_options(*args, **kwargs))

        signature = inspect.signature(create_options).replace(return_annotation=Path)
        call_function.__signature__ = signature  # type: ignore[attr-defined]
        call_function.__doc__ = f"{inspect.getdoc(function)}\n\n{_format_args_section()}"
        return call_function

    return decorate_function
