"""Turn vLLM's schema for a JSON list of tool calls into a program.

vLLM asks for `[{"name": "save", "parameters": {...}}, ...]` where a parser has no tag. It nests the
tools' schemas in one, where their references would break and one faulty tool would be the fault of
all. So the list is written here, and each tool is compiled as its own document.
"""

from __future__ import annotations

import json
from typing import NamedTuple

from vllm_structured_plugin.common import marks
from vllm_structured_plugin.common.compile_limits import Limits
from vllm_structured_plugin.common.constraint import JsonStyle
from vllm_structured_plugin.common.json_types import Json
from vllm_structured_plugin.compiler.emit import json_value, schemas
from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.program.instructions import Address


class Call(NamedTuple):
    name: str
    key: str  # "parameters" or "arguments"
    schema: Json


class Calls(NamedTuple):
    options: list[Call]
    is_single: bool  # whether the list has exactly one call


def recognise(schema: Json) -> Calls | None:
    """Match only the exact schema that vLLM builds from marked tools, so no keyword is lost."""
    match schema:
        case {"type": "array", "minItems": 1, "items": {"anyOf": [*branches], **item}, **rest}:
            is_single = rest == {"maxItems": 1}
            if item != {"type": "object"} or (rest and not is_single):
                return None
            options = [call for call in map(_call, branches) if call is not None]
            if options and len(options) == len(branches):
                return Calls(options, is_single)
    return None


def _call(branch: Json) -> Call | None:
    match branch:
        case {"properties": {"name": name, **others}, "required": ["name", str(key)], **rest}:
            if list(others) != [key] or rest not in ({}, {"type": "object"}):
                return None
            tool = marks.tool_of(others[key])
            if tool is not None and name == {"type": "string", "enum": [tool.name]}:
                return Call(tool.name, key, others[key])
    return None


def for_calls(calls: Calls, style: JsonStyle, limits: Limits) -> schemas.Linked:
    linker = schemas.Linker(limits)
    asm = linker.asm
    gap_rule = json_value.gap_rule(style)

    def gap(then: Address) -> Address:
        if gap_rule is None:
            return then
        return asm.call(asm.link(gap_rule), then)

    def syntax(*texts: str, then: Address) -> Address:
        """Write each of the texts, with optional white space after it."""
        for text in reversed(texts):
            then = asm.literal(op.SYNTAX, text.encode(), gap(then))
        return then

    after_call = asm.label()
    after_arguments = gap(syntax("}", then=after_call))
    names: dict[bytes, Address] = {}
    for call in calls.options:
        arguments = asm.call(linker.rule(call.schema, style), after_arguments)
        after_name = syntax('"', ",", json.dumps(call.key), ":", then=arguments)
        name = json_value.encode(json_value.escaped(call.name))
        names[name] = asm.fork((names.get(name, asm.fail), after_name))
    opening_quote = asm.literal(op.SYNTAX, b'"', asm.trie(op.VALUE, names))
    any_call = syntax("{", '"name"', ":", then=opening_quote)
    another = asm.fail if calls.is_single else syntax(",", then=any_call)
    close = asm.literal(op.SYNTAX, b"]", asm.done)
    asm.bind(after_call, asm.fork((close, another)))
    return linker.finish(syntax("[", then=any_call))
