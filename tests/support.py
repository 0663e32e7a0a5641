"""Helpers that several test modules share: running commands, small models, and generated input files."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from m2fpa_bench.cli import main
from m2fpa_bench.core.image_arrays import encode_image
from m2fpa_bench.models import Frontalizer, Recognizer
from m2fpa_bench.results.record import EvaluationSettings

REPOSITORY_ROOT = Path(__file__).parent.parent

# `prepare` options for synthetic faces, which come with their landmarks and masks.
GIVEN_LANDMARKS_OPTIONS = ("--landmarks", "given", "--parser", "given", "--size", "64")
# `prepare` options for images without a face: each whole image becomes the crop.
UNALIGNED_OPTIONS = ("--landmarks", "none", "--parser", "none", "--size", "64")
COARSE_RECOGNIZER_OPTIONS = ("--recognizer", "tests.support:create_coarse_recognizer")
# `train` options for the reference GAN: with all of its losses, and as small as it can be.
SMALL_TRAINING_OPTIONS = ("--preset", "small", "--identity", "demo-lightcnn", "--batch-size", "4")
MINIMAL_TRAINING_OPTIONS = (
    *("--preset", "small", "--batch-size", "2"),
    *("--without", "ip", "--without", "adv2"),
    *("--set", "width=2", "--set", "critic_width=1"),
)
EVALUATION_SETTINGS = EvaluationSettings(
    ranks=[1, 3], fars=[0.05, 1e-6], pitches=[], faces=None, gallery_light=None, device="cpu", precision="float32"
)

_COARSE_GRID_SIZE = 8
_HARD_LINKS_PER_FILE = 1000


def _invoke_command(arguments):
    return CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)


def run_command(*arguments):
    """Run an `m2fpa-bench` command in this process, assert that it succeeds, and return its stdout."""
    result = _invoke_command(arguments)
    assert result.exit_code == 0, result.output
    return result.stdout


def run_failing_command(*arguments):
    """Run a command in this process, assert that it fails without a traceback, and return its stderr."""
    result = _invoke_command(arguments)
    assert result.exit_code != 0, result.output
    return result.stderr


def build_command_line(*arguments, ranks=1, module="m2fpa_bench"):
    """Return the argv that runs `module`, under torchrun on the loopback interface if `ranks` is more than 1."""
    command_line = [sys.executable]
    if ranks > 1:
        command_line += ["-m", "torch.distributed.run", "--nproc-per-node", ranks, "--rdzv-backend", "c10d"]
        command_line += ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    command_line += ["-m", module, *arguments]
    return [str(argument) for argument in command_line]


def build_environment(**variables):
    """Return the environment of a subprocess that can import `tests`, with `variables` added."""
    defaults = {"PYTHONPATH": str(REPOSITORY_ROOT), "GLOO_SOCKET_IFNAME": "lo"}
    return os.environ | defaults | {name: str(value) for name, value in variables.items()}


def spawn_command(*arguments, ranks=1, module="m2fpa_bench", env=None, **subprocess_options):
    """Run a command in a new process, and return the `CompletedProcess` with its output as text."""
    return subprocess.run(
        build_command_line(*arguments, ranks=ranks, module=module),
        capture_output=True,
        text=True,
        timeout=600,
        env=env or build_environment(),
        **subprocess_options,
    )


def compute_coarse_embeddings(images):
    """Embed (N, C, H, W) images as their mean-centred 8x8 thumbnails."""
    image_count, _, height, width = images.shape
    cell_height = height // _COARSE_GRID_SIZE
    cell_width = width // _COARSE_GRID_SIZE
    cells = images.reshape(image_count, -1, _COARSE_GRID_SIZE, cell_height, _COARSE_GRID_SIZE, cell_width)
    thumbnails = cells.mean(axis=(3, 5)).reshape(image_count, -1)
    return thumbnails - thumbnails.mean(axis=1, keepdims=True)


def create_coarse_recognizer():
    """Create a recognizer that needs no weights."""
    return Recognizer("coarse", compute_coarse_embeddings, size=64, channels="rgb", range=(0, 1), crop="frame")


def create_frontalizer(function, **declaration):
    """Wrap `function` as a 64-pixel RGB frontalizer named "mine", with any part of that `declaration` replaced."""
    defaults = {"size": 64, "channels": "rgb", "range": (0, 1)}
    return Frontalizer("mine", function, **defaults | declaration)


def write_random_image(path, seed, side=64, visit=0):
    """Write a smooth random image and return it as RGB.

    Images with the same `seed` stand for one subject. Another `visit` gives a similar image that is not a copy.
    """
    cells = np.random.default_rng(seed).integers(0, 256, (6, 6, 3), np.uint8)
    cells[2, 2] += 64 * visit
    image = cv2.resize(cells, (side, side))
    _, encoded = cv2.imencode(path.suffix.lower(), image[..., ::-1])
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encoded.tobytes())
    return image


def write_image(path, image):
    """Write an RGB image in the format of `path`'s suffix."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encode_image(image, path.suffix))


def write_subjects_csv(directory, subjects=("ann", "bob", "cy"), probes=2):
    """Write a gallery image and `probes` copies of it for each subject, and return the path of their CSV."""
    rows = []
    for subject_index, subject in enumerate(subjects):
        for image_index in range(probes + 1):
            file_name = f"p{subject_index}-{image_index}.png"
            write_random_image(directory / file_name, seed=subject_index)
            role = "probe" if image_index else "gallery"
            rows.append({"path": file_name, "subject": subject, "role": role, "yaw": 30 * image_index})
    csv_path = directory / "people.csv"
    pd.DataFrame(rows).to_csv(csv_path, index=False)
    return csv_path


def create_empty_files(root, paths):
    """Create an empty file at each of `paths` below `root`. Most are hard links, which are much faster to create."""
    for directory in {path.rpartition("/")[0] for path in paths}:
        (root / directory).mkdir(parents=True, exist_ok=True)
    for index, path in enumerate(paths):
        link_target_index = index - index % _HARD_LINKS_PER_FILE
        if index == link_target_index:
            (root / path).touch()
        else:
            os.link(f"{root}/{paths[link_target_index]}", f"{root}/{path}")
    return root


def prepare_with_embeddings(table, **embeddings_by_name):
    """Prepare a tiny image for each row of `table`, and write each (rows, D) array as NAME.npz, without NaN rows."""
    table = table.assign(path=[f"{index}.png" for index in range(len(table))])
    for seed, path in enumerate(table.path):
        write_random_image(Path(path), seed, side=16)
    table.to_csv("set.csv", index=False)
    run_command("prepare", "set.csv", *UNALIGNED_OPTIONS)
    for name, embeddings in embeddings_by_name.items():
        has_embedding = ~np.isnan(embeddings).any(axis=1)
        np.savez(f"{name}.npz", names=list(table.path[has_embedding]), embeddings=embeddings[has_embedding])


def collapse_whitespace(text):
    """Replace each run of whitespace with one space, which undoes the terminal's line wrapping."""
    return " ".join(text.split())


def require_program(name):
    """Return a program's path, or skip the test. CI installs every program, so there a missing one fails."""
    program_path = shutil.which(name)
    if not program_path and not os.environ.get("M2FPA_BENCH_REQUIRE_TOOLS"):
        pytest.skip(f"{name} is not on the PATH")
    assert program_path, f"{name} is not installed"
    return program_path


def compile_latex(directory, layout="onecolumn"):
    """Compile a document with every .tex table in `directory`, assert that this succeeds, and return the log."""
    tables = "".join(path.read_text() + r"\clearpage" for path in sorted(Path(directory).glob("*.tex")))
    preamble = rf"\documentclass[{layout}]" + r"{article}\usepackage{booktabs}"
    Path("all.tex").write_text(preamble + r"\begin{document}" + tables + r"\end{document}")
    process = subprocess.run(
        [require_program("pdflatex"), "-halt-on-error", "-interaction=nonstopmode", "all.tex"], capture_output=True
    )
    assert process.returncode == 0, process.stdout
    return process.stdout.decode(errors="replace")


def read_rank1_csv(results_directory):
    return pd.read_csv(Path(results_directory) / "rank1.csv")


def read_directory_contents(directory):
    """Return the bytes of every file below `directory`, by relative path."""
    return {path.relative_to(directory): path.read_bytes() for path in sorted(directory.rglob("*")) if path.is_file()}
