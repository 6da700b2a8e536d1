"""Translates a conversation of /v1/responses or /v1/messages into that of a chat.

Those two routes give no logprobs for tool calls, or none at all.
"""

from __future__ import annotations

import json
from collections.abc import Iterator

from vllm_structured_plugin.cli.files import InputError
from vllm_structured_plugin.common.json_types import Json, JsonObject


def is_anthropic(request: JsonObject) -> bool:
    match request:
        case {"system": _} | {"output_config": _} | {"tools": [{"input_schema": _}, *_]}:
            return "messages" in request
    return False


def of_responses(request: JsonObject) -> JsonObject:
    """Return the chat's fields, but for the constraint. Raises InputError."""
    if request.get("previous_response_id"):
        raise InputError("continues a response that only its server has")
    given = request["input"]
    messages = _system(request.get("instructions"))
    for item in given if isinstance(given, list) else [{"role": "user", "content": given}]:
        match item:
            case {
                "type": "function_call",
                "call_id": call_id,
                "name": name,
                "arguments": arguments,
            }:
                _add_call(messages, call_id, name, arguments)
            case {"type": "function_call_output", "call_id": call_id, "output": output}:
                messages.append(_tool_result(call_id, output))
            case {"type": "reasoning"}:
                pass  # chat templates leave earlier reasoning out
            case {"role": role, "content": content}:
                messages.append({"role": role, "content": _content(content)})
            case _:
                raise _unknown(item)
    reasoning = request.get("reasoning")
    return {
        "messages": messages,
        "max_tokens": request.get("max_output_tokens"),
        "reasoning_effort": reasoning.get("effort") if isinstance(reasoning, dict) else None,
        "prompt": None,  # that names a stored template
    }


def of_anthropic(request: JsonObject) -> JsonObject:
    """Return the chat's fields, but for the constraint. Raises InputError."""
    messages = _system(request.get("system"))
    for message in _as_list(request["messages"]):
        match message:
            case {"role": role, "content": str(text)}:
                messages.append({"role": role, "content": text})
            case {"role": role, "content": list(blocks)}:
                _add_blocks(messages, role, blocks)
            case _:
                raise _unknown(message)
    return {"messages": messages, "stop": request.get("stop_sequences")}


def tools_of(request: JsonObject) -> list[JsonObject]:
    """Return the tools of either API as a chat has them. Raises InputError."""
    return list(map(_tool, _as_list(request.get("tools") or [])))


def _tool(tool: Json) -> JsonObject:
    match tool:
        case {"input_schema": parameters}:
            fields = {**tool, "parameters": parameters}
        case {"type": "function"}:
            fields = tool
        case _:
            raise _unknown(tool)
    names = ("name", "description", "parameters", "strict")
    function = {name: fields[name] for name in names if fields.get(name) is not None}
    return {"type": "function", "function": function}


def _add_blocks(messages: list[JsonObject], role: Json, blocks: list[Json]) -> None:
    calls, others = [], []
    for block in blocks:
        match block:
            case {"type": "tool_use", "id": call_id, "name": name, "input": arguments}:
                calls.append((call_id, name, json.dumps(arguments)))
            case {"type": "tool_result", "tool_use_id": call_id}:
                messages.append(_tool_result(call_id, block.get("content", "")))
            case {"type": "thinking" | "redacted_thinking"}:
                pass
            case _:
                others.append(block)
    if others:
        messages.append({"role": role, "content": _content(others)})
    for call in calls:
        _add_call(messages, *call)


def _system(content: Json) -> list[JsonObject]:
    return [{"role": "system", "content": _content(content)}] if content else []


def _add_call(messages: list[JsonObject], call_id: Json, name: Json, arguments: Json) -> None:
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": ""})
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
    messages[-1].setdefault("tool_calls", []).append(call)


def _tool_result(call_id: Json, content: Json) -> JsonObject:
    return {"role": "tool", "tool_call_id": call_id, "content": _content(content)}


def _content(content: Json) -> str | list[JsonObject]:
    return content if isinstance(content, str) else list(_parts(_as_list(content)))


def _parts(parts: list[Json]) -> Iterator[JsonObject]:
    for part in parts:
        match part:
            case {"type": "text" | "input_text" | "output_text", "text": text}:
                yield {"type": "text", "text": text}
            case {"image_url": str(url)} | {"type": "image", "source": {"url": str(url)}}:
                yield {"type": "image_url", "image_url": {"url": url}}
            case {"type": "image", "source": {"media_type": media_type, "data": data}}:
                yield {
                    "type": "image_url",
                    "image_url": {"url": f"data:{media_type};base64,{data}"},
                }
            case _:
                raise _unknown(part)


def _as_list(given: Json) -> list[Json]:
    if not isinstance(given, list):
        raise _unknown(given)
    return given


def _unknown(item: Json) -> InputError:
    kind = item.get("type", "object") if isinstance(item, dict) else type(item).__name__
    return InputError(f'has an item of type "{kind}", which cannot be replayed as a chat')
