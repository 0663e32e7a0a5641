"""The CPU benchmarks of `python -m benchmarks`. Each function is one case, and yields its rows of the table.

A plain baseline does the same work in the straightforward way, with OpenCV or eager PyTorch.
"""

import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median_low

from torch.utils.data import DataLoader

from benchmarks import plain_torch, videos
from benchmarks.inputs import POSES_PER_SCENE, BenchmarkInputs
from benchmarks.timing import BenchmarkRow, measure_command, measure_python, time_call
from m2fpa_bench.dataset.inspect import inspect
from m2fpa_bench.dataset.readers import read_dataset
from m2fpa_bench.evaluate import evaluate
from m2fpa_bench.prepare import prepare
from m2fpa_bench.prepare.dataset import FrontalPairs
from m2fpa_bench.results import load
from m2fpa_bench.results.reporting.presenter import load_result_task
from m2fpa_bench.results.reporting.report import render_report_html
from m2fpa_bench.results.reporting.view import ReportView

_PLAIN_PREPARE_SCRIPT = Path(__file__).with_name("plain_prepare.py")
# The test split of the protocol `london-split`.
_LONDON_GALLERY_COUNT = 36
_LONDON_PROBE_COUNT = 288
# The levels of `--degrade all`, over all kinds of degradation.
_DEGRADATION_LEVEL_COUNT = 24


def time_prepare(inputs: BenchmarkInputs) -> Iterator[BenchmarkRow]:
    """Time `prepare` without face parsing against the plain OpenCV loop, on a small and a large set."""
    for subject_count, scene_count, target in ((5, 1, ""), (10, 7, "3x")):
        photographs = inputs.create_photographs(subject_count, scene_count)
        description = f"prepare --parser none, {POSES_PER_SCENE * subject_count * scene_count:,} JPEGs"
        baseline = measure_python(
            _PLAIN_PREPARE_SCRIPT, photographs, inputs.start_cold_run(), inputs.yunet_path, inputs.sface_path
        )
        measurement = measure_command("prepare", photographs, "--parser", "none", "--out", inputs.start_cold_run())
        yield measurement.to_row(description, baseline.seconds, target)

    # On the large set again, with the start-up excluded on both sides.
    api_seconds = time_call(lambda: prepare(photographs, inputs.start_cold_run(), parser="none"))
    yield BenchmarkRow(f"{description} (API)", api_seconds, float(baseline.stdout), target)


def time_bisenet(inputs: BenchmarkInputs) -> Iterator[BenchmarkRow]:
    """Time `prepare` with BiSeNet against plain loops that parse every image, and only the frontal ones.

    Parsing every image would take half an hour, so that loop runs on one of the 70 scenes and its time is scaled up.
    """
    subject_count = 10
    scene_count = 7
    photographs = inputs.create_photographs(subject_count, scene_count)
    model_paths = (inputs.yunet_path, inputs.sface_path, inputs.bisenet_path)
    one_scene = measure_python(
        _PLAIN_PREPARE_SCRIPT, inputs.create_photographs(1, 1), inputs.start_cold_run(), *model_paths, "all"
    )
    all_images_seconds = one_scene.seconds + (subject_count * scene_count - 1) * float(one_scene.stdout)
    frontals_only = measure_python(_PLAIN_PREPARE_SCRIPT, photographs, inputs.start_cold_run(), *model_paths, "frontal")
    measurement = measure_command(
        "prepare", photographs, "--parser", f"bisenet={inputs.bisenet_path}", "--out", inputs.start_cold_run()
    )
    yield measurement.to_row("prepare with BiSeNet, 3,990 JPEGs; parsing all", all_images_seconds, "20x")
    yield measurement.to_row("prepare with BiSeNet, 3,990 JPEGs; parsing frontals", frontals_only.seconds)


def time_evaluate(inputs: BenchmarkInputs) -> Iterator[BenchmarkRow]:
    """Time `evaluate` with the M2FPA paper's networks, with an empty and a full cache.

    The plain loop runs three batches with its start-up, and its steady time for a batch is extrapolated to the rest.
    """
    arguments = ("evaluate", inputs.create_prepared_set(5, 1), "--model", inputs.generator_checkpoint)
    output_directory = inputs.start_cold_run()
    timed_batch_count = 2
    baseline = measure_python("-m", "benchmarks.steps", "plain-evaluation", timed_batch_count)
    seconds_per_batch = float(baseline.stdout)
    remaining_batch_count = 5 * POSES_PER_SCENE / plain_torch.BATCH_SIZE - (1 + timed_batch_count)
    baseline_seconds = baseline.seconds + seconds_per_batch * remaining_batch_count

    cold = measure_command(*arguments, "--out", output_directory)
    yield cold.to_row("evaluate, cold, 285 images", baseline_seconds, "2x")
    repeated = measure_command(*arguments, "--out", output_directory)
    yield repeated.to_row("evaluate again", cold.seconds, "20x")
    cached = measure_command(*arguments, "--out", f"{output_directory}-new")
    yield cached.to_row("evaluate, cached, into a new folder", cold.seconds, "20x")

    small_set = inputs.create_prepared_set(2, 1)
    api_seconds = time_call(lambda: evaluate(small_set, inputs.start_cold_run(), model=inputs.generator_checkpoint))
    small_baseline_seconds = seconds_per_batch * 2 * POSES_PER_SCENE / plain_torch.BATCH_SIZE
    yield BenchmarkRow("evaluate, cold, 114 images (API)", api_seconds, small_baseline_seconds)


def time_pointing04(inputs: BenchmarkInputs) -> Iterator[BenchmarkRow]:
    """Compare `prepare` and `evaluate` on Pointing'04 with OpenCV's own recipe, in time and in Rank-1 errors."""
    baseline = measure_python(inputs.data_directory / "stock/opencv_recipe.py", inputs.pointing04_directory)
    output_directory = inputs.start_cold_run()
    prepared = output_directory / "prepared"
    results = output_directory / "results"
    evaluate_arguments = ("evaluate", prepared, "--recognizer", f"sface={inputs.sface_path}", "--out", results)
    preparation = measure_command("prepare", inputs.pointing04_directory, "--parser", "landmarks", "--out", prepared)
    evaluation = measure_command(*evaluate_arguments)

    error_count = (~load(results).probes.hit).sum()
    baseline_error_count = baseline.stdout.split()[1]
    yield BenchmarkRow(
        f"Pointing'04 with SFace, {error_count} errors against {baseline_error_count}",
        preparation.seconds + evaluation.seconds,
        baseline.seconds,
        "2x",
        evaluation.peak_gigabytes,
    )
    yield preparation.to_row("  of which prepare")
    yield measure_command(*evaluate_arguments).to_row("evaluate again, with SFace", evaluation.seconds, "20x")


def time_workers(inputs: BenchmarkInputs) -> Iterator[BenchmarkRow]:
    """Time `prepare` with one and with two workers, and with and without pose estimation.

    The targets are close to the ideal ratios, so each time is the median of three interleaved runs.
    """
    photographs = inputs.create_photographs(10, 28)
    table = read_dataset(photographs).table
    table = table.assign(path=[photographs / path for path in table.path])
    csv_without_poses = inputs.work_directory / "unposed.csv"
    table[["path", "subject"]].to_csv(csv_without_poses, index=False)

    configurations = [(photographs, 1), (photographs, 2), (csv_without_poses, 2)]
    measurements = {configuration: [] for configuration in configurations}
    for dataset, worker_count in configurations * 3:
        options = ("--parser", "none", "--workers", worker_count, "--out", inputs.start_cold_run())
        measurements[dataset, worker_count].append(measure_command("prepare", dataset, *options))
    one_worker, two_workers, with_pose_estimation = map(median_low, measurements.values())
    yield two_workers.to_row("prepare, 15,960 JPEGs: 2 workers against 1", one_worker.seconds, "1.85x")
    yield with_pose_estimation.to_row("The same, estimating poses, against not", two_workers.seconds, "0.87x")


def time_training(inputs: BenchmarkInputs) -> Iterator[BenchmarkRow]:
    """Time the GAN's training step against the plain loop, after a warm-up.

    Each side runs in its own process, because `train` changes the memory allocator's settings.
    """
    assert inputs.generator_checkpoint  # Creating it also writes the LightCNN weights that the identity loss needs.
    for preset, step_count in (("small", 20), ("paper", 2)):
        baseline = measure_python("-m", "benchmarks.steps", "plain-training", step_count, preset)
        baseline_seconds = step_count * float(baseline.stdout)
        for precision, suffix, target in (("default", "", "2x"), ("float32", ", in float32", "")):
            measurement = measure_python(
                "-m", "benchmarks.steps", "training", step_count, preset, inputs.prepared_london, precision
            )
            description = f"train, {step_count} steps of {preset} at 128 pixels{suffix}"
            seconds = step_count * float(measurement.stdout)
            yield BenchmarkRow(description, seconds, baseline_seconds, target, measurement.peak_gigabytes)


def time_degradations(inputs: BenchmarkInputs) -> Iterator[BenchmarkRow]:
    """Time `evaluate --degrade`.

    The baseline is the recognizer alone on as many images, so the ratio is the recognizer's fraction of the time.
    """
    recognizer = f"sface={inputs.sface_path}"
    output_directory = inputs.start_cold_run()
    arguments = ("evaluate", inputs.prepared_london, "--protocol", "london-split", "--recognizer", recognizer)
    blur = measure_command(*arguments, "--degrade", "blur", "--out", output_directory)
    yield blur.to_row("evaluate --degrade blur, 3 levels of 288 probes")

    output_directory = inputs.start_cold_run()
    all_levels = measure_command(*arguments, "--degrade", "all", "--out", output_directory)
    seconds_per_image = float(measure_python("-m", "benchmarks.steps", "recognizer", 8, recognizer).stdout)
    image_count = _LONDON_GALLERY_COUNT + (1 + _DEGRADATION_LEVEL_COUNT) * _LONDON_PROBE_COUNT
    yield all_levels.to_row("The same with all 24 levels, against SFace alone", image_count * seconds_per_image, "0.8x")
    cached = measure_command(*arguments, "--degrade", "all", "--out", f"{output_directory}-new")
    yield cached.to_row("The same, cached, into a new folder", all_levels.seconds)


def time_videos(inputs: BenchmarkInputs) -> Iterator[BenchmarkRow]:
    """Time `prepare` on H.264 and HEVC videos against the plain loop."""
    return videos.time_codecs(inputs.work_directory, inputs.pointing04_directory, inputs.yunet_path)


def time_inspect(inputs: BenchmarkInputs) -> Iterator[BenchmarkRow]:
    """Time `inspect` on all of M2FPA's file names."""
    release_directory = inputs.empty_m2fpa_release
    yield measure_command("inspect", release_directory).to_row("inspect, 397,544 names", target="10 s")
    yield BenchmarkRow("inspect, 397,544 names (API)", time_call(lambda: inspect(release_directory)), target="10 s")


def _count_batches(loader: DataLoader) -> int:
    return sum(1 for _ in loader)


def _time_data_loader(inputs: BenchmarkInputs) -> Iterator[BenchmarkRow]:
    pairs = FrontalPairs(inputs.create_prepared_set(10, 7), "test")
    for worker_count in (0, os.cpu_count()):
        loader = DataLoader(pairs, batch_size=16, shuffle=True, num_workers=worker_count)
        seconds = time_call(partial(_count_batches, loader))
        yield BenchmarkRow(f"FrontalPairs, {len(pairs):,} items, {worker_count} workers", seconds)


def _time_demo(inputs: BenchmarkInputs) -> Iterator[BenchmarkRow]:
    output_directory = inputs.start_cold_run()
    yield measure_command("demo", "--out", output_directory).to_row("demo")
    result = load(output_directory / "results")
    task = load_result_task(result.summary, False)
    seconds = time_call(
        lambda: render_report_html(
            result, task.format_title(result), task.sections(ReportView.from_result(result, task.model_column))
        )
    )
    yield BenchmarkRow("The demo's report", seconds, target="2 s")
    report = measure_command("report", output_directory / "results")
    yield report.to_row("report, with all of the demo's tables and plots")


def time_other_commands(inputs: BenchmarkInputs) -> Iterator[BenchmarkRow]:
    """Time the commands and calls that have no baseline."""
    yield min(measure_command("--help") for _ in range(5)).to_row("--help", target="0.3 s")

    synth = measure_command("synth", inputs.start_cold_run(), "--subjects", 4)
    yield synth.to_row("synth, 6,944 images of 128 pixels")

    arguments = ("profiles", inputs.pointing04_directory, "--parser", "none")
    profiles = measure_command(*arguments, "--out", inputs.start_cold_run())
    yield profiles.to_row("profiles, 1,120 views of 128 pixels", target="22 s")

    arguments = ("frontalize", inputs.create_photographs(1, 1), "--model", inputs.generator_checkpoint)
    frontalization = measure_command(*arguments, "--out", inputs.start_cold_run())
    yield frontalization.to_row("frontalize, 57 photographs, the paper's generator")

    yield from _time_data_loader(inputs)
    yield from _time_demo(inputs)


CASES: dict[str, Callable[[BenchmarkInputs], Iterator[BenchmarkRow]]] = {
    "prepare": time_prepare,
    "bisenet": time_bisenet,
    "evaluate": time_evaluate,
    "pointing04": time_pointing04,
    "train": time_training,
    "workers": time_workers,
    "degrade": time_degradations,
    "video": time_videos,
    "inspect": time_inspect,
    "others": time_other_commands,
}
