"""`report.html`: a result's tables, charts and pictures in one file, with no script and no external request.

A picture is a stored JPEG of faces, whereas a chart is drawn from the tables. A degradation is an image corruption at
one level, such as `blur=2`. `Result.summary` is the contents of `result.json`.
"""

import base64
from collections.abc import Sequence

from jinja2 import Environment, PackageLoader, StrictUndefined

from m2fpa_bench.results import result_directory
from m2fpa_bench.results.reporting.charts import Chart, PoseMap
from m2fpa_bench.results.reporting.figures import render_charts
from m2fpa_bench.results.reporting.presenter import Section
from m2fpa_bench.results.reporting.text import (
    collect_summary_sentences,
    list_incomparability_reasons,
    list_report_notes,
    remove_repeated_notes,
)
from m2fpa_bench.results.result import Result

# The heading and the description of each picture, by its file name, in the report's order.
_PICTURE_CAPTIONS = {
    result_directory.DEGRADATIONS_FILE: ("The degradations", "One person under each level."),
    result_directory.WORST_PROBES_FILE: (
        "The worst probes",
        "Each probe, under it its own gallery image, and then its best wrong match.",
    ),
    result_directory.FACES_FILE: (
        "Faces",
        "The highest pitch is at the top and yaw -90 at the left. Outputs lie below their inputs.",
    ),
}


def _encode_pictures(result: Result) -> list[tuple[str, str, str]]:
    """Return the heading, the description and the base64 JPEG of each picture that `result` has."""
    return [
        (heading, description, base64.b64encode(result.pictures[file_name]).decode())
        for file_name, (heading, description) in _PICTURE_CAPTIONS.items()
        if file_name in result.pictures
    ]


def _render_inline_svgs(charts: Sequence[Chart], is_synthetic: bool) -> list[str]:
    """Return the `<svg>` element of each chart, without the XML declaration that precedes it in a file."""
    documents = [images["svg"].decode() for images in render_charts(charts, ["svg"], is_synthetic)]
    return [document[document.index("<svg") :] for document in documents]


def render_report_html(result: Result, title: str, sections: Sequence[Section]) -> str:
    """Return the HTML report of `result`, with the `title` and the `sections` that its task built."""
    environment = Environment(
        loader=PackageLoader("m2fpa_bench.results.reporting", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
    )
    summary = result.summary
    charts = [chart for section in sections for chart in section.charts]
    chart_legends = dict.fromkeys(chart.legend for chart in charts if isinstance(chart, PoseMap))
    return environment.get_template("report.html.jinja").render(
        summary=summary,
        title=title,
        summary_sentences=collect_summary_sentences(sections),
        incomparability_reasons=list_incomparability_reasons(summary),
        sections=[section for section in remove_repeated_notes(sections) if section.tables or section.charts],
        # The template takes the next item of this iterator for each chart.
        svg_iterator=iter(_render_inline_svgs(charts, summary.data.synthetic)),
        notes=[*chart_legends, *list_report_notes(summary)],
        pictures=_encode_pictures(result),
        named_models=[(model.display_name, model) for model in summary.models],
    )
