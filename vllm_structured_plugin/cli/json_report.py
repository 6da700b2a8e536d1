"""Builds the report that `check --json` prints. Its keys are public: see docs/check.md."""

from __future__ import annotations

from typing import get_args

from vllm_structured_plugin.cli.results import Report, Result, Status
from vllm_structured_plugin.common.errors import Problem

_PROBLEM_KEYS = ("category", "reason", "pointer", "keyword", "tool")


def as_json(report: Report) -> dict[str, object]:
    return {
        "ok": report.is_ok,
        "results": [_result(result, report.text) for result in report.results],
        "summary": _summary(report),
    }


def _result(result: Result, text: str | None) -> dict[str, object]:
    fields: dict[str, object] = {
        "source": result.source,
        "kind": result.kind,
        "status": result.status,
        "problems": [_problem(problem) for problem in result.problems],
        "cautions": [_problem(problem) for problem in result.cautions],
        "hash": result.digest,
        "runs_on": result.runs_on,
        "changes": sorted(result.changes),
        "count": result.count,
    }
    if text is not None and result.is_compiled:
        if result.mismatch is None:
            fields["text"] = {"allowed": True}
        else:
            fields["text"] = {"allowed": False, **result.mismatch._asdict()}
    return fields


def _problem(problem: Problem) -> dict[str, object]:
    return {key: getattr(problem, key) for key in _PROBLEM_KEYS}


def _summary(report: Report) -> dict[str, object]:
    reasons = [{**reason._asdict(), "count": count} for reason, count in report.reasons().items()]
    return {
        "constraints": report.with_repeats,
        "distinct": len(report.results),
        "unconstrained_requests": report.unconstrained_requests,
        "only_offered": report.only_offered,
        **{status: len(report.with_status(status)) for status in get_args(Status)},
        "cautioned": report.cautioned,
        "reasons": reasons,
        "changes": report.changes(),
        "runs_on": report.runs_on(),
    }
