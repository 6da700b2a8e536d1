"""Builds the reports of `audit`. The keys of the one in JSON are public: see docs/confidence.md."""

from __future__ import annotations

import json
from collections.abc import Iterator

from vllm_structured_plugin.cli.audit.findings import FieldSummary, Findings, SchemaSummary
from vllm_structured_plugin.common.errors import excerpt
from vllm_structured_plugin.common.json_types import Json
from vllm_structured_plugin.confidence.scores import Wanted

_EXAMPLES = 3
_MAX_FIELDS_SHOWN = 10
_MAX_PROBLEMS_SHOWN = 10
_MAX_VALUE_LENGTH = 60
_KINDS = {"json": "schema", "json_object": "any object", "structural_tag": "structural tag"}


def as_lines(findings: Findings) -> Iterator[str]:
    schemas = findings.schemas()
    overruled = [summary for summary in schemas if summary.worst_share]
    for summary in overruled:
        yield from _schema_lines(summary)
        yield ""
    yield from _problem_lines(findings)
    if not findings.requests:
        yield "There is no request with a constraint to replay."
        return
    models = f" on {', '.join(sorted(findings.models))}" if findings.models else ""
    if findings.is_interrupted:
        yield f"Interrupted, before all {findings.sampled:,} of the sample were replayed."
    yield f"Replayed{models}: {findings.replayed:,} of {findings.requests:,} requests."
    yield f"Schemas with an overruled field: {len(overruled):,} of {len(schemas):,}."
    if findings.without_call:
        yield f"Replies that called no tool: {findings.without_call:,}."
    if findings.unconstrained_requests:
        yield f"Requests with no constraint: {findings.unconstrained_requests:,}."


def _schema_lines(summary: SchemaSummary) -> Iterator[str]:
    kind, name, _ = summary.schema
    title = _KINDS.get(kind, kind) + (f" {_spelled(name)}" if name else "")
    yield f"{title}, as in {summary.source}"
    overruled = [(pointer, field) for pointer, field in summary.fields.items() if field.overruled]
    for pointer, field in overruled[:_MAX_FIELDS_SHOWN]:
        wanted = ", ".join(_spelled_wanted(wanted) for wanted, _ in field.wanted[:_EXAMPLES])
        counts = f"{len(field.overruled):,} of {field.values:,}"
        share = f"{max(field.share, 0.01):.0%}"
        yield f"  {excerpt(pointer) or '(root)'}: {share} overruled; wanted {wanted} ({counts})"
        for source, value, _, wish in field.overruled[:_EXAMPLES]:
            yield f"    {source}: wrote {_spelled(value)}, wanted {_spelled_wanted(wish)}"
    if len(overruled) > _MAX_FIELDS_SHOWN:
        yield f"  Further fields, which --json lists: {len(overruled) - _MAX_FIELDS_SHOWN:,}."


def _problem_lines(findings: Findings) -> Iterator[str]:
    problems = list(findings.problems.items())
    if not problems:
        return
    yield "Not replayed:"
    for reason, (first, *others) in problems[:_MAX_PROBLEMS_SHOWN]:
        more = f" and {len(others):,} more" if others else ""
        yield f"  {first}{more}: {reason}"
    if hidden := sum(len(sources) for _, sources in problems[_MAX_PROBLEMS_SHOWN:]):
        yield f"  Further ones, which --json lists: {hidden:,}."
    yield ""


def _spelled(value: Json) -> str:
    return excerpt(json.dumps(value, ensure_ascii=False), _MAX_VALUE_LENGTH)


def _spelled_wanted(wanted: Wanted) -> str:
    return _spelled(wanted.text) if wanted.is_string else excerpt(wanted.text, _MAX_VALUE_LENGTH)


def as_json(findings: Findings) -> dict[str, object]:
    return {
        "ok": findings.is_complete,
        "schemas": list(map(_schema, findings.schemas())),
        "problems": [
            {"reason": reason, "sources": sources} for reason, sources in findings.problems.items()
        ],
        "summary": {
            "requests": findings.requests,
            "unconstrained_requests": findings.unconstrained_requests,
            "sampled": findings.sampled,
            "replayed": findings.replayed,
            "without_call": findings.without_call,
            "models": sorted(findings.models),
        },
    }


def _schema(summary: SchemaSummary) -> dict[str, object]:
    return {
        "kind": summary.schema.kind,
        "name": summary.schema.name,
        "source": summary.source,
        "answers": summary.answers,
        "fields": [_field(pointer, field) for pointer, field in summary.fields.items()],
    }


def _field(pointer: str, field: FieldSummary) -> dict[str, object]:
    return {
        "pointer": pointer,
        "values": field.values,
        "overruled": len(field.overruled),
        "wanted": [{**wanted._asdict(), "count": count} for wanted, count in field.wanted],
        "examples": [
            {**example._asdict(), "wanted": example.wanted.text}
            for example in field.overruled[:_EXAMPLES]
        ],
    }
