"""The program for a JSON list of tool calls, which vLLM asks for where a parser has no tag.

vLLM nests the tools' schemas in one, where their references would break and one faulty tool would
be the fault of all. So the list is written here, and each tool is compiled as its own document.
"""

from __future__ import annotations

import json
from typing import NamedTuple

from vllm_structured_plugin import marks
from vllm_structured_plugin.codegen import json_value, schemas
from vllm_structured_plugin.config import Options
from vllm_structured_plugin.constraint import JsonStyle
from vllm_structured_plugin.program import instructions as op


class Call(NamedTuple):
    name: str
    key: str  # "parameters" or "arguments"
    schema: object


class Calls(NamedTuple):
    options: list[Call]
    is_single: bool


def recognise(schema: object) -> Calls | None:
    """Only the very schema that vLLM builds from marked tools: no other keyword may be lost."""
    match schema:
        case {"type": "array", "minItems": 1, "items": {"anyOf": [*branches], **item}, **rest} if (
            item == {"type": "object"} and rest in ({}, {"maxItems": 1})
        ):
            options = [call for call in map(_call, branches) if call]
            if options and len(options) == len(branches):
                return Calls(options, is_single=bool(rest))
    return None


def _call(branch: object) -> Call | None:
    match branch:
        case {"properties": {"name": name, **others}, "required": ["name", str(key)], **rest} if (
            list(others) == [key] and rest in ({}, {"type": "object"})
        ):
            tool = marks.tool_of(others[key])
            if tool and name == {"type": "string", "enum": [tool.name]}:
                return Call(tool.name, key, others[key])
    return None


def for_calls(calls: Calls, style: JsonStyle, limits: Options) -> schemas.Linked:
    linker = schemas.Linker(limits)
    asm, blanks = linker.asm, json_value.gap_rule(style)

    def gap(then: int) -> int:
        return asm.call(asm.link(blanks), then) if blanks else then

    def syntax(*tokens: str, then: int) -> int:
        for token in reversed(tokens):
            then = asm.literal(op.SYNTAX, token.encode(), gap(then))
        return then

    after_call = asm.label()
    call_end = gap(syntax("}", then=after_call))
    named = []
    for name, key, schema in calls.options:
        arguments = asm.call(linker.rule(schema, style), call_end)
        rest = asm.literal(op.SYNTAX, b'"', gap(syntax(",", json.dumps(key), ":", then=arguments)))
        spelled = json_value.encode(json.dumps(name, ensure_ascii=False)[1:-1])
        named.append(asm.literal(op.VALUE, spelled, rest))
    call = syntax("{", '"name"', ":", then=asm.literal(op.SYNTAX, b'"', asm.fork(named)))
    another = asm.fail if calls.is_single else syntax(",", then=call)
    asm.bind(after_call, asm.fork((asm.literal(op.SYNTAX, b"]", asm.done), another)))
    return linker.finish(syntax("[", then=call))
