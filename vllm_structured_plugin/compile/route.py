"""Picks what will run a constraint, and translates the constraint for it."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, replace
from typing import Any

from vllm_structured_plugin.codegen import (
    gbnf,
    gbnf_syntax,
    lark_ends,
    lark_tools,
    regular,
    schemas,
    tag_syntax,
    tags,
    tool_calls,
)
from vllm_structured_plugin.config import Options
from vllm_structured_plugin.constraint import Change, Constraint, JsonStyle
from vllm_structured_plugin.engines.matcher import EngineName
from vllm_structured_plugin.errors import Problem, RefusalError, over_limit, refusal
from vllm_structured_plugin.meter import metered
from vllm_structured_plugin.program import distances
from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.program.assembler import Assembler
from vllm_structured_plugin.program.instructions import Program
from vllm_structured_plugin.schema import export

_STRING = re.compile(r'"(?:[^"\\]+|\\.)*+"?', re.DOTALL)
_BRACKET = re.compile(r"[][{}]")
_NOT_STEERABLE = (
    '"finish_within_budget" does not work with Lark grammars, nor with the GBNF grammars and '
    "structural tags that only xgrammar reads. Set it to false for this request."
)


@dataclass(frozen=True)
class Source:
    """A grammar for llguidance or xgrammar."""

    engine: EngineName
    syntax: str
    text: str


@dataclass(frozen=True)
class Translation:
    target: Program | Source
    dropped: tuple[Problem, ...] = ()
    changes: frozenset[Change] = frozenset()
    cautions: tuple[Problem, ...] = ()
    fallback: Translation | RefusalError | None = None  # for when the library refuses the Source


def translate(constraint: Constraint, limits: Options) -> Translation:
    """Raises RefusalError. It does not bound its own time or memory: the sandbox does."""
    try:
        with metered(limits.max_expanded_size):
            found = _translate(constraint, limits)
    except RecursionError:
        raise named(constraint, _too_deep(limits)) from None
    except UnicodeEncodeError:
        broken = refusal("invalid", "holds half of a surrogate pair, which is not a character.")
        raise named(constraint, broken) from None
    except RefusalError as error:
        raise named(constraint, error) from None
    if not constraint.steerable:
        return found
    if isinstance(found.target, Source):
        raise refusal("unsupported", _NOT_STEERABLE)
    return replace(found, target=distances.measured(found.target))


def _translate(constraint: Constraint, limits: Options) -> Translation:
    text = constraint.text
    if constraint.kind == "regex":
        return Translation(regular.for_regex(text))
    if constraint.kind == "grammar":
        text = text.removeprefix("\ufeff")
        if not gbnf_syntax.is_gbnf(text):
            lark_ends.check(text)
            return _lark(text, constraint.style, limits)
        if gbnf.is_supported(text):
            return Translation(gbnf.for_grammar(text))
        return Translation(Source("xgrammar", "gbnf", text))
    document = _parse_json(text, limits)
    if constraint.kind == "choice":
        return Translation(_choice(document, limits))
    if constraint.kind == "json":
        if calls := tool_calls.recognise(document):
            return Translation(*tool_calls.for_calls(calls, constraint.style, limits))
        return Translation(*schemas.for_schema(document, constraint.style, limits))
    root = tag_syntax.parse(document)
    if tags.is_supported(root):
        return Translation(*tags.for_tag(root, constraint.style, limits))
    return _tag_for_xgrammar(root, constraint, limits)


def _lark(text: str, style: JsonStyle, limits: Options) -> Translation:
    versions, doubts = lark_tools.versions(text, style, limits)
    found: Translation | RefusalError | None = RefusalError(*doubts) if doubts else None
    for grammar, dropped in reversed(versions):
        found = Translation(Source("llguidance", "lark", grammar), dropped, fallback=found)
    assert isinstance(found, Translation)
    return found


def _parse_json(text: str, limits: Options) -> Any:
    depth = 0
    for bracket in _BRACKET.findall(_STRING.sub("", text)):
        depth += 1 if bracket in "[{" else -1
        if depth > limits.max_nesting:
            raise _too_deep(limits)
    try:
        return json.loads(text)
    except ValueError as error:
        raise refusal("invalid", f"is not valid JSON: {error}.") from None


def _choice(choices: Any, limits: Options) -> Program:
    if not (choices and isinstance(choices, list) and all(isinstance(c, str) for c in choices)):
        raise refusal("invalid", "must be a list of one or more strings.")
    if len(choices) > limits.max_choices:
        raise over_limit(f"lists {len(choices):,} choices", "max_choices", limits.max_choices)
    assembler = Assembler()
    return assembler.finish(assembler.one_of(op.VALUE, map(str.encode, choices), assembler.done))


def _tag_for_xgrammar(
    root: tag_syntax.Format, constraint: Constraint, limits: Options
) -> Translation:
    """Its schemas go through our compiler first, because xgrammar skips what it does not know."""
    dropped: list[Problem] = []
    refused: list[Problem] = []
    changes: set[Change] = set()
    for part in root.walk():
        if part.kind != "json_schema":
            continue
        given = part.fields["json_schema"]
        style = schemas.style_for(given, tags.style_of(part, constraint.style))
        with tags.located(part, part.schema_field):
            plan = schemas.plan_for(given, style, limits)
            schema, lost = export.for_xgrammar(plan)
        left_out = [tags.within(part, part.schema_field, p) for p in schemas.named(given, lost)]
        if style.whitespace_pattern is not None or not style.max_whitespace:
            reason = "cannot have its white space ruled out or patterned in this kind of tag."
            left_out.append(Problem("unsupported", reason, part.pointer, "json_schema"))
        if not (style.relax or style.is_forgiven):
            refused += left_out
        dropped += [tags.within(part, part.schema_field, p) for p in plan.dropped] + left_out
        changes |= plan.changes
        part.fields.update(
            json_schema=schema, any_order=False, max_whitespace_cnt=max(style.max_whitespace, 1)
        )
    if refused:
        raise RefusalError(*dict.fromkeys(refused))
    text = json.dumps({"type": "structural_tag", "format": root.fields})
    source = Source("xgrammar", "tag", text)
    return Translation(source, tuple(dict.fromkeys(dropped)), frozenset(changes))


def _too_deep(limits: Options) -> RefusalError:
    return over_limit("is nested too deeply", "max_nesting", limits.max_nesting)


def named(constraint: Constraint, error: RefusalError) -> RefusalError:
    """A problem with no place of its own is about the request's field as a whole."""
    return RefusalError(
        *(
            replace(p, keyword=constraint.kind) if p.pointer is None and p.keyword is None else p
            for p in error.problems
        )
    )
