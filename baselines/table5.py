"""`reproduce table5`: face verification on LFW with frontalizers, beside the rows of the M2FPA paper's Table 5.

Verification decides whether two images show the same person, and LFW is the dataset Labeled Faces in the Wild. A
frontalizer generates a frontal view of a face. A scoring says which images a recognizer compares: the `original` ones,
the `generated` ones, or both `fused` (the mean of the two similarities). The paper's rows have the scoring `published`.
"""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from m2fpa_bench.core.errors import UserError
from m2fpa_bench.core.files import validate_output_directory
from m2fpa_bench.core.outputs import write_output
from m2fpa_bench.evaluate import evaluate
from m2fpa_bench.results import load, result_directory
from m2fpa_bench.results.reporting.published import load_published_table
from m2fpa_bench.results.reporting.table import Table
from m2fpa_bench.results.result import Result
from m2fpa_bench.results.scoring import Scoring
from m2fpa_bench.runtime.ranks import RankInfo
from m2fpa_bench.store.manifest import load_complete_manifest
from m2fpa_bench.tasks.verification import Verification

from .benchmark.methods import (
    FRONTALIZING_METHODS,
    GAN_METHODS,
    IDENTIFICATION_TASK,
    format_model_argument,
    list_method_directories,
    select_methods,
)

# The file that marks an output directory with one subdirectory for each frontalizer's result.
_MARKER_FILE_NAME = ".m2fpa-bench-table5"


def _find_benchmark_model(method: str, benchmark_directory: Path) -> str:
    """Return the `--model` argument of `method`. For a GAN, it is the benchmark's checkpoint of the first seed."""
    (method_directory,) = list_method_directories(benchmark_directory, method, seed_count=1)
    if method in GAN_METHODS and not (method_directory / IDENTIFICATION_TASK).is_dir():
        raise UserError(
            f"{benchmark_directory} has no finished run of {method}. Run `m2fpa-bench reproduce benchmark` on the "
            "training data first, or name its directory as --benchmark."
        )
    return format_model_argument(method_directory, method)


def _assign_result_directories(
    output_directory: Path, model: str | Path | None, methods: str | Sequence[str], benchmark_directory: Path
) -> dict[Path, str | Path]:
    """Return each frontalizer to evaluate, keyed by the directory of its result."""
    if not methods:
        if model is None:
            raise UserError("Give a frontalizer as --model, or some of the benchmark's as --methods.")
        return {output_directory: model}
    models: dict[Path, str | Path] = {
        output_directory / method: _find_benchmark_model(method, benchmark_directory)
        for method in select_methods(methods, FRONTALIZING_METHODS)
    }
    if model:
        models[output_directory / "model"] = model
    return models


def _mark_output_directory(output_directory: Path) -> None:
    validate_output_directory(output_directory, _MARKER_FILE_NAME, *result_directory.MARKER_FILES)
    output_directory.mkdir(parents=True, exist_ok=True)
    (output_directory / _MARKER_FILE_NAME).touch()


def _create_result_rows(result: Result, should_share_original_rows: bool) -> pd.DataFrame:
    """Return the accuracy and AUC of `result`, with the frontalizer's and the recognizer's names in `method`.

    With `should_share_original_rows`, the rows of the original images name only the recognizer, so that those of
    several results become duplicates.
    """
    summary = result.summary
    assert summary.frontalizer
    # The call returns the file's name and its table.
    rows = Verification().create_csv_table(result)[1]
    recognizer_names = rows.recognizer.map(summary.get_recognizer_display_name)
    method_names = summary.frontalizer.display_name + " " + recognizer_names
    if should_share_original_rows:
        method_names = method_names.mask(rows.scoring == Scoring.ORIGINAL, recognizer_names)
    return rows.assign(method=method_names)


def _format_table_note(results: Sequence[Result]) -> str:
    training_sentences = []
    result_sentences = []
    for result in results:
        summary = result.summary
        assert summary.frontalizer
        training_sentences.append(
            f"{summary.frontalizer.display_name} was trained on: {summary.frontalizer.trained_on}."
        )
        # A departure is a deviation from the published protocol.
        result_sentences += [*summary.list_caveats(), *summary.departures, *summary.notes]
    sentences = [*training_sentences, "The paper's model was trained on Multi-PIE only.", *result_sentences]
    return " ".join(dict.fromkeys(sentences))


def reproduce_table5(
    prepared: str | Path,
    model: str | Path | None = None,
    out: str | Path = "table5",
    *,
    methods: str | Sequence[str] = (),
    benchmark: str | Path = "benchmark",
    recognizers: Sequence[str] = (),
    device: str | None = None,
) -> Table:
    """Evaluate frontalizers on LFW, write the table's files to `out/paper`, and return the table.

    Args:
        prepared: The directory of LFW, as `prepare` wrote it.
        model: A frontalizer, as `--model` takes it.
        out: The output directory. It holds the result of `model`, or with `methods` one subdirectory for each result.
        methods: Names of the benchmark's frontalizers, such as `hpen` or `tp-gan`.
        benchmark: The output directory of `reproduce benchmark`, whose GANs of the first seed are used.
        recognizers: The models that embed the faces. The default is those of LFW's protocol.
        device: A torch device. The default is a GPU if there is one.
    """
    output_directory = Path(out)
    layout = load_complete_manifest(Path(prepared)).layout
    if layout != "lfw":
        raise UserError(f"Table 5 is on LFW, and {prepared} holds {layout}. Prepare LFW's directory or lfw.bin.")
    models_by_directory = _assign_result_directories(output_directory, model, methods, Path(benchmark))
    if methods:
        _mark_output_directory(output_directory)
    results = [
        load(evaluate(prepared, directory, model=frontalizer, recognizers=recognizers, device=device))
        for directory, frontalizer in models_by_directory.items()
    ]

    published_rows = load_published_table("table5").assign(scoring="published")
    result_rows = [_create_result_rows(result, should_share_original_rows=bool(methods)) for result in results]
    row_keys = ["method", "scoring"]
    rows = pd.concat([published_rows, *result_rows]).drop_duplicates(row_keys).set_index(row_keys)
    title = "Table 5: verification on LFW (%)"
    table = Table("table5", title, rows[["accuracy", "auc"]], digits=2, note=_format_table_note(results))
    if RankInfo.from_environment().is_main:
        for file_name, contents in table.render_files().items():
            write_output(output_directory, f"{result_directory.PAPER_DIRECTORY}/{file_name}", contents)
    return table
