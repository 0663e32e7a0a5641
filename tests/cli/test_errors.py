"""Commands report invalid input and system errors as messages, and lose no data."""

import errno
import os
import resource
import struct
import subprocess
import sys
import zlib
from functools import partial
from pathlib import Path

import pytest
import torch

from m2fpa_bench.core import limits
from m2fpa_bench.core.files import lock_output_directory
from tests.support import (
    COARSE_RECOGNIZER_OPTIONS,
    GIVEN_LANDMARKS_OPTIONS,
    SMALL_TRAINING_OPTIONS,
    UNALIGNED_OPTIONS,
    collapse_whitespace,
    read_directory_contents,
    run_command,
    run_failing_command,
    spawn_command,
    write_subjects_csv,
)

WRITING_COMMANDS = ["prepare", "evaluate", "train"]
MEMORY_LIMIT_BYTES = 2_000_000_000

requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_DATA limits all memory only on Linux")


@pytest.fixture
def arguments_by_command(release, prepared):
    return {
        "prepare": ("prepare", release, *GIVEN_LANDMARKS_OPTIONS),
        "evaluate": ("evaluate", prepared, *COARSE_RECOGNIZER_OPTIONS),
        "train": ("train", prepared, "--steps", 1, *SMALL_TRAINING_OPTIONS),
    }


def spawn_with_resource_limit(arguments, resource_kind, limit):
    process = spawn_command(*arguments, preexec_fn=partial(resource.setrlimit, resource_kind, (limit, limit)))
    assert "Traceback" not in process.stderr, process.stderr
    return process


def spawn_with_memory_limit(*arguments):
    process = spawn_with_resource_limit(arguments, resource.RLIMIT_DATA, MEMORY_LIMIT_BYTES)
    return collapse_whitespace(process.stdout + process.stderr)


def test_missing_libgl_error_names_packages(tmp_path):
    (tmp_path / "cv2.py").write_text("raise ImportError('libGL.so.1: cannot open shared object file')")
    process = spawn_command("prepare", ".")
    assert "apt-get install libgl1" in process.stderr
    assert "Traceback" not in process.stderr, process.stderr


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["prepare"], "M2FPA_ROOT"),
        (["prepare", "absent"], "does not exist"),
        (["prepare", "."], "holds no images"),
        (["evaluate"], "m2fpa-bench prepare DATA"),
        (["compare", "."], "not a result"),
        (["synth", "x", "--light", "disco"], "aheadabove"),
    ],
)
def test_invalid_arguments_error_names_cause(arguments, expected):
    assert expected in run_failing_command(*arguments)


@pytest.mark.parametrize("command_name", ["evaluate", "export", "frontalize", "pose"])
def test_model_option_rejects_second_value(command_name):
    message = run_failing_command(command_name, ".", "--model", "a.pt", "--model", "b.pt", "--out", "out")
    expected_remedy = "then `compare`" if command_name == "evaluate" else "Give one"
    assert expected_remedy in message


@pytest.mark.parametrize("command_name", WRITING_COMMANDS)
def test_locked_output_directory_is_rejected(arguments_by_command, command_name):
    with lock_output_directory(Path("busy")):
        assert "Another run is writing" in run_failing_command(*arguments_by_command[command_name], "--out", "busy")


@pytest.mark.parametrize("command_name", WRITING_COMMANDS)
def test_failed_write_is_reported_and_next_run_succeeds(arguments_by_command, command_name):
    """A limit on the file size makes a write fail midway, as a full disk does."""
    arguments = (*arguments_by_command[command_name], "--out", "out")
    max_file_bytes = 200_000 if command_name == "train" else 9000
    process = spawn_with_resource_limit(arguments, resource.RLIMIT_FSIZE, max_file_bytes)
    assert process.returncode == 1
    assert "File too large" in process.stderr
    assert not list(Path("out").rglob(".partial*"))
    run_command(*arguments)


def test_full_disk_error_names_remedy(release, monkeypatch):
    def raise_disk_full(_descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    assert "Free some space" in run_failing_command("prepare", release, *GIVEN_LANDMARKS_OPTIONS)


def test_prepare_leaves_read_only_dataset_unchanged(release_copy):
    expected = read_directory_contents(release_copy)
    subprocess.run(["chmod", "-R", "a-w", release_copy], check=True)
    try:
        run_command("prepare", release_copy, *GIVEN_LANDMARKS_OPTIONS)
    finally:
        subprocess.run(["chmod", "-R", "u+w", release_copy], check=True)
    assert read_directory_contents(release_copy) == expected


@pytest.mark.slow
@requires_linux
def test_oversized_image_is_rejected_within_memory_limit(tmp_path):
    csv_path = write_subjects_csv(tmp_path / "in")
    image_path = tmp_path / "in/p0-1.png"
    png_bytes = bytearray(image_path.read_bytes())
    png_bytes[16:24] = struct.pack(">II", 11_000, 11_000)  # The width and height in the IHDR chunk.
    png_bytes[29:33] = struct.pack(">I", zlib.crc32(png_bytes[12:29]))  # That chunk's checksum.
    image_path.write_bytes(png_bytes)
    assert "100,000,000 pixels" in spawn_with_memory_limit("prepare", csv_path, *UNALIGNED_OPTIONS)


@pytest.mark.slow
@requires_linux
def test_long_csv_line_is_rejected_within_memory_limit():
    Path("long.csv").write_text("path,subject\n" + "x" * (limits.MAX_LINE_LENGTH + 1))
    assert "line 2: longer than the limit" in spawn_with_memory_limit("inspect", "long.csv")


@pytest.mark.slow
@requires_linux
def test_long_csv_file_is_rejected_within_memory_limit():
    Path("many.csv").write_text("path,subject\n" + "a,b\n" * limits.MAX_ROWS)
    assert "5,000,000 lines" in spawn_with_memory_limit("inspect", "many.csv")


@pytest.mark.slow
@requires_linux
@pytest.mark.parametrize(
    "pickle_bytes",
    [b"\x80\x04\x8e" + struct.pack("<Q", 2**40) + b"x.", b"\x80\x02]r\xff\xff\xff\x7f."],
    ids=["terabyte-string", "huge-memo-index"],
)
def test_oversized_pack_is_rejected_within_memory_limit(pickle_bytes):
    Path("a.bin").write_bytes(pickle_bytes)
    assert "is not a pack" in spawn_with_memory_limit("inspect", "a.bin")


@pytest.mark.slow
@requires_linux
@pytest.mark.parametrize(
    ("replaced_keys", "expected"),
    [
        ({"arguments": {"size": 2**20, "width": 16}}, "limit"),
        ({"arguments": {"size": 64, "width": 2**16}}, "another shape"),
        ({"state_dict": {"a": torch.zeros(1).expand(2**20, 2**20)}}, "limit"),
    ],
)
def test_oversized_checkpoint_is_rejected_within_memory_limit(prepared, checkpoint, replaced_keys, expected):
    torch.save(torch.load(checkpoint) | replaced_keys, "big.pt")
    assert expected in spawn_with_memory_limit("evaluate", prepared, *COARSE_RECOGNIZER_OPTIONS, "--model", "big.pt")
