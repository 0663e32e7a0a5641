"""Notes, warnings and departures as data. Code tests a diagnostic's code, and makes a sentence only for display.

A departure is a deviation from a dataset's evaluation protocol that makes a result incomparable with published results.
A frontalizer is a model that generates a frontal view of a face.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from string import Formatter
from typing import Any, Self

from pydantic import Field, model_validator

from m2fpa_bench.core.diagnostic_codes import Code, Severity
from m2fpa_bench.core.records import StrictModel

# A `[[...]]` part of a template, which is shown only if all of its parameters are given.
OPTIONAL_TEXT = re.compile(r"\[\[(.*?)\]\]")
_DEFAULT_MAX_EXAMPLES = 5


def _fill_template(template: str, parameters: Mapping[str, Any]) -> str:
    """Return a template of `diagnostic_codes` with `parameters` in it.

    If there is an `examples` list, `count` must be the total number of items, of which that list names the first.
    """

    def resolve_optional_text(match: re.Match[str]) -> str:
        names = [name for _, name, _, _ in Formatter().parse(match[1]) if name]
        return match[1] if all(name in parameters for name in names) else ""

    values = dict(parameters)
    if "examples" in values:
        omitted_count = values["count"] - len(values["examples"])
        values["examples"] = ", ".join(values["examples"])
        if omitted_count > 0:
            values["examples"] += f" and {omitted_count:,} more"
    return OPTIONAL_TEXT.sub(resolve_optional_text, template).format_map(values)


class Diagnostic(StrictModel):
    """One note, warning or departure. `code` is a `Code`'s name in lower case, and `parameters` are JSON values."""

    code: str
    severity: Severity
    parameters: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _validate_message(self) -> Self:
        try:
            self.format_text()
        except (KeyError, TypeError, ValueError):
            raise ValueError(f"no message has the code {self.code!r} and the parameters {self.parameters}") from None
        return self

    def has_code(self, *codes: Code) -> bool:
        """Return whether its code is one of `codes`."""
        return Code[self.code.upper()] in codes

    def format_text(self) -> str:
        """Return the whole message."""
        message = Code[self.code.upper()].value
        parts = (_fill_template(template, self.parameters) for template in (message.headline, message.template))
        return ": ".join(filter(None, parts))

    def format_headline(self) -> str:
        """Return a warning's short form, as a sentence."""
        return _fill_template(Code[self.code.upper()].value.headline, self.parameters).removesuffix(".") + "."

    def rename_frontalizer(self, name: str) -> Self:
        """Return a copy that calls its frontalizer `name`, or itself if it mentions none."""
        if "frontalizer" not in self.parameters:
            return self
        return self.model_copy(update={"parameters": self.parameters | {"frontalizer": name}})


def create_diagnostic(code: Code, **parameters: Any) -> Diagnostic:
    """Return the diagnostic `code`. Parameters that are None are omitted, and numpy scalars become Python numbers."""
    values = {
        name: value.item() if hasattr(value, "item") else value
        for name, value in parameters.items()
        if value is not None
    }
    return Diagnostic(code=code.name.lower(), severity=code.value.severity, parameters=values)


def report_items(
    code: Code, items: Iterable[object], max_examples: int | None = _DEFAULT_MAX_EXAMPLES, **parameters: Any
) -> list[Diagnostic]:
    """Return one diagnostic about `items`, or an empty list if there are none.

    Args:
        code: The diagnostic's code.
        items: What it concerns, such as paths. Their number becomes `count`, and the first few become `examples`.
        max_examples: The number of items to name, or None for all.
        parameters: The message's other parameters.
    """
    names = list(map(str, items))
    if not names:
        return []
    return [create_diagnostic(code, count=len(names), examples=names[:max_examples], **parameters)]


def filter_by_severity(diagnostics: Iterable[Diagnostic], *severities: Severity) -> list[Diagnostic]:
    """Return those `diagnostics` that have one of `severities`, in order."""
    return [diagnostic for diagnostic in diagnostics if diagnostic.severity in severities]


def format_texts(diagnostics: Iterable[Diagnostic], severity: Severity) -> list[str]:
    """Return the messages of those `diagnostics` that have `severity`, in order."""
    return [diagnostic.format_text() for diagnostic in filter_by_severity(diagnostics, severity)]


def remove_duplicates(diagnostics: Iterable[Diagnostic]) -> list[Diagnostic]:
    """Return the first of each set of equal `diagnostics`, in order."""
    return list({diagnostic.model_dump_json(): diagnostic for diagnostic in diagnostics}.values())


class DiagnosticTexts:
    """A mixin for a class that has `diagnostics`. It formats their messages for display."""

    diagnostics: Sequence[Diagnostic]

    @property
    def notes(self) -> list[str]:
        """The messages of the notes."""
        return format_texts(self.diagnostics, Severity.NOTE)

    @property
    def departures(self) -> list[str]:
        """The messages of the departures."""
        return format_texts(self.diagnostics, Severity.DEPARTURE)
