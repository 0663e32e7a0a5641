"""Diagnostics as data, and the migration of the sentences that formats 1 to 3 stored."""

from string import Formatter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from m2fpa_bench.core.diagnostic_codes import Code, Severity
from m2fpa_bench.core.diagnostics import Diagnostic, create_diagnostic, report_items
from m2fpa_bench.core.legacy_sentences import parse_sentences
from m2fpa_bench.results.migrations import LEGACY_SENTENCES

NAMES = st.text("abcXYZ019é中_/.=%{}[]()+-", min_size=1, max_size=12)
EXAMPLE_VALUES = {"": "name", ",": 1234, "d": 64, "g": 22.5, ".0f": 3.0, ".1f": 9.5}


def create_parameters(template):
    """Return a value for each parameter of `template`, of the type that its format needs."""
    parameters = {name: EXAMPLE_VALUES[spec] for _, name, spec, _ in Formatter().parse(template) if name}
    if "examples" in parameters:
        parameters |= {"examples": ["a.png", "b.png"], "count": 1234}
    return parameters


@pytest.mark.parametrize(("code", "template"), LEGACY_SENTENCES, ids=[code.name for code, _ in LEGACY_SENTENCES])
def test_released_sentence_migrates_to_its_code_and_parameters(code, template):
    parameters = create_parameters(template)
    sentence = template.replace("[[", "").replace("]]", "")
    sentence = sentence.format_map(parameters | {"examples": "a.png, b.png and 1,232 more"})
    assert parse_sentences([sentence], code.value.severity, LEGACY_SENTENCES) == [create_diagnostic(code, **parameters)]


@given(st.lists(NAMES, min_size=1, max_size=9), NAMES, st.none() | st.just("-blur-2"))
def test_migration_recovers_examples_and_optional_text(paths, file, suffix):
    (expected,) = report_items(Code.EXTRA_OUTPUTS, paths, file=file, suffix=suffix)
    assert parse_sentences([expected.format_text()], Severity.NOTE, LEGACY_SENTENCES) == [expected]


def test_migration_keeps_message_whose_names_contain_commas():
    (expected,) = report_items(Code.UNKNOWN_IMAGES_SKIPPED, ["Doe, Jane/1.jpg", "b.jpg"], max_examples=1)
    assert parse_sentences([expected.format_text()], Severity.NOTE, LEGACY_SENTENCES) == [expected]


@given(st.sampled_from(Severity), st.lists(NAMES, min_size=1, max_size=2))
def test_migration_keeps_unknown_sentence(severity, parts):
    sentence = ": ".join(parts)
    (diagnostic,) = parse_sentences([sentence], severity, LEGACY_SENTENCES)
    assert (diagnostic.code, diagnostic.format_text()) == (f"custom_{severity}", sentence)


def test_report_items_counts_all_and_names_few():
    (diagnostic,) = report_items(Code.DAMAGED_VIDEOS, range(1200), max_examples=2)
    assert diagnostic.parameters == {"count": 1200, "examples": ["0", "1"]}
    assert "0, 1 and 1,198 more" in diagnostic.format_text()
    assert report_items(Code.DAMAGED_VIDEOS, []) == []


def test_headline_keeps_name_with_colon_and_template_syntax():
    name = "mine: {yaw} [[v2]]"
    warning = create_diagnostic(Code.NO_GENERATED_FACE, frontalizer="old", yaw=90).rename_frontalizer(name)
    assert warning.format_headline().startswith(f"{name} ")
    assert warning.format_text().startswith(warning.format_headline().removesuffix(".") + ": ")


@pytest.mark.parametrize("fields", [{"code": "no_such_code"}, {"code": "small_crops"}])
def test_diagnostic_rejects_unknown_code_or_missing_parameter(fields):
    with pytest.raises(ValidationError):
        Diagnostic(severity=Severity.NOTE, **fields)
