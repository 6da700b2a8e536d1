"""Reads the calls that our tag has had written, where vLLM's parser would lose or garble some.

Those parsers look for calls with regexes that a bracket in a string, or many arguments, defeat. The
tag leaves the model one way to write a call, so there is nothing to guess or repair here.
"""

from __future__ import annotations

import json
import re
from collections.abc import Collection
from contextlib import suppress

import regex
from vllm.entrypoints.generate.base.protocol import (
    ExtractedToolCallInformation,
    FunctionCall,
    ToolCall,
)

from vllm_structured_plugin.compiler.emit.arguments.python_arguments import NAMED_KEY
from vllm_structured_plugin.integration.frontend.tool_calls import call_tags
from vllm_structured_plugin.integration.frontend.tool_calls.call_tags import CallFormat

_PYTHON = re.compile(
    rf"""\s*(?: (?P<quote>["'])(?P<string>(?:(?!(?P=quote))[^\\]|\\.)*+)(?P=quote)
              | (?P<key>{NAMED_KEY})= | (?P<other>{NAMED_KEY}|[^"']))""",
    re.VERBOSE | re.DOTALL,
)
_FUNCTION_GEMMA = re.compile(
    r"""\s*(?: <escape>(?P<string>.*?)<escape>
             | (?P<key>[^][{},:<]++): | (?P<other>[^][{},:<\s]+|[^<]))""",
    re.VERBOSE | re.DOTALL,
)
_NOT_AS_IN_JSON = re.compile(r'\\.|"')  # with every escape, so that none is split
_IN_JSON = {"\\'": "'", '"': '\\"', "True": "true", "False": "false", "None": "null", ")": "}"}
_DEPTHS = {"{": 1, "[": 1, "}": -1, "]": -1, ")": -1}


def calls_in(
    text: str, call_format: CallFormat, names: Collection[str]
) -> ExtractedToolCallInformation:
    """Read a whole output. A call that was cut off is left out, or is content if it is alone."""
    calls = []
    block = regex.search(call_tags.start_pattern(call_format), text)
    start = position = block.start() if block else len(text)
    before_arguments = re.compile(call_tags.name_pattern(call_format, names))
    with suppress(ValueError, RecursionError):
        while found := before_arguments.search(text, position):
            arguments, position = _arguments(text, found.end(), call_format.style)
            calls.append(ToolCall(function=FunctionCall(name=found[1], arguments=arguments)))
    content = (text[:start].rstrip() or None) if calls else text
    return ExtractedToolCallInformation(tools_called=bool(calls), tool_calls=calls, content=content)


def _arguments(text: str, position: int, style: str) -> tuple[str, int]:
    """Return the arguments that start at the position, as JSON, and where they end."""
    if style == "json":
        _, end = json.JSONDecoder().raw_decode(text, position)
        return text[position:end], end
    is_python = style != "function_gemma"
    parts = ["{"] if is_python else []
    depth = len(parts)
    while depth or not parts:
        found = (_PYTHON if is_python else _FUNCTION_GEMMA).match(text, position)
        if found is None:
            raise ValueError("The arguments do not end.")
        position = found.end()
        if other := found["other"]:
            parts.append(_IN_JSON.get(other, other))
            depth += _DEPTHS.get(other, 0)
        elif key := found["key"]:
            parts.append(json.dumps(key.strip()) + ":")
        elif is_python:
            string = _NOT_AS_IN_JSON.sub(
                lambda part: _IN_JSON.get(part[0], part[0]), found["string"]
            )
            parts.append(f'"{string}"')
        else:
            parts.append(json.dumps(found["string"]))
    return json.dumps(json.loads("".join(parts), strict=False), ensure_ascii=False), position
