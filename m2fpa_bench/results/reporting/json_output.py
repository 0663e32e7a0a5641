"""The output of `evaluate --json`, and what `compare --json` shares with it."""

import json
from pathlib import Path
from typing import Any

import pandas as pd

from m2fpa_bench.results.reporting.presenter import find_task
from m2fpa_bench.results.reporting.text import collect_summary_sentences
from m2fpa_bench.results.reporting.view import ReportView
from m2fpa_bench.results.result import Result

JSON_FORMAT_VERSION = 1
# The decimal places of a float in JSON. It is the most that pandas allows.
_DECIMALS = 15


def to_json_records(table: pd.DataFrame) -> list[dict[str, Any]]:
    """Return each row of `table` as a JSON-serializable dictionary, with None for a missing value."""
    return json.loads(table.to_json(orient="records", double_precision=_DECIMALS))


def build_result_json(directory: Path) -> dict[str, Any]:
    """Build the object that `evaluate --json` prints for the result in `directory`.

    The result's task is imported even if it is a user's code, so call this only for a result that the user just made.

    `answer` holds the sentences that open the report, `caveats` the limitations and warnings to show with any metric
    value, and `summary` the contents of `result.json`.
    """
    result = Result.read(directory)
    summary = result.summary
    task = find_task(summary.task)
    sections = task.sections(ReportView.from_result(result, task.model_column))
    return {
        "format": JSON_FORMAT_VERSION,
        "folder": str(directory),
        "answer": collect_summary_sentences(sections),
        "caveats": [*summary.list_caveats(include_warnings=False), *summary.warnings],
        "summary": summary.model_dump(mode="json"),
        "statistics": to_json_records(result.statistics),
    }
