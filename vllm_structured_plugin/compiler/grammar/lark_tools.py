"""Turn a Lark grammar with marked schemas into the grammars that llguidance is to try.

Mistral's parser writes each schema as a `%json` block. It goes through our schema compiler, and is
exported in the form that llguidance reads. Only llguidance can say what it will take, so there are
up to three versions of the grammar, each of which enforces less than the one before.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import NamedTuple

from vllm_structured_plugin.common import marks
from vllm_structured_plugin.common.compile_limits import Limits
from vllm_structured_plugin.common.constraint import JsonStyle
from vllm_structured_plugin.common.errors import Problem, RefusalError
from vllm_structured_plugin.common.json_types import Json
from vllm_structured_plugin.common.meter import metered
from vllm_structured_plugin.compiler.emit import schemas
from vllm_structured_plugin.compiler.grammar import lark_lexer
from vllm_structured_plugin.compiler.grammar.lark_lexer import Kind
from vllm_structured_plugin.compiler.schema.plan import export
from vllm_structured_plugin.compiler.schema.plan.forms import Plan

_ANY_ARGUMENTS = json.dumps(schemas.ANY_ARGUMENTS)
_ANY_ANSWER = "{}"
_REFUSED = Problem("unsupported", "cannot be enforced in this Lark grammar.", "")


class Version(NamedTuple):
    text: str
    dropped: tuple[Problem, ...] = ()


class _Part(NamedTuple):
    """A part is a marked schema, or the text between two, as it stands in each version."""

    first: Version
    second: Version
    last: Version
    to_blame: tuple[Problem, ...] = ()


def versions(grammar: str, style: JsonStyle, limits: Limits) -> tuple[list[Version], list[Problem]]:
    """Return the versions in the order to try them, and the problems to report if all fail."""
    if not marks.has_mark(grammar):
        return [Version(grammar)], []
    parts = list(_parts(grammar, style, limits))
    by_version = zip(*((part.first, part.second, part.last) for part in parts), strict=True)
    to_try = list(dict.fromkeys(map(_joined, by_version)))
    return to_try, [problem for part in parts for problem in part.to_blame]


def _joined(parts: tuple[Version, ...]) -> Version:
    dropped = schemas.deduplicated(problem for part in parts for problem in part.dropped)
    return Version("".join(part.text for part in parts), dropped)


def _parts(grammar: str, style: JsonStyle, limits: Limits) -> Iterator[_Part]:
    between: list[str] = []
    for lexeme in lark_lexer.lexemes(grammar):
        is_schema = lexeme.kind is Kind.JSON and between[-1].startswith("%json")
        schema = json.loads(lexeme.text) if is_schema else None
        if not (marks.tool_of(schema) or marks.is_answer(schema)):
            between.append(lexeme.text)
            continue
        yield _unchanged("".join(between))
        between.clear()
        if schemas.style_for(schema, style).is_best_effort:
            yield _best_effort(schema, style, limits)
        else:
            yield _strict(schema, style, limits)
    yield _unchanged("".join(between))


def _unchanged(text: str, to_blame: tuple[Problem, ...] = ()) -> _Part:
    version = Version(text)
    return _Part(version, version, version, to_blame)


def _strict(schema: Json, style: JsonStyle, limits: Limits) -> _Part:
    """Export a strict schema. If that would lose anything, llguidance gets the client's own."""
    own = Version(json.dumps(schema))
    try:
        full = _exported(schema, schemas.plan_for(schema, style, limits), limits, plain=False)
    except RefusalError as error:
        return _unchanged(own.text, to_blame=schemas.named(schema, error.problems))
    if not full.dropped:
        return _Part(first=full, second=own, last=own)
    if marks.is_answer(schema) and style.relax:
        return _Part(first=own, second=full, last=full)
    return _unchanged(own.text, to_blame=full.dropped)


def _best_effort(schema: Json, style: JsonStyle, limits: Limits) -> _Part:
    """Try the full export, then the plain one, then any object, so that nothing is refused."""
    try:
        plan = schemas.plan_for(schema, style, limits)
        full = _exported(schema, plan, limits, plain=False)
        plain = _exported(schema, plan, limits, plain=True)
    except RefusalError as error:
        free = Version(_ANY_ARGUMENTS, schemas.named(schema, error.problems))
        return _Part(first=free, second=free, last=free)
    free = Version(_ANY_ARGUMENTS, schemas.named(schema, [_REFUSED]))
    return _Part(first=full, second=plain, last=free)


def _exported(schema: Json, plan: Plan, limits: Limits, *, plain: bool) -> Version:
    with metered(limits.max_expanded_size):
        exported, lost = export.for_llguidance(plan, plain=plain)
    if isinstance(exported, dict):
        text = json.dumps(exported)
    else:  # the schema `true`
        text = _ANY_ANSWER if marks.is_answer(schema) else _ANY_ARGUMENTS
    return Version(text, (*plan.dropped, *schemas.named(schema, lost)))
