"""`python -m benchmarks.features [FEATURE]...`: time each feature on a small and a large input.

Each is timed as a command and as a call of the Python API. A call is timed in a new process after its module has been
imported, so its time includes whatever is imported lazily.
"""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import click

from benchmarks.inputs import POSES_PER_SCENE, BenchmarkInputs
from benchmarks.timing import measure_command, measure_python
from m2fpa_bench.evaluate import evaluate

_TABLE_HEADER = "| Feature | Small | Command | Call | Large | Command | Call |\n|:--|:--|--:|--:|:--|--:|--:|"
_CALL_SCRIPT = """
import time
from {module} import {function_name}
start_time = time.perf_counter()
{function_name}({arguments}){suffix}
print(time.perf_counter() - start_time)
"""
# The API function of each command.
_API_FUNCTIONS = {
    "prepare": "m2fpa_bench.prepare:prepare",
    "evaluate": "m2fpa_bench.evaluate:evaluate",
    "train": "m2fpa_bench.baselines.train:train",
    "frontalize": "m2fpa_bench.prepare.frontalize:frontalize",
    "pose": "m2fpa_bench.prepare.pose:estimate_poses",
    "check-model": "m2fpa_bench.evaluate.check_model:check_model",
    "compare": "m2fpa_bench.results.compare:compare",
    "report": "m2fpa_bench.results.write:write_paper",
    "sheets": "m2fpa_bench.evaluate.sheets:write_sheets",
    "verify": "m2fpa_bench.evaluate.verify:verify",
}
_COMMANDS_WITHOUT_OUTPUT_OPTION = ("check-model", "report", "verify")
# The command line repeats a singular option where the API takes a list under its plural.
_SINGULAR_OPTION_NAMES = {"recognizers": "recognizer", "models": "model"}
# The small and the large input of the features that read embeddings: a label, and the number of M2FPA's subjects.
_EMBEDDING_SET_SIZES = {"3,136 probes": 2, "105,056 probes": 67}
_PHOTOGRAPHS_PER_LONDON_SUBJECT = 10


class FeatureJob(NamedTuple):
    """One feature on one input, which can run as a command or as a call.

    Attributes:
        input_label: The input's size, for the table.
        command: The command's name.
        argument_name: The API's name for the command's positional argument.
        argument: Its value.
        options: The API's other keyword arguments.
    """

    input_label: str
    command: str
    argument_name: str
    argument: Path | list[Path]
    options: dict[str, Any]

    def to_command_line(self, output_directory: Path) -> list[object]:
        """Return the arguments of `m2fpa-bench` that run this job."""
        command_line = [self.command, *_as_list(self.argument)]
        for name, values in self.options.items():
            flag = "--" + _SINGULAR_OPTION_NAMES.get(name, name).replace("_", "-")
            for value in _as_list(values):
                command_line += [flag] if value is True else [flag, value]
        if self.command not in _COMMANDS_WITHOUT_OUTPUT_OPTION:
            command_line += ["--out", output_directory]
        return command_line

    def to_call_script(self, output_directory: Path) -> str:
        """Return Python source that calls this job's API function and prints the seconds that it took."""
        module, function_name = _API_FUNCTIONS[self.command].split(":")
        keywords = {self.argument_name: self.argument, **self.options}
        suffix = ""
        if self.command == "compare":
            suffix = f".save({str(output_directory)!r})"
        elif self.command not in _COMMANDS_WITHOUT_OUTPUT_OPTION:
            keywords["out"] = output_directory
        arguments = ", ".join(f"{name}={_format_literal(value)}" for name, value in keywords.items())
        return _CALL_SCRIPT.format(module=module, function_name=function_name, arguments=arguments, suffix=suffix)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _format_literal(value: Any) -> str:
    """Return `value` as Python source, with paths and the items of a list as strings."""
    if isinstance(value, list):
        return repr([str(item) for item in value])
    return repr(str(value) if isinstance(value, Path) else value)


def _create_photograph_jobs(
    inputs: BenchmarkInputs, command: str, argument_name: str, **options: Any
) -> Iterator[FeatureJob]:
    for subject_count in (3, 102):
        label = f"{_PHOTOGRAPHS_PER_LONDON_SUBJECT * subject_count:,} photographs"
        yield FeatureJob(label, command, argument_name, inputs.create_subject_directories(subject_count), options)


def _create_video_jobs(inputs: BenchmarkInputs) -> Iterator[FeatureJob]:
    for video_count, seconds in ((1, 2), (6, 10)):
        label = f"{video_count * seconds} s in {video_count}"
        yield FeatureJob(label, "prepare", "data", inputs.create_videos(video_count, seconds), {"parser": "none"})


def _create_embedding_jobs(inputs: BenchmarkInputs, **options: Any) -> Iterator[FeatureJob]:
    for label, subject_count in _EMBEDDING_SET_SIZES.items():
        prepared = inputs.create_embedding_set(subject_count)
        yield FeatureJob(label, "evaluate", "prepared", prepared, {"recognizers": [prepared / "0.npz"], **options})


def _create_result_jobs(inputs: BenchmarkInputs, command: str) -> Iterator[FeatureJob]:
    """Yield jobs that read finished results: two for `compare`, and one for any other command."""
    for label, subject_count in _EMBEDDING_SET_SIZES.items():
        prepared = inputs.create_embedding_set(subject_count)
        results = [
            evaluate(prepared, prepared / f"result-{index}", recognizers=[f"mine={prepared}/{index}.npz"])
            for index in (0, 1)
        ]
        yield FeatureJob(label, command, "results", results if command == "compare" else results[0], {})


def _create_prepared_set_jobs(
    inputs: BenchmarkInputs, command: str, small_subject_count: int = 2, **options: Any
) -> Iterator[FeatureJob]:
    for subject_count, scene_count in ((small_subject_count, 1), (10, 7)):
        label = f"{POSES_PER_SCENE * subject_count * scene_count:,} images"
        yield FeatureJob(label, command, "prepared", inputs.create_prepared_set(subject_count, scene_count), options)


def _create_check_model_jobs(inputs: BenchmarkInputs) -> Iterator[FeatureJob]:
    recognizer = f"sface={inputs.sface_path}"
    return _create_prepared_set_jobs(inputs, "check-model", small_subject_count=3, recognizer=recognizer)


def _create_frontalizer_jobs(
    inputs: BenchmarkInputs, subject_counts: tuple[int, int] = (2, 20), **extra_options: Any
) -> Iterator[FeatureJob]:
    options = {"model": "warp3d", "recognizers": ["demo-ir"], **extra_options}
    for subject_count in subject_counts:
        label = f"{POSES_PER_SCENE * subject_count:,} images"
        yield FeatureJob(label, "evaluate", "prepared", inputs.create_prepared_set(subject_count, 1), options)


def _create_training_jobs(
    inputs: BenchmarkInputs, method: str, step_count: int, **extra_options: Any
) -> Iterator[FeatureJob]:
    for steps in (2, step_count):
        options = {"method": method, "protocol": "london-split", **extra_options, "steps": steps}
        yield FeatureJob(f"{steps} steps", "train", "prepared", inputs.prepared_london, options)


# Each function yields the feature's job on the small input, and then that on the large one.
FEATURES: dict[str, Callable[[BenchmarkInputs], Iterator[FeatureJob]]] = {
    "folders": partial(_create_photograph_jobs, command="prepare", argument_name="data", parser="none"),
    "pose": partial(_create_photograph_jobs, command="pose", argument_name="images"),
    "frontalize": partial(_create_photograph_jobs, command="frontalize", argument_name="images"),
    "videos": _create_video_jobs,
    "threshold": partial(_create_embedding_jobs, threshold=0.2),
    "quality": partial(_create_embedding_jobs, quality="pose"),
    "enrolment": partial(_create_embedding_jobs, task="enrolment"),
    "head-pose": partial(_create_prepared_set_jobs, command="evaluate", task="head-pose"),
    "real-gallery": partial(_create_frontalizer_jobs, real_gallery=True),
    "lpips": lambda inputs: _create_frontalizer_jobs(inputs, perceptual=[f"lpips={inputs.alexnet_path}"]),
    "fid": lambda inputs: _create_frontalizer_jobs(inputs, (1, 5), perceptual=[f"fid={inputs.inception_path}"]),
    "hpen": partial(_create_photograph_jobs, command="frontalize", argument_name="images", model="hpen"),
    "rotation": partial(_create_frontalizer_jobs, task="rotation", model="render3d"),
    "check-model": _create_check_model_jobs,
    "compare": partial(_create_result_jobs, command="compare"),
    "report": partial(_create_result_jobs, command="report"),
    "verify": partial(_create_result_jobs, command="verify"),
    "sample": partial(_create_embedding_jobs, sample=20),
    "sheets": partial(_create_prepared_set_jobs, command="sheets", models=["warp3d", "warp3d-net"]),
    "train-head-pose": partial(_create_training_jobs, method="head-pose", step_count=200),
    "train-warp3d-net": lambda inputs: _create_training_jobs(
        inputs, "warp3d-net", 20, identity=[f"sface={inputs.sface_path}"]
    ),
    "train-recognizer": lambda inputs: _create_training_jobs(
        inputs, "recognizer", 20, recognizer=f"sface={inputs.sface_path}"
    ),
}


def _reset_job_outputs(inputs: BenchmarkInputs, job: FeatureJob) -> Path:
    """Discard whatever an earlier run of `job` could reuse, and return a new output directory."""
    if job.command == "report":
        shutil.rmtree(job.argument / "paper", ignore_errors=True)
    return inputs.start_cold_run()


def _measure_job(inputs: BenchmarkInputs, job: FeatureJob) -> list[str]:
    """Return the table cells of `job`: its input, and its seconds as a command and as a call."""
    command_seconds = measure_command(*job.to_command_line(_reset_job_outputs(inputs, job))).seconds
    call_seconds = float(measure_python("-c", job.to_call_script(_reset_job_outputs(inputs, job))).stdout)
    return [job.input_label, f"{command_seconds:.1f}", f"{call_seconds:.1f}"]


@click.command()
@click.argument("feature_names", nargs=-1, type=click.Choice(list(FEATURES)))
@click.option(
    "--data",
    "data_directory",
    envvar="M2FPA_BENCH_TEST_DATA",
    required=True,
    type=click.Path(exists=True, path_type=Path),
)
def main(feature_names: tuple[str, ...], data_directory: Path) -> None:
    """Time the named features, or all of them, on the CPU, and print a Markdown table."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    click.echo(_TABLE_HEADER)
    with tempfile.TemporaryDirectory() as work_directory:
        inputs = BenchmarkInputs(Path(work_directory), data_directory.resolve())
        for feature_name in feature_names or FEATURES:
            cells = [feature_name]
            for job in FEATURES[feature_name](inputs):
                cells += _measure_job(inputs, job)
            click.echo(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
