"""Matching of a candidate's rows to those of the baseline, which is the first result of a comparison.

A row is a (recognizer, scoring) key of `Result.methods`. The scoring says which images' embeddings were compared:
`original` uses no frontalizer, and the others do. `Result.methods` is a dict from each such key to a table with one row
for each probe; only its keys are used here.
"""

from collections.abc import Sequence

from m2fpa_bench.results.result import Result
from m2fpa_bench.results.scoring import Scoring

Row = tuple[str, str]


def match_recognizers(candidate: Result, baseline: Result) -> dict[str, str]:
    """Map the name of each recognizer of `candidate` to that of the recognizer of `baseline` that it is tested against.

    Recognizers match by name, then by the hash of their weights. If exactly one of the baseline's is still unmatched,
    all of the candidate's remaining ones map to it, as its replacements. Any other recognizer is omitted from the
    mapping.
    """
    baseline_hashes = {record.name: record.sha256 for record in baseline.summary.recognizers}
    records = candidate.summary.recognizers
    matches = {record.name: record.name for record in records if record.name in baseline_hashes}
    for record in records:
        for name, sha256 in baseline_hashes.items():
            if sha256 and sha256 == record.sha256 and name not in matches.values():
                matches.setdefault(record.name, name)
    unmatched_names = [name for name in baseline_hashes if name not in matches.values()]
    if len(unmatched_names) == 1:
        return {record.name: matches.get(record.name, unmatched_names[0]) for record in records}
    return matches


def find_reference_row(row: Row, candidate: Result, baseline: Result) -> Row:
    """Return the row of `baseline` that `row` of `candidate` is tested against.

    That is the matching recognizer's row of the same scoring, else its `original` row, else its first row. A
    recognizer without a match gets the baseline's first row.
    """
    recognizer, scoring = row
    baseline_recognizer = match_recognizers(candidate, baseline).get(recognizer)
    if baseline_recognizer is None:
        return next(iter(baseline.methods))
    return _select_row(baseline, baseline_recognizer, (scoring, Scoring.ORIGINAL))


def find_internal_reference_row(row: Row, result: Result) -> Row:
    """Return the row that `row` is tested against if `result` is compared alone.

    That is the same recognizer's `original` or first row. An `original` row gets the result's first row.
    """
    recognizer, scoring = row
    if scoring == Scoring.ORIGINAL:
        return next(iter(result.methods))
    return _select_row(result, recognizer, (Scoring.ORIGINAL,))


def _select_row(result: Result, recognizer: str, preferred_scorings: Sequence[str]) -> Row:
    """Return the row of `recognizer` with the first of `preferred_scorings` that it has, else its first row.

    If `--scoring` removed all rows of `recognizer`, return the first row of `result`.
    """
    rows_by_scoring = {scoring: (name, scoring) for name, scoring in result.methods if name == recognizer}
    for scoring in preferred_scorings:
        if scoring in rows_by_scoring:
            return rows_by_scoring[scoring]
    return next(iter(rows_by_scoring.values() or result.methods))


def find_missing_rows(candidate: Result, baseline: Result) -> list[Row]:
    """Return the rows of `baseline` that have no counterpart in `candidate`.

    Any scoring of the matching recognizer is a counterpart of an `original` row, which `--scoring` may have removed.
    """
    matches = match_recognizers(candidate, baseline)
    covered_rows = {
        (matches[recognizer], covered_scoring)
        for recognizer, scoring in candidate.methods
        if recognizer in matches
        for covered_scoring in (scoring, Scoring.ORIGINAL)
    }
    return [row for row in baseline.methods if row not in covered_rows]
