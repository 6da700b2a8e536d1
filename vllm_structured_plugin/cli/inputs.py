"""Finds the constraints in a document: a schema, a request, a list of tools and the like."""

from __future__ import annotations

import json
from collections.abc import Iterator

from vllm_structured_plugin.cli import tools
from vllm_structured_plugin.cli.files import InputError, parse_json
from vllm_structured_plugin.cli.found import ALL_FIELDS, CONSTRAINT_FIELDS, Found
from vllm_structured_plugin.common.json_types import Json, JsonObject
from vllm_structured_plugin.compiler.schema.keywords import KEYWORDS, TYPES

# The keys under which a request holds a constraint: directly, or one level down under "format".
_HOLDERS = ("response_format", "structured_outputs", "tools", "extra_body", "sampling_params")
_FORMAT_HOLDERS = ("text", "output_config")  # of /v1/responses and /v1/messages
_SIGNS_OF_A_REQUEST = ("messages", "prompt", "input", "token_ids", "model")
_ENVELOPES = ("body", "request", "request_body", "params", "result")  # of batches, logs and MCP
_SCHEMA_KEYWORDS = KEYWORDS.keys()
# A log's entry may have a "type" or a "format" of its own.
_SIGNS_OF_A_SCHEMA = _SCHEMA_KEYWORDS - {"type", "format"}
_MAX_KEYS_SHOWN = 8


def is_request(document: Json) -> bool:
    document = _unwrapped(document)
    return isinstance(document, dict) and _is_request_with(document, _SIGNS_OF_A_REQUEST)


def body_of(request: JsonObject) -> JsonObject:
    """Return a request's fields as they reach the server."""
    request = _unwrapped(request)
    return {**request, **_extra_body(request)}


def within(document: Json) -> Iterator[Found]:
    """Yield the constraints in a document, or raise InputError."""
    is_mcp_message = isinstance(document, dict) and "jsonrpc" in document
    document = _unwrapped(document)
    if is_mcp_message and "tools" not in document:
        return  # of an MCP session, only the reply to `tools/list` holds schemas
    if isinstance(document, list):
        if all(isinstance(item, str) for item in document):
            yield Found.of_fields({"choice": document})
        else:
            yield from tools.within(document)
    elif not isinstance(document, dict):  # `true` is a schema, and the compiler refuses the rest
        yield Found.of_fields({"json": json.dumps(document)})
    elif _is_request_with(document, (*_HOLDERS, *_FORMAT_HOLDERS, *_SIGNS_OF_A_REQUEST)):
        yield from _within_request(document)
    elif tools.is_tool(document):
        yield from tools.within([document])
    else:
        yield _single_constraint(document)


def _is_request_with(document: JsonObject, keys: tuple[str, ...]) -> bool:
    """Return whether the document has one of the keys, and no keyword of a schema."""
    return any(key in document for key in keys) and _SCHEMA_KEYWORDS.isdisjoint(document)


def _unwrapped(document: Json) -> Json:
    """Return what a batch's line, a log's entry or an MCP reply wraps, or else the document."""
    if not isinstance(document, dict):
        return document
    if any(key in document for key in (*_HOLDERS, "messages")):  # a request
        return document
    if document.get("type") in TYPES or not _SIGNS_OF_A_SCHEMA.isdisjoint(document):  # a schema
        return document
    for key in _ENVELOPES:
        inner = document.get(key)
        if isinstance(inner, str) and inner.startswith("{"):  # web servers log a body as a string
            inner = parse_json(inner)
        if isinstance(inner, dict):
            return _unwrapped(inner)
    return document


def _within_request(request: JsonObject) -> Iterator[Found]:
    extra_body = _extra_body(request)
    request = {**request, **extra_body}
    if added := list(_tools_in_input(request.get("input"))):
        given = request.get("tools")
        request["tools"] = [*given, *added] if isinstance(given, list) else added
    for key in (*_HOLDERS, *_FORMAT_HOLDERS):
        if key == "extra_body":
            continue
        location = f"extra_body {key}" if key in extra_body else key
        for found in _under_key(request, key):
            extra_args = found.extra_args or request.get("vllm_xargs")
            if not isinstance(extra_args, dict | None):
                raise InputError('has "vllm_xargs" that is not an object')
            yield found._replace(label=f"{location} {found.label}".strip(), extra_args=extra_args)


def _extra_body(request: JsonObject) -> JsonObject:
    """Return the fields that OpenAI's client adds to the others."""
    extra_body = request.get("extra_body")
    return extra_body if isinstance(extra_body, dict) else {}


def _tools_in_input(items: Json) -> Iterator[Json]:
    """Yield the tools that a request to /v1/responses adds or loads in its conversation."""
    for item in items if isinstance(items, list) else ():
        match item:
            case {"type": "additional_tools" | "tool_search_output", "tools": list(added)}:
                yield from added


def _under_key(request: JsonObject, key: str) -> Iterator[Found]:
    held = request.get(key)
    if key in _FORMAT_HOLDERS:
        held = held.get("format") if isinstance(held, dict) else None
    asks_for_free_text = isinstance(held, dict) and held.get("type") == "text"
    if not held or asks_for_free_text:
        return
    if key == "tools" and isinstance(held, list):
        tool_choice = None  # a bare list of tools, such as an MCP server's
        if is_request(request):
            tool_choice = request.get("tool_choice") or "auto"
        yield from tools.within(held, tool_choice)
    elif key == "sampling_params" and isinstance(held, dict):
        yield from _within_request({**held, "vllm_xargs": held.get("extra_args")})
    else:
        yield from within(held)


def _single_constraint(document: JsonObject) -> Found:
    """Read a `response_format`, a structural tag, `structured_outputs` or a schema."""
    match document.get("type"):
        case "json_schema":
            wrapper = document.get("json_schema", document)  # /v1/responses has it flat
            if not isinstance(wrapper, dict) or "schema" not in wrapper:
                raise InputError('is a response_format with no "schema" in its "json_schema"')
            return Found.of_schema(wrapper["schema"])
        case "json_object":
            return Found.of_fields({"json_object": True})
        case "structural_tag":
            return Found.of_fields({"structural_tag": document})
        case None if "schema" in document:
            return Found.of_schema(document["schema"])
    if _is_structured_outputs(document):
        fields_set = [field for field in CONSTRAINT_FIELDS if document.get(field) is not None]
        if len(fields_set) != 1:
            raise InputError(f"must set exactly one of {', '.join(CONSTRAINT_FIELDS)}")
        return Found.of_fields(document)
    if document and _SCHEMA_KEYWORDS.isdisjoint(document):
        keys = ", ".join(list(document)[:_MAX_KEYS_SHOWN])
        raise InputError(f"has no keyword that constrains anything, only {keys}")
    return Found.of_schema(document)


def _is_structured_outputs(document: JsonObject) -> bool:
    has_constraint = any(field in document for field in CONSTRAINT_FIELDS)
    return has_constraint and all(key in ALL_FIELDS for key in document)
