"""The terminal output of `inspect`, which checks a copy of a dataset against its protocol.

A protocol is the rules that select a dataset's training subjects, gallery and probes. A departure is a deviation from
it that makes results incomparable with published ones. `Inspection.grid` counts the images by yaw and pitch.
"""

from collections.abc import Sequence

from m2fpa_bench.dataset.inspect import Inspection
from m2fpa_bench.dataset.pose import format_signed_angle
from m2fpa_bench.results.reporting.strings import wrap_text
from m2fpa_bench.results.reporting.table import Table


def _format_list(heading: str, items: Sequence[str]) -> str:
    return "\n".join([heading, *(wrap_text(f"- {item}") for item in items)])


def format_inspection(inspection: Inspection) -> str:
    """Format the counts, the table of images by pose, and every difference from the protocol."""
    title = wrap_text(f"{inspection.dataset}, protocol {inspection.protocol}")
    count_lines = [f"{count:>10,} {description}" for description, count in inspection.counts.items()]
    paragraphs = ["\n".join([title, *count_lines])]

    if inspection.grid.size:
        grid = inspection.grid.rename(index=format_signed_angle, columns=format_signed_angle).rename_axis("yaw")
        paragraphs.append(Table("grid", "Images by yaw (down) and pitch (across)", grid, digits=0).format_terminal())

    if inspection.missing:
        paragraphs.append(_format_list("Missing:", inspection.missing))
    else:
        paragraphs.append("Nothing is missing among the subjects present.")

    if inspection.departures:
        paragraphs.append(_format_list("Not comparable with published figures:", inspection.departures))
    elif not inspection.missing:
        paragraphs.append("The copy matches the protocol.")

    if inspection.notes:
        paragraphs.append(_format_list("Notes:", inspection.notes))
    return "\n\n".join(paragraphs)
