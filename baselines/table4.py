"""Writing Table 4, the M2FPA paper's ablation, from the results of its arms.

An arm is the paper's GAN trained without some of its losses. A cell is the Rank-1 rate of one recognizer, arm, scoring
and absolute yaw, at pitch 0. A scoring says which images are compared: the `original` ones, the `generated` ones, or
both `fused` (the mean of the two similarities). The paper's values are fused.

Rank-1 is the percentage of probes (test images) whose best match is the correct subject. The column `method` holds the
arm's name, and `published` the paper's value. L1 is the mean absolute pixel error against the true frontal image, from
0 to 1.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from m2fpa_bench.core import fingerprint
from m2fpa_bench.core.outputs import write_output
from m2fpa_bench.core.text import format_csv
from m2fpa_bench.dataset.pose import format_absolute_angle
from m2fpa_bench.models.loading.checkpoint import load_torch_file
from m2fpa_bench.prepare.dataset import FrontalPairs
from m2fpa_bench.results import load
from m2fpa_bench.results.record import Summary
from m2fpa_bench.results.reporting.published import load_published_table
from m2fpa_bench.results.reporting.strings import wrap_text
from m2fpa_bench.results.reporting.table import Table
from m2fpa_bench.results.reporting.table_cells import pivot_preserving_order
from m2fpa_bench.results.result import Result
from m2fpa_bench.results.scoring import Scoring
from m2fpa_bench.training.record import CHECKPOINT_FILE

from .contact_sheet import render_contact_sheet
from .table4_arms import ARM_NAMES, FULL_ARM, get_result_directory, get_run_directory
from .table4_checks import L1Distances, find_deviations_from_paper, find_learning_failures, find_procedure_errors
from .table4_effects import LossEffect, compute_effects, compute_subject_means, create_faces_table

_CELL_KEYS = ["recognizer", "method", "scoring", "yaw"]
_CSV_COLUMNS = [*_CELL_KEYS, "rank1", "published"]
_PAPER_YAWS = (15, 30, 45, 60, 75, 90)
_PAPER_DATASET = "m2fpa"


@dataclass(frozen=True)
class Table4Checks:
    """The optional checks of a reproduction. The arms' losses and weights are always checked.

    Attributes:
        should_match_paper: Whether the arms were trained as in the paper. If the results are comparable too, each fused
            cell must be close to the paper's.
        should_learn: Whether the full model must reach ten times chance, and have a lower L1 than both its input and
            the mean training face.
        should_have_no_warnings: Whether a warning of the full model's result, such as that its faces are not frontal,
            is a failure.
    """

    should_match_paper: bool
    should_learn: bool
    should_have_no_warnings: bool


@dataclass(frozen=True)
class Table4Report:
    """The outcome of `reproduce table4`.

    Attributes:
        cells: The columns of `table4.csv`, and each cell's 95% confidence interval in `low` and `high`.
        text: The tables and their summary, for the terminal.
        failed_checks: One sentence for each failure. It is empty if every check passed.
    """

    cells: pd.DataFrame
    text: str
    failed_checks: list[str]


def _group_by_recognizer(rows: pd.DataFrame) -> pd.DataFrame:
    """Reorder `rows` stably, so that each recognizer's are adjacent."""
    return pd.concat(group for _, group in rows.groupby("recognizer", sort=False))


def _collect_cells(results_by_arm: Mapping[str, Result], is_paper_dataset: bool) -> pd.DataFrame:
    """Return the cells of all arms. The column `published` is NaN unless `is_paper_dataset`."""
    rates_by_arm = {arm: result.metric("rank1", "pose") for arm, result in results_by_arm.items()}
    rows = pd.concat(rates_by_arm, names=["method"]).reset_index("method").rename(columns={"value": "rank1"})
    rows = rows[(rows.pitch == 0) & rows.yaw.isin(_PAPER_YAWS)].astype({"yaw": int})
    published_cells = load_published_table("table4").assign(scoring=Scoring.FUSED.value)
    if not is_paper_dataset:
        published_cells = published_cells[:0]
    cells = _group_by_recognizer(rows).merge(published_cells, how="left", on=_CELL_KEYS)
    return cells[[*_CSV_COLUMNS, "low", "high"]]


def _is_comparable_with_paper(summary: Summary, cells: pd.DataFrame) -> bool:
    """Return whether the result follows the paper's protocol at pitch 0, and has all of the paper's recognizers."""
    has_paper_recognizers = set(load_published_table("table4").recognizer) <= set(cells.recognizer)
    return summary.is_comparable(0) and has_paper_recognizers


def _format_incomparable_caveat(summary: Summary) -> str:
    caveat = "Not judged against the paper, nor comparable with it."
    if summary.data.synthetic:
        return f"Synthetic faces. {caveat}"
    if summary.data.dataset != _PAPER_DATASET:
        return f"On {summary.data.dataset}: this is not the paper's table. {caveat}"
    return caveat


def _create_rank1_table(cells: pd.DataFrame, scoring: Scoring, caveat: str) -> Table:
    """Return the table of one scoring, with each recognizer's rate on the original images as its first row."""
    original_cells = cells[(cells.scoring == Scoring.ORIGINAL) & (cells.method == FULL_ARM)]
    scoring_cells = cells[cells.scoring == scoring]
    rows = pd.concat([original_cells.assign(method="(original images)"), scoring_cells], ignore_index=True)
    rows = _group_by_recognizer(rows)
    rows["column"] = rows.yaw.map(format_absolute_angle)
    if rows.published.notna().any():
        annotations = rows.published.map("({:.1f})".format, na_action="ignore")
        note = "In brackets: the paper's figure."
    else:
        annotations = ((rows.high - rows.low) / 2).map("±{:.0f}".format, na_action="ignore")
        note = "±: half the 95% interval over subjects."
    row_keys = ["recognizer", "method"]
    return Table(
        scoring.value,
        f"Table 4: Rank-1 (%) at pitch 0, {scoring}",
        pivot_preserving_order(rows, row_keys, "column", rows.rank1),
        pivot_preserving_order(rows, row_keys, "column", annotations),
        note=f"{note} {caveat}".strip(),
    )


def _get_checkpoint_path(output_directory: Path, arm: str) -> Path:
    return get_run_directory(output_directory, arm) / CHECKPOINT_FILE


def _find_checkpoint_errors(output_directory: Path) -> list[str]:
    """Return a sentence for each arm that trained with the wrong losses, and each pair with equal weights."""
    losses_by_arm = {}
    weights_hashes = {}
    for arm in ARM_NAMES:
        checkpoint = load_torch_file(_get_checkpoint_path(output_directory, arm))
        losses_by_arm[arm] = checkpoint["training"]["losses"]
        tensor_hashes = [fingerprint.hash_bytes(tensor.numpy()) for tensor in checkpoint["state_dict"].values()]
        weights_hashes[arm] = fingerprint.hash_values(tensor_hashes)
    return find_procedure_errors(losses_by_arm, weights_hashes)


def _get_l1_distances(result: Result) -> L1Distances:
    l1_by_scoring = result.metric("l1").groupby("scoring").value.first()
    return L1Distances(
        output=l1_by_scoring[Scoring.GENERATED],
        input=l1_by_scoring[Scoring.ORIGINAL],
        mean_training_face=result.metric("l1_mean_face").value.iloc[0],
    )


def _write_files(
    output_directory: Path, cells: pd.DataFrame, tables: Sequence[Table], data: FrontalPairs, device: str
) -> None:
    write_output(output_directory, "table4.csv", format_csv(cells.loc[cells.scoring != Scoring.ORIGINAL, _CSV_COLUMNS]))
    write_output(output_directory, "table4.md", "\n".join(table.format_markdown() for table in tables))
    write_output(output_directory, "table4.tex", "\n".join(table.format_latex() for table in tables))
    models = [f"{arm}={_get_checkpoint_path(output_directory, arm)}" for arm in ARM_NAMES]
    probes = data.prepared.create_split(data.protocol, [0]).probes
    write_output(output_directory, "table4.png", render_contact_sheet(data.prepared, probes, models, device))


def _format_summary_lines(
    results_by_arm: Mapping[str, Result],
    cells: pd.DataFrame,
    effects: Sequence[LossEffect],
    chance_percent: float,
    l1_distances: L1Distances,
) -> list[str]:
    mean_rates = cells[cells.scoring == Scoring.FUSED].groupby("method").rank1.mean().sort_values(ascending=False)
    ranking = ", ".join(f"{arm} {rate:.1f}" for arm, rate in mean_rates.items())
    lines = [
        f"Chance: {chance_percent:.1f}%. The full model's L1: output {l1_distances.output:.4f}, "
        f"input {l1_distances.input:.4f}, mean training face {l1_distances.mean_training_face:.4f}.",
        f"The arms by mean fused Rank-1, as it came out: {ranking}.",
    ]
    lines += [effect.format_sentence() for effect in effects]
    for arm, result in results_by_arm.items():
        lines += [f"{arm}: {warning}" for warning in result.summary.warnings]
    return lines


def write_table4(output_directory: Path, data: FrontalPairs, device: str, checks: Table4Checks) -> Table4Report:
    """Write `table4.csv`, `.md`, `.tex` and `.png` from the arms' results in `output_directory`, and run the checks.

    Args:
        output_directory: The reproduction's directory, in which every arm is finished.
        data: The training pairs. `table4.png` shows test images from the same prepared set of aligned faces.
        device: The torch device that generates the faces of `table4.png`.
        checks: The optional checks to run.
    """
    results_by_arm = {arm: load(get_result_directory(output_directory, arm)) for arm in ARM_NAMES}
    summary = results_by_arm[FULL_ARM].summary
    cells = _collect_cells(results_by_arm, is_paper_dataset=summary.data.dataset == _PAPER_DATASET)
    is_compared_with_paper = checks.should_match_paper and _is_comparable_with_paper(summary, cells)
    caveat = "" if is_compared_with_paper else _format_incomparable_caveat(summary)
    subject_means = compute_subject_means(results_by_arm)
    tables = [
        _create_rank1_table(cells, Scoring.GENERATED, caveat),
        _create_rank1_table(cells, Scoring.FUSED, caveat),
        create_faces_table(subject_means, summary.recognizers[-1].display_name, caveat),
    ]

    chance_percent = 100 / summary.data.subjects
    l1_distances = _get_l1_distances(results_by_arm[FULL_ARM])
    failed_checks = _find_checkpoint_errors(output_directory)
    if checks.should_learn:
        failed_checks += find_learning_failures(cells, chance_percent, l1_distances)
    if checks.should_have_no_warnings:
        failed_checks += summary.warnings
    if is_compared_with_paper:
        failed_checks += find_deviations_from_paper(cells)

    _write_files(output_directory, cells, tables, data, device)
    lines = _format_summary_lines(results_by_arm, cells, compute_effects(subject_means), chance_percent, l1_distances)
    if not failed_checks:
        lines.append("Every fused cell lies within the tolerance." if is_compared_with_paper else "The checks passed.")
    paragraphs = [*(table.format_terminal() for table in tables), "\n".join(map(wrap_text, lines))]
    return Table4Report(cells, "\n\n".join(paragraphs), failed_checks)
