"""What `check` prints: each verdict, and the sum of them."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from vllm_structured_plugin.cli import trace
from vllm_structured_plugin.constraint import Change
from vllm_structured_plugin.errors import Problem

_CONTEXT = 60
_STATUSES = {
    "exact": "enforced",
    "relaxed": "relaxed",
    "refused": "refused",
    "unreadable": "unreadable",
}
_VERDICTS = {"exact": "enforced exactly", "relaxed": "enforced without:"}
_RUNNERS = {"table": "the plugin's mask table"}
_CHANGES = {
    Change.CLOSED: "only listed keys or tuple items",
    Change.KEY_ORDER: "keys in declared order",
    Change.IMPLIED_TYPE: "a type implied",
    Change.DISCRIMINATOR: "the discriminator required",
    Change.NULLABLE: "null allowed by nullable",
    Change.DIGITS: "digits bounded",
    Change.SLIP: "a slip read as meant",
}


@dataclass
class Result:
    source: str
    status: str  # one of _STATUSES
    kind: str | None = None
    problems: tuple[Problem, ...] = ()
    stop: trace.Stop | None = None
    runs_on: str | None = None
    changes: frozenset[Change] = frozenset()
    cautions: tuple[Problem, ...] = ()
    digest: str | None = None
    is_traffic: bool = False
    count: int = 1  # how often the traffic holds it
    only_offered: int = 0  # of those, how often vLLM would not send it

    @property
    def passed(self) -> bool:
        return self.status == "exact" and self.stop is None

    @property
    def needs_attention(self) -> bool:
        return bool(self.cautions) or not self.passed


def is_ok(results: Sequence[Result]) -> bool:
    """Traffic in which no constraint was found may well be in a form that is not read."""
    return bool(results) and all(result.passed for result in results)


def as_json(results: Sequence[Result], unconstrained: int, text: str | None) -> dict[str, object]:
    statuses = Counter(result.status for result in results)
    reasons = [
        {"status": status, "category": p.category, "keyword": p.keyword, "count": count}
        for status, p, count in _reasons(results)
    ]
    summary = {
        "constraints": sum(result.count for result in results),
        "distinct": len(results),
        "unconstrained_requests": unconstrained,
        "only_offered": sum(result.only_offered for result in results),
        **{status: statuses[status] for status in _STATUSES},
        "cautioned": sum(bool(result.cautions) for result in results),
        "reasons": reasons,
        "changes": dict(_changes(results)),
        "runs_on": dict(_runners(results)),
    }
    return {
        "ok": is_ok(results),
        "results": [_result_as_json(result, text) for result in results],
        "summary": summary,
    }


def as_lines(results: Sequence[Result], unconstrained: int, text: str | None) -> Iterator[str]:
    """Of traffic, only what needs attention is shown."""
    shown = [result for result in results if result.needs_attention or not result.is_traffic]
    for result in shown:
        yield from _result_as_lines(result, text)
    if len(results) != 1 or results[0].is_traffic:
        if shown:
            yield ""
        yield from _summary(results, unconstrained)


def _reasons(results: Sequence[Result]) -> list[tuple[str, Problem, int]]:
    """For each kind of problem, commonest first: an example, and how many constraints have it."""
    examples: dict[tuple[str, str, str | None], Problem] = {}
    counts: Counter[tuple[str, str, str | None]] = Counter()
    for result in results:
        kinds = {(result.status, p.category, p.keyword): p for p in result.problems}
        examples = kinds | examples
        counts.update(kinds.keys())
    return [(kind[0], examples[kind], count) for kind, count in counts.most_common()]


def _changes(results: Sequence[Result]) -> list[tuple[Change, int]]:
    return Counter(change for result in results for change in sorted(result.changes)).most_common()


def _runners(results: Sequence[Result]) -> list[tuple[str, int]]:
    return Counter(result.runs_on for result in results if result.runs_on).most_common()


def _summary(results: Sequence[Result], unconstrained: int) -> Iterator[str]:
    total = sum(result.count for result in results)
    yield f"Constraints: {total:,}, of which {len(results):,} are distinct."
    reasons = _reasons(results)
    for status, word in _STATUSES.items():
        group = [result for result in results if result.status == status]
        if group or status != "unreadable":
            yield f"{len(group):7,} {word} ({sum(result.count for result in group):,} in all)"
        for _, problem, count in (reason for reason in reasons if reason[0] == status):
            if status != "unreadable":
                keyword = f'"{problem.keyword}" ' if problem.keyword else ""
                yield f"{count:11,} {keyword}{problem.category}"
    if cautioned := sum(bool(result.cautions) for result in results):
        yield f"With a caution, since answers may get worse: {cautioned:,}."
    if changes := _changes(results):
        yield 'Changed by the intended reading (schema_reading "literal" turns it off):'
        yield from (f"{count:7,} {_CHANGES[change]}" for change, count in changes)
    if runners := _runners(results):
        yield "Run by:"
        yield from (f"{count:7,} {_RUNNERS.get(name, name)}" for name, count in runners)
    if offered := sum(result.only_offered for result in results):
        yield f"Tools that are only offered, so that vLLM sends no schema: {offered:,} in all."
    if unconstrained:
        yield f"Requests with no constraint: {unconstrained:,}."


def _result_as_json(result: Result, text: str | None) -> dict[str, object]:
    report: dict[str, object] = {
        "source": result.source,
        "kind": result.kind,
        "status": result.status,
        "problems": [dataclasses.asdict(problem) for problem in result.problems],
        "cautions": [dataclasses.asdict(problem) for problem in result.cautions],
        "hash": result.digest,
        "runs_on": result.runs_on,
        "changes": sorted(result.changes),
        "count": result.count,
    }
    if text is not None and result.status in _VERDICTS:
        report["text"] = {
            "allowed": not result.stop,
            **(result.stop._asdict() if result.stop else {}),
        }
    return report


def _result_as_lines(result: Result, text: str | None) -> Iterator[str]:
    verdict = _VERDICTS.get(result.status)
    kind = f" ({'schema' if result.kind == 'json' else result.kind})" if result.kind else ""
    repeats = f" and {result.count - 1:,} more" if result.count > 1 else ""
    yield f"{result.source}{repeats}{kind}: {verdict or result.status}"
    yield from (f"  {problem}" for problem in result.problems)
    yield from (f"  caution: {problem}" for problem in result.cautions)
    if result.runs_on and not result.is_traffic:
        yield f"  runs on {_RUNNERS.get(result.runs_on, result.runs_on)}"
    if result.changes and not result.is_traffic:
        changes = (words for change, words in _CHANGES.items() if change in result.changes)
        yield f"  read as intended: {', '.join(changes)}"
    if text is None or not verdict:
        return
    if not (stop := result.stop):
        yield "  the text is allowed"
        return
    what = "the text ends early" if stop.found is None else f"{stop.found!r} is forbidden"
    yield f"  line {stop.line}, column {stop.column}: {what}; expected {' or '.join(stop.expected)}"
    line, first = text.split("\n")[stop.line - 1].replace("\t", " "), max(stop.column - _CONTEXT, 0)
    yield f"    {line[first : stop.column + _CONTEXT // 2]}"
    yield f"    {' ' * (stop.column - 1 - first)}^"
