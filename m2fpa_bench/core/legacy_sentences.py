"""Parsing the sentences that formats 1 to 3 stored in place of diagnostics. Only migrations use this.

A diagnostic is a note, a warning or a departure (a deviation from the evaluation protocol), stored as a code with
parameters. The formats are file format versions. A prepared set is the directory of aligned face crops that
`m2fpa-bench prepare` writes.
"""

import re
from collections.abc import Iterable, Sequence
from functools import cache
from string import Formatter
from typing import Any

from m2fpa_bench.core.diagnostic_codes import Code, Severity
from m2fpa_bench.core.diagnostics import OPTIONAL_TEXT, Diagnostic, create_diagnostic

# A code, and a whole sentence that a release wrote for it, in the template syntax of `diagnostic_codes`.
LegacyTemplate = tuple[Code, str]
# What prepared sets stored, and their results repeated. These record released wording, so they are never edited.
DATASET_SENTENCES: tuple[LegacyTemplate, ...] = (
    (Code.UNKNOWN_IMAGES_SKIPPED, "Left out {count:,} images that are not part of the layout: {examples}."),
    (Code.OUTPUT_DIRECTORIES_SKIPPED, "Left out the outputs of m2fpa-bench in {examples}."),
    (
        Code.VIDEOS_SKIPPED,
        "Left out {count:,} videos. Only `prepare` takes them, from your own folder of a person, and not the moving "
        "part of a live photo: {examples}.",
    ),
    (Code.FALLBACK_LAYOUT, "No known dataset was found, so the fallback layout was used: {layout}."),
    (Code.MISSING_GALLERY_IMAGES, "The copy lacks {count:,} images of Gallery.txt: {examples}."),
    (
        Code.UNKNOWN_IDENTITIES,
        "Identities are unknown, so each photograph counts as a person, and someone may be in both splits.",
    ),
    (Code.VALIDATION_IMAGES_UNUSED, "{count:,} validation images are neither trained on nor tested."),
    (Code.ANGLE_COLUMN_READ, "The column {column} is read as the {angle}."),
    (Code.ANGLE_ASSUMED_ZERO, "No column names the {angle}, so it is taken to be 0."),
    (Code.EULER_ANGLES_CONVERTED, "The angles are AFLW's Euler angles, and were converted."),
    (
        Code.EXTREME_ANGLES_SKIPPED,
        "{count:,} images have an angle past {max_degrees:d} degrees, and are left out as in papers.",
    ),
    (
        Code.NONSTANDARD_GALLERY_LIST,
        "The gallery list names {count:,} images other than Normal/above4-7, which is used.",
    ),
    (Code.MISSING_PAIR_IMAGES, "The copy lacks {count:,} images ({examples}); their pairs count as errors."),
    (Code.VIDEO_SAMPLING, "Each video is a track of {fps:g} frames a second, and of at most {max_frames:d}."),
    (
        Code.RENDERED_VIEWS,
        "Every view but the frontal one is rendered. {test_count:,} of {count:,} photographs are held out.",
    ),
)
# The `str.format` specifications that mark a parameter as an integer. Any other one marks a float.
_INTEGER_FORMATS = (",", "d")
_OMITTED_COUNT = re.compile(r" and ([\d,]+) more$")


def _convert_to_regex(template: str) -> str:
    """Return a regular expression for a `template` without optional text, with a named group for each parameter."""
    regex = ""
    for literal, name, number_format, _ in Formatter().parse(template):
        regex += re.escape(literal)
        if number_format in _INTEGER_FORMATS:
            regex += rf"(?P<{name}>\d[\d,]*)"
        elif number_format:
            regex += rf"(?P<{name}>-?\d+(?:\.\d+)?)"
        elif name:
            regex += f"(?P<{name}>.+?)"
    return regex


@cache
def _compile_template(template: str) -> re.Pattern[str]:
    # Splitting on a pattern with one group puts the optional parts at the odd indices.
    parts = map(_convert_to_regex, OPTIONAL_TEXT.split(template))
    return re.compile("".join(f"(?:{part})?" if index % 2 else part for index, part in enumerate(parts)), re.DOTALL)


def _extract_parameters(template: str, match: re.Match[str]) -> dict[str, Any]:
    """Return the values that `match` found, with the types that `template` formats."""
    parameters: dict[str, Any] = {}
    for _, name, number_format, _ in Formatter().parse(template):
        if name is None or match[name] is None:
            continue
        if number_format in _INTEGER_FORMATS:
            parameters[name] = int(match[name].replace(",", ""))
        else:
            parameters[name] = float(match[name]) if number_format else match[name]
    if "examples" in parameters:
        examples_text, *omitted = _OMITTED_COUNT.split(parameters["examples"])
        parameters["examples"] = examples_text.split(", ")
        omitted_count = int(omitted[0].replace(",", "")) if omitted else 0
        parameters.setdefault("count", len(parameters["examples"]) + omitted_count)
        # A name that contains a comma was split in two. Joining the surplus back keeps the message unchanged.
        last_index = parameters["count"] - omitted_count - 1
        if 0 <= last_index < len(parameters["examples"]):
            parameters["examples"][last_index:] = [", ".join(parameters["examples"][last_index:])]
    return parameters


def _parse_sentence(sentence: str, severity: Severity, templates: Sequence[LegacyTemplate]) -> Diagnostic:
    """Return the diagnostic of the first matching template of `severity`, or else a `CUSTOM_*` one with the text."""
    for code, template in templates:
        match = _compile_template(template).fullmatch(sentence) if code.value.severity == severity else None
        if match:
            return create_diagnostic(code, **_extract_parameters(template, match))
    if severity == Severity.WARNING:
        headline, _, text = sentence.partition(": ")
        return create_diagnostic(Code.CUSTOM_WARNING, headline=headline, text=text or None)
    return create_diagnostic(Code.CUSTOM_NOTE if severity == Severity.NOTE else Code.CUSTOM_DEPARTURE, text=sentence)


def parse_sentences(
    sentences: Iterable[str], severity: Severity, templates: Sequence[LegacyTemplate]
) -> list[Diagnostic]:
    """Return a diagnostic of `severity` for each of `sentences`. One that matches no template keeps its text."""
    return [_parse_sentence(sentence, severity, templates) for sentence in sentences]
