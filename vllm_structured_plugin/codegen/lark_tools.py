"""Passes the marked schemas in a Lark grammar through our compiler, on their way to llguidance.

Mistral's parser writes each as a `%json` block. Only llguidance can say what it will take, so
there are several versions of the grammar, each of which asks less of the tools than the last.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from vllm_structured_plugin import marks
from vllm_structured_plugin.codegen import schemas
from vllm_structured_plugin.config import Options
from vllm_structured_plugin.constraint import JsonStyle
from vllm_structured_plugin.errors import Problem, RefusalError
from vllm_structured_plugin.meter import metered
from vllm_structured_plugin.schema import export
from vllm_structured_plugin.schema.forms import Plan

_BLOCK = re.compile(r"%json\s*(?=\{)")
_ANY_OBJECT = '{"type": "object"}'
_REFUSED = Problem("unsupported", "cannot be enforced in this Lark grammar.", "")


class Version(NamedTuple):
    text: str
    dropped: tuple[Problem, ...] = ()


class _Spellings(NamedTuple):
    """Of a part of the grammar, for each version."""

    full: Version
    plain: Version
    free: Version
    doubts: tuple[Problem, ...] = ()


def versions(
    grammar: str, style: JsonStyle, limits: Options
) -> tuple[list[Version], list[Problem]]:
    """The versions to try in turn, and what in the strict schemas is to blame if all fail."""
    if not marks.has_mark(grammar):
        return [Version(grammar)], []
    parts = list(_parts(grammar, style, limits))
    found = [
        _joined([part.full for part in parts]),
        _joined([part.plain for part in parts]),
        _joined([part.free for part in parts]),
    ]
    return list(dict.fromkeys(found)), [doubt for part in parts for doubt in part.doubts]


def _joined(parts: list[Version]) -> Version:
    dropped = dict.fromkeys(problem for part in parts for problem in part.dropped)
    return Version("".join(part.text for part in parts), tuple(dropped))


def _parts(grammar: str, style: JsonStyle, limits: Options) -> Iterator[_Spellings]:
    copied = position = 0
    while block := _BLOCK.search(grammar, position):
        try:
            schema, position = json.JSONDecoder().raw_decode(grammar, block.end())
        except ValueError:  # llguidance will say what is wrong with it
            position = block.end()
            continue
        if marks.tool_of(schema) or marks.is_answer(schema):
            yield _unchanged(grammar[copied : block.end()])
            spell = _lenient if schemas.style_for(schema, style).is_forgiven else _strict
            yield spell(schema, style, limits)
            copied = position
    yield _unchanged(grammar[copied:])


def _unchanged(text: str, doubts: tuple[Problem, ...] = ()) -> _Spellings:
    return _Spellings(Version(text), Version(text), Version(text), doubts)


def _strict(schema: object, style: JsonStyle, limits: Options) -> _Spellings:
    """Where our version would lose anything, llguidance enforces the client's own or refuses."""
    own = json.dumps(schema)
    try:
        full = _exported(schema, schemas.plan_for(schema, style, limits), limits, plain=False)
    except RefusalError as error:
        return _unchanged(own, schemas.named(schema, error.problems))
    if full.dropped and marks.is_answer(schema) and style.relax:
        return _Spellings(Version(own), full, full)
    if full.dropped:
        return _unchanged(own, full.dropped)
    return _Spellings(full, Version(own), Version(own))


def _lenient(schema: object, style: JsonStyle, limits: Options) -> _Spellings:
    try:
        plan = schemas.plan_for(schema, style, limits)
        full = _exported(schema, plan, limits, plain=False)
        plain = _exported(schema, plan, limits, plain=True)
    except RefusalError as error:
        free = Version(_ANY_OBJECT, schemas.named(schema, error.problems))
        return _Spellings(free, free, free)
    return _Spellings(full, plain, Version(_ANY_OBJECT, schemas.named(schema, (_REFUSED,))))


def _exported(schema: object, plan: Plan, limits: Options, *, plain: bool) -> Version:
    with metered(limits.max_expanded_size):
        written, lost = export.for_llguidance(plan, plain=plain)
    anything = "{}" if marks.is_answer(schema) else _ANY_OBJECT
    text = json.dumps(written) if isinstance(written, dict) else anything
    return Version(text, (*plan.dropped, *schemas.named(schema, lost)))
