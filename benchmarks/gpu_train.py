"""`make gpu-train`: train each GAN's `paper` preset at full width for a given time, and keep its curves and faces.

Without `--prepared`, a directory of aligned crops that `prepare` wrote, it renders synthetic subjects and needs no
data. `--trial` runs two steps of narrow networks on the CPU, which tests this script and measures nothing.
"""

import time
from pathlib import Path
from typing import Any

import click

from m2fpa_bench.baselines.benchmark.methods import GAN_METHODS, select_methods
from m2fpa_bench.baselines.time_estimate import measure_step_seconds
from m2fpa_bench.baselines.train import train
from m2fpa_bench.core.errors import UserError
from m2fpa_bench.evaluate import evaluate
from m2fpa_bench.metrics.image_quality import SHARPNESS, SSIM
from m2fpa_bench.metrics.ranks import RANK1
from m2fpa_bench.prepare import prepare
from m2fpa_bench.results import load
from m2fpa_bench.synthetic.release import synth
from m2fpa_bench.training.data import DatasetPart
from m2fpa_bench.training.engine import create_training_engine
from m2fpa_bench.training.record import RunRecord
from m2fpa_bench.training.setup import TrainingSetup

_RENDER_SEED = 9
_TRIAL_SETTINGS = {"width": 4, "critic_width": 4, "batch": 2, "steps": 2}
# Compiling takes up to two minutes, which a shorter run does not gain back.
_MIN_MINUTES_TO_COMPILE = 10
_TABLE_HEADER = (
    "| Method | Steps | Images | Whole run (s) | Original Rank-1 | Generated Rank-1 | SSIM | Sharpness |\n"
    "|:--|--:|--:|--:|--:|--:|--:|--:|"
)


def render_dataset(output_directory: Path, is_trial: bool) -> Path:
    """Render subjects at pitch 0, prepare them at the paper's 128 pixels, and return the prepared set's directory."""
    release_directory = output_directory / "faces"
    synth(
        release_directory,
        subjects=4 if is_trial else 440,
        test_subjects=2 if is_trial else 40,
        seed=_RENDER_SEED,
        size=80 if is_trial else 160,
        scenes=1 if is_trial else 2,
        pitches=[0.0],
    )
    size = 64 if is_trial else 128
    return prepare(release_directory, output_directory / "prepared", size=size, landmarks="given", parser="given")


def estimate_step_count(
    method: str, prepared: Path, options: dict[str, Any], minutes: float, should_compile: bool
) -> int:
    """Time the main phase of `method` on the GPU, and return the number of steps that fill `minutes`."""
    engine = create_training_engine("cuda", compile=should_compile)
    setup = TrainingSetup(
        [DatasetPart(prepared)], engine, options=options | {"settings": GAN_METHODS[method].main_phase_settings}
    )
    return max(1, round(60 * minutes / measure_step_seconds(GAN_METHODS[method](setup))))


def format_table_row(method: str, run_directory: Path, result_directory: Path, seconds: float) -> str:
    """Return the Markdown row of a finished run and its result."""
    settings = RunRecord.read(run_directory).settings
    result = load(result_directory)
    rank1 = result.metric(RANK1.name).set_index("scoring").value
    ssim = result.metric(SSIM.name).set_index("scoring").value
    sharpness = result.metric(SHARPNESS.name).set_index("scoring").value
    cells = [method, f"{settings['steps']:,}", f"{settings['steps'] * settings['batch']:,}", f"{seconds:.0f}"]
    cells += [f"{rank1['original']:.1f}", f"{rank1['generated']:.1f}"]
    cells += [f"{ssim['generated']:.2f}", f"{sharpness['generated']:.2f}"]
    return f"| {' | '.join(cells)} |"


@click.command(context_settings={"show_default": True})
@click.option("--minutes", type=click.FloatRange(0, 100_000, min_open=True), default=2, help="For each method's steps.")
@click.option("--methods", default="", help="Names with commas between them. The default is every GAN.")
@click.option("--prepared", type=click.Path(path_type=Path), help="A prepared set, instead of rendered subjects.")
@click.option("--identity", default="demo-lightcnn", help="The recognizer of the identity losses.")
@click.option("--recognizer", default="demo-ir", help="The recognizer that scores the faces.")
@click.option("--out", "output_directory", type=click.Path(path_type=Path), default="build/gpu-train")
@click.option("--trial", "is_trial", is_flag=True, help="Run two steps of narrow networks on the CPU.")
def main(
    minutes: float,
    methods: str,
    prepared: Path | None,
    identity: str,
    recognizer: str,
    output_directory: Path,
    is_trial: bool,
) -> None:
    """Train each GAN's paper preset on a schedule that fills the given minutes, and score it."""
    device = "cpu" if is_trial else "cuda"
    should_compile = minutes >= _MIN_MINUTES_TO_COMPILE
    method_names = select_methods(methods, list(GAN_METHODS))
    prepared = prepared or render_dataset(output_directory, is_trial)
    print(_TABLE_HEADER, flush=True)
    for method in method_names:
        run_directory = output_directory / method / "run"
        options: dict[str, Any] = {"identity": [identity]} if "identity" in GAN_METHODS[method].options else {}
        if (run_directory / RunRecord.FILE).exists():
            settings = {}  # An interrupted run continues on its own schedule.
        elif is_trial:
            settings = _TRIAL_SETTINGS
        else:
            settings = {"steps": estimate_step_count(method, prepared, options, minutes, should_compile)}
        start_time = time.perf_counter()
        checkpoint = train(
            prepared, run_directory, method=method, settings=settings, device=device, compile=should_compile, **options
        )
        seconds = time.perf_counter() - start_time
        result_directory = output_directory / method / "results"
        evaluate(prepared, result_directory, model=checkpoint, recognizers=[recognizer], device=device)
        print(format_table_row(method, run_directory, result_directory, seconds), flush=True)
    print(f"Each method's curves.png and samples/ are in {output_directory}/METHOD/run.")


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        raise SystemExit(f"Error: {error}") from None
