"""Keeps the functions' schemas in gpt-oss's tag, which vLLM empties beside a built-in tool."""

from __future__ import annotations

import json
from collections.abc import Callable

from vllm.tool_parsers.utils import get_function_tools

from vllm_structured_plugin.common.json_types import JsonObject
from vllm_structured_plugin.integration.frontend.tool_calls import call_tags, requests
from vllm_structured_plugin.integration.frontend.tool_calls.requests import Request

_BEFORE_RECIPIENT = "((<|channel|>commentary OR <|channel|>analysis OR <|channel|>final))?~to="
_BUILT_IN_CALL = call_tags.sequence(
    [
        *call_tags.parts(_BEFORE_RECIPIENT),
        {"type": "regex", "pattern": r"(?!functions\b)[\w.-]+"},
        *call_tags.parts("((  OR <|channel|> OR <|constrain|> OR <|message|>))"),
        {"type": "any_text", "excludes": ["<|start|>", "<|end|>", "to=functions"]},
        *call_tags.parts("((<|end|>))?"),
    ]
)


def with_tag(request: Request, write_tag: Callable[[Request], Request]) -> Request:
    """Have vLLM write the tag for the functions alone, and add a call to anything else."""
    functions = get_function_tools(request.tools or ())
    has_built_in = len(functions) < len(request.tools or ())
    if not (functions and has_built_in):
        return write_tag(request)
    given = request.structured_outputs
    with requests.with_tools_of(request, request.model_copy(update={"tools": functions})):
        write_tag(request)
    written = request.structured_outputs
    is_named = requests.named_tool(request) is not None
    if written is not given and written and written.structural_tag and not is_named:
        tag = json.loads(written.structural_tag, object_hook=_with_built_in_calls)
        written.structural_tag = json.dumps(tag)
    return request


def _with_built_in_calls(part: JsonObject) -> JsonObject:
    match part:
        case {"type": "or", "elements": [{"begin": str(begin)}, *_]} if "to=functions." in begin:
            return {**part, "elements": [*part["elements"], _BUILT_IN_CALL]}
    return part
