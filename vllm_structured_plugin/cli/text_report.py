"""Builds the report that `check` prints for people: each result, and then a summary."""

from __future__ import annotations

from collections.abc import Iterator

from vllm_structured_plugin.cli.results import Report, Result, Status
from vllm_structured_plugin.cli.terminal import printable
from vllm_structured_plugin.cli.trace import Mismatch
from vllm_structured_plugin.common.constraint import Change

_CHARACTERS_BEFORE_MISMATCH = 60
_CHARACTERS_AFTER_MISMATCH = 30
_HEADLINES: dict[Status, str] = {
    "exact": "enforced exactly",
    "relaxed": "enforced without:",
    "offered": "not enforced, since vLLM does not send this tool's schema",
    "refused": "refused",
    "unreadable": "unreadable",
}
_TO_SEND = 'It is sent with "strict": true, or if the server has --tool-strict-level parameter.'
_CHANGES = {
    Change.CLOSED: "only listed keys or tuple items",
    Change.KEY_ORDER: "no key before its turn",
    Change.IMPLIED_TYPE: "a type implied",
    Change.DISCRIMINATOR: "the discriminator required",
    Change.NULLABLE: "null allowed by nullable",
    Change.DIGITS: "digits bounded",
    Change.REPAIR: "a common mistake repaired",
    Change.OVERLAP: "a oneOf read as anyOf",
    Change.REPEATS: "repeats dropped",
}


def as_lines(report: Report) -> Iterator[str]:
    """Yield the report's lines. Of traffic, show only what needs attention."""
    results = report.results
    shown = [result for result in results if result.needs_attention or not result.is_traffic]
    for result in shown:
        yield from _result(result, report.text)
    if len(results) == 1 and not results[0].is_traffic:
        return  # there is nothing to sum up
    if shown:
        yield ""
    yield from _summary(report)


def _result(result: Result, text: str | None) -> Iterator[str]:
    yield f"{_title(result)}: {_HEADLINES[result.status]}"
    if result.status == "offered":
        yield f"  {_TO_SEND}" + (" It then lacks:" if result.problems else "")
    for problem in result.problems:
        yield f"  {problem}"
    for caution in result.cautions:
        yield f"  caution: {caution}"
    if result.runs_on and not result.is_traffic:
        yield f"  runs on {_runner(result.runs_on)}"
    if result.changes and not result.is_traffic:
        changes = (words for change, words in _CHANGES.items() if change in result.changes)
        yield f"  read as intended: {', '.join(changes)}"
    if text is not None and result.is_compiled:
        if result.mismatch is None:
            yield "  the text is allowed"
        else:
            yield from _mismatch(result.mismatch, text)


def _title(result: Result) -> str:
    title = result.source
    if result.count > 1:
        title += f" and {result.count - 1:,} more"
    if result.kind == "json":
        title += " (schema)"
    elif result.kind:
        title += f" ({result.kind})"
    return title


def _mismatch(mismatch: Mismatch, text: str) -> Iterator[str]:
    what = "the text ends early" if mismatch.found is None else f"{mismatch.found!r} is forbidden"
    expected = " or ".join(mismatch.expected)
    yield f"  line {mismatch.line}, column {mismatch.column}: {what}; expected {expected}"
    line = text.split("\n")[mismatch.line - 1].replace("\t", " ")  # a tab would shift the caret
    start = max(mismatch.column - _CHARACTERS_BEFORE_MISMATCH, 0)
    end = mismatch.column + _CHARACTERS_AFTER_MISMATCH
    yield f"    {line[start:end]}"
    yield f"    {' ' * len(printable(line[start : mismatch.column - 1]))}^"


def _summary(report: Report) -> Iterator[str]:
    yield f"Constraints: {report.with_repeats:,}, of which {len(report.results):,} are distinct."
    yield _status_total(report, "exact", "enforced")
    yield _status_total(report, "relaxed", "relaxed")
    yield from _reasons(report, "relaxed")
    if report.only_offered:
        yield _status_total(report, "offered", "only offered, and so not enforced")
    yield _status_total(report, "refused", "refused")
    yield from _reasons(report, "refused")
    if report.with_status("unreadable"):
        yield _status_total(report, "unreadable", "unreadable")
    if report.cautioned:
        yield f"With a caution, since answers may get worse: {report.cautioned:,}."
    if changes := report.changes():
        yield 'Changed by the intended reading (schema_reading "literal" turns it off):'
        for change, count in changes.items():
            yield f"{count:7,} {_CHANGES[change]}"
    if runners := report.runs_on():
        yield "Run by:"
        for name, count in runners.items():
            yield f"{count:7,} {_runner(name)}"
    if report.only_offered:
        yield f"A tool that is only offered has no schema sent. {_TO_SEND}"
    if report.unconstrained_requests:
        yield f"Requests with no constraint: {report.unconstrained_requests:,}."


def _status_total(report: Report, status: Status, word: str) -> str:
    results = report.with_status(status)
    with_repeats = sum(result.count for result in results)
    return f"{len(results):7,} {word} ({with_repeats:,} in all)"


def _reasons(report: Report, status: Status) -> Iterator[str]:
    for reason, count in report.reasons().items():
        if reason.status == status:
            keyword = f'"{reason.keyword}" ' if reason.keyword else ""
            yield f"{count:11,} {keyword}{reason.category}"


def _runner(runs_on: str) -> str:
    return "the plugin's mask table" if runs_on == "table" else runs_on
