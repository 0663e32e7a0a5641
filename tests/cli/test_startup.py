"""What a new process imports, and how it behaves in a shell."""

import os
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support import GIVEN_LANDMARKS_OPTIONS, build_command_line, build_environment, run_command, spawn_command

MAX_TERMINAL_LINE_COUNT = 60


def list_imported_modules(*arguments):
    process = spawn_command(*arguments, env=build_environment(PYTHONPROFILEIMPORTTIME=1))
    assert process.returncode == 0, process.stderr
    return {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}


def test_help_imports_no_heavy_library():
    assert not list_imported_modules("--help") & {"numpy", "pandas", "pydantic", "torch"}


def test_prepare_does_not_import_torch(release):
    assert "torch" not in list_imported_modules("prepare", release, *GIVEN_LANDMARKS_OPTIONS, "--device", "cpu")


def test_repeated_evaluate_imports_only_what_it_needs(prepared):
    arguments = ("evaluate", prepared, "--recognizer", "demo-ir", "--device", "cpu")
    run_command(*arguments)
    assert not list_imported_modules(*arguments) & {"pandas", "torch"}
    assert "torch" not in list_imported_modules(*arguments, "--out", "from-cache")


def test_shell_completion_lists_options():
    environment = build_environment(
        _M2FPA_BENCH_COMPLETE="bash_complete", COMP_WORDS="m2fpa-bench prepare --pa", COMP_CWORD=2
    )
    assert "--parser" in spawn_command(env=environment).stdout


def test_evaluate_prints_summary_to_terminal_and_all_tables_to_pipe(prepared):
    recognizers = ("--recognizer", "demo-ir", "--recognizer", "demo-lightcnn")
    arguments = ("evaluate", prepared, "--model", "demo-frontalizer", *recognizers)
    piped_output = run_command(*arguments)
    assert "tables.txt" not in piped_output
    assert piped_output.count("\n") > MAX_TERMINAL_LINE_COUNT

    reader_descriptor, terminal_descriptor = os.openpty()
    subprocess.run(build_command_line(*arguments), stdout=terminal_descriptor, env=build_environment(), check=True)
    terminal_output = os.read(reader_descriptor, 20_000).decode()
    os.close(reader_descriptor)
    os.close(terminal_descriptor)
    assert terminal_output.count("\n") <= MAX_TERMINAL_LINE_COUNT
    for expected in ("results/tables.txt", "threshold", "Rank-1"):
        assert expected in terminal_output


@pytest.mark.slow
def test_gpu_benchmark_runs_without_optional_libraries():
    """A GPU machine may lack these. `make gpu-wheels` supplies pydantic and matplotlib, which every result needs."""
    for module_name in ("pooch", "ncnn", "facexlib", "face_alignment", "safetensors"):
        Path(f"{module_name}.py").write_text("raise ImportError")
    process = spawn_command("--trial", module="benchmarks.gpu")
    assert process.returncode == 0, process.stdout + process.stderr
    assert process.stdout.count("ok ") == (16 if find_spec("triton") else 13)
    assert "genuine in float16 against the CPU" in process.stdout
    assert "float16 against the CPU: 0 " not in process.stdout
