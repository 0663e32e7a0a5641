"""The single declaration of the options of `evaluate`, and what is derived from it."""

import inspect
import shlex
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest

from m2fpa_bench.cli.evaluate import command
from m2fpa_bench.core.errors import UserError
from m2fpa_bench.evaluate import evaluate
from m2fpa_bench.evaluate.options import EvaluateOptions
from m2fpa_bench.evaluate.recorded_options import create_arguments, format_command
from m2fpa_bench.results.arguments import Arguments
from tests.support import build_environment, run_failing_command

OPTION_NAMES = [option.name for option in fields(EvaluateOptions)]


def list_imported_modules(code):
    """Run `code` in a new interpreter, and return the names of the modules that it imported."""
    script = f"import sys\n{code}\nprint(*sys.modules)"
    process = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, env=build_environment(), check=True
    )
    return set(process.stdout.split())


def test_evaluate_signature_and_docstring_list_every_option():
    parameters = inspect.signature(evaluate).parameters
    assert list(parameters) == OPTION_NAMES
    assert parameters["ranks"].default == (1, 5, 10)
    assert all(f"\n    {name}: " in evaluate.__doc__ for name in OPTION_NAMES)


def test_stored_arguments_hold_every_option_that_affects_the_result():
    assert set(OPTION_NAMES) - set(Arguments.model_fields) == {"out", "compile", "batch_size", "workers"}


@pytest.mark.parametrize(
    "options",
    [
        EvaluateOptions(),
        EvaluateOptions("my set", recognizers=["a.onnx", "b"], pitches=[-15], threshold={"b": 0.3}, faces=False),
        EvaluateOptions(model="m.pt", real_gallery=True, ranks=[2], fars=[0.5], gallery_light="left", seed=3),
    ],
)
def test_recorded_command_parses_to_the_same_arguments(options):
    arguments = create_arguments(options)
    parameters = command.make_context("evaluate", shlex.split(format_command(arguments))[2:]).params
    del parameters["as_json"]
    assert create_arguments(EvaluateOptions(**parameters)) == arguments


def test_recorded_command_omits_defaults():
    assert format_command(create_arguments(EvaluateOptions(sample=2))) == "m2fpa-bench evaluate prepared --sample 2"


def test_command_module_imports_neither_numpy_nor_pydantic():
    assert not list_imported_modules("import m2fpa_bench.cli.evaluate") & {"numpy", "pydantic"}


def test_repeated_evaluation_imports_neither_pandas_nor_torch(prepared):
    evaluate(prepared, recognizers=["demo-ir"], sample=1, device="cpu")
    code = "from m2fpa_bench.evaluate import evaluate\n"
    code += f"evaluate({str(prepared)!r}, recognizers=['demo-ir'], sample=1, device='cpu')"
    assert not list_imported_modules(code) & {"pandas", "torch"}


@pytest.mark.parametrize(
    ("options", "message"),
    [({"ranks": [0]}, "--rank .* got 0"), ({"fars": [2]}, "--far .* got 2"), ({"fpirs": [0]}, "--fpir .* got 0")],
)
def test_evaluate_rejects_operating_point_out_of_range(prepared, options, message):
    with pytest.raises(UserError, match=message):
        evaluate(prepared, **options)


@pytest.mark.parametrize(
    "arguments",
    [
        "evaluate {} --batch-size",
        "evaluate {} --seed",
        "export {} --out output --seed",
        "demo --out output --seed",
        "synth output --seed",
        "reproduce benchmark --out output --scale ci --batch-size",
        "reproduce table4 --out output --scale ci --batch-size",
        "reproduce table4 --out output --scale ci --seed",
    ],
)
def test_commands_reject_huge_seed_or_batch_size(prepared, arguments):
    *command_words, option = arguments.format(prepared).split()
    assert option.strip("-").replace("-", " ") in run_failing_command(*command_words, option, 2**64)
    assert not Path("output").exists()
