"""A result as terminal text (`tables.txt` and `summary.txt`), and the notes that every form of a report shows.

A departure is a reason why a result is not comparable with published results. A report consists of sections, each of
which has tables and may contribute summary sentences, which open the report.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from m2fpa_bench.core.diagnostic_codes import Code, Severity
from m2fpa_bench.core.diagnostics import format_texts
from m2fpa_bench.dataset.pose import format_signed_angle
from m2fpa_bench.results.record import Summary
from m2fpa_bench.results.reporting.presenter import Section
from m2fpa_bench.results.reporting.strings import TERMINAL_WIDTH, wrap_text
from m2fpa_bench.results.reporting.table import CompoundNote, Table, get_note_parts

SCREEN_LINE_COUNT = 60
# The lines of a screen that the short text leaves for blank lines, the paths that the command prints, and the prompt.
_RESERVED_LINE_COUNT = 7
# The lines of a screen that the short text's tables leave for its notes.
_MIN_NOTE_LINE_COUNT = 6
# These departures matter only to a comparison with published results.
_PUBLICATION_CODES = (Code.UNPUBLISHED_PROTOCOL, Code.SMALL_CROPS, Code.ENROLMENT_SPLIT)


def list_incomparability_reasons(summary: Summary) -> list[str]:
    """Return why the result is not comparable with published results. It is usually empty for a user's photographs.

    `summary.comparable_pitches` are those whose probes are complete although others are missing.
    """
    if summary.departures and summary.comparable_pitches:
        pitches = ", ".join(map(format_signed_angle, summary.comparable_pitches))
        return [*summary.departures, f"The tables of pitch {pitches} are complete, and stay comparable."]
    if summary.is_user_data:
        return []
    return list(summary.departures)


def list_report_notes(summary: Summary) -> list[str]:
    """Return the notes of a report. For a user's photographs, they include the departures that still matter."""
    if not summary.is_user_data:
        return [*summary.notes, *summary.table_notes]
    diagnostics = [diagnostic for diagnostic in summary.diagnostics if not diagnostic.has_code(*_PUBLICATION_CODES)]
    return [*summary.notes, *format_texts(diagnostics, Severity.DEPARTURE), *summary.table_notes]


def collect_summary_sentences(sections: Iterable[Section]) -> list[str]:
    """Return the sentences that open the report."""
    return [sentence for section in sections for sentence in section.summary_sentences]


def remove_repeated_notes(sections: Iterable[Section]) -> list[Section]:
    """Return copies of `sections` in which a note, or a part of a `CompoundNote`, is only under its first table."""
    seen_parts: set[str] = set()
    deduplicated_sections = []
    for section in sections:
        tables = []
        for table in section.tables:
            new_parts = [part for part in get_note_parts(table.note) if part not in seen_parts]
            seen_parts.update(new_parts)
            tables.append(replace(table, note=CompoundNote(new_parts)))
        deduplicated_sections.append(replace(section, tables=tables))
    return deduplicated_sections


def append_table_notes(table: Table, notes: Iterable[str]) -> Table:
    """Return a copy of `table` with `notes` after its note. Empty and duplicate ones are omitted."""
    unique_notes = dict.fromkeys([table.note, *notes])
    return replace(table, note=CompoundNote(unique_notes))


def format_warning_banners(warnings: Iterable[str]) -> list[str]:
    """Return each warning between two lines of exclamation marks."""
    rule = "!" * TERMINAL_WIDTH
    return ["\n".join([rule, wrap_text(f"WARNING: {warning}"), rule]) for warning in warnings]


def format_terminal_tables(sections: Iterable[Section]) -> list[str]:
    """Return the text of each table of those `sections` that are shown in the terminal."""
    terminal_sections = remove_repeated_notes(section for section in sections if section.in_terminal)
    return [table.format_terminal() for section in terminal_sections for table in section.tables]


def _format_opening_paragraphs(title: str, sections: Sequence[Section]) -> list[str]:
    paragraphs = [title, " ".join(collect_summary_sentences(sections))]
    return [wrap_text(paragraph) for paragraph in paragraphs if paragraph]


def _format_notes_paragraph(summary: Summary) -> str:
    """Return the departures, the notes and each model's training data."""
    lines = []
    reasons = list_incomparability_reasons(summary)
    if reasons:
        lines.append("Not comparable with published figures:")
        lines += [f"- {reason}" for reason in reasons]
    lines += [f"Note: {note}" for note in list_report_notes(summary)]
    lines += [f"{model.display_name} was trained on: {model.trained_on}" for model in summary.models]
    return "\n".join(map(wrap_text, lines))


def format_full_text(summary: Summary, title: str, sections: Sequence[Section]) -> str:
    """Return the contents of `tables.txt`: the title, the summary sentences, the notes, the warnings and the tables."""
    banners = format_warning_banners(summary.warnings)
    paragraphs = [
        *_format_opening_paragraphs(title, sections),
        _format_notes_paragraph(summary),
        *banners,
        *format_terminal_tables(sections),
        # The start of a long text scrolls out of the terminal, so the warnings are repeated.
        *banners,
    ]
    return "\n\n".join(paragraphs) + "\n"


def format_short_text(summary: Summary, title: str, sections: Sequence[Section]) -> str:
    """Return the contents of `summary.txt`, which fits on one screen.

    It has the title and the summary sentences, as many notes as fit, the tables of the first section, and the warnings.
    If the last two are too long, their first lines are omitted.
    """
    available_line_count = SCREEN_LINE_COUNT - _RESERVED_LINE_COUNT
    opening_lines = "\n\n".join(_format_opening_paragraphs(title, sections)).splitlines()

    body_paragraphs = [*format_terminal_tables(sections[:1]), *format_warning_banners(summary.warnings)]
    max_body_line_count = max(1, available_line_count - _MIN_NOTE_LINE_COUNT - len(opening_lines))
    body = "\n".join("\n\n".join(body_paragraphs).splitlines()[-max_body_line_count:])

    notes = [summary.format_comparability_caveat(), *list_report_notes(summary)]
    note_lines = "\n".join(wrap_text(note) for note in notes if note).splitlines()
    head_lines = [*opening_lines, "", *note_lines]
    max_head_line_count = available_line_count - body.count("\n")
    if len(head_lines) > max_head_line_count:
        head_lines = [*head_lines[:max_head_line_count], "..."]
    return "\n".join([*head_lines, "", body, ""])
