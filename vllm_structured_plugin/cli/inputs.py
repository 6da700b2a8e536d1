"""Finds the constraints in a document: a schema, a request, a list of tools and the like."""

from __future__ import annotations

import json
from collections.abc import Iterator
from types import SimpleNamespace
from typing import NamedTuple

from vllm_structured_plugin import marks
from vllm_structured_plugin.cli.files import InputError, parse_json
from vllm_structured_plugin.integration.shared.params import JSON_SETTINGS
from vllm_structured_plugin.schema.keywords import FORMS, TYPES

_FIELDS = ("json", "json_object", "regex", "choice", "grammar", "structural_tag")
_HOLDERS = ("response_format", "structured_outputs", "tools", "extra_body", "sampling_params")
_FORMAT_HOLDERS = ("text", "output_config")  # of /v1/responses and /v1/messages
_SIGNS_OF_A_REQUEST = ("messages", "prompt", "input", "token_ids", "model")
_ENVELOPES = ("body", "request", "request_body", "params", "result")  # of batches, logs and MCP
_SCHEMA_ONLY = FORMS.keys() - {"type", "format"}
_ARGUMENTS = ("parameters", "input_schema", "inputSchema")


class Found(NamedTuple):
    label: str  # which part of the source, if it has several
    fields: SimpleNamespace  # as in a request's `structured_outputs`
    is_only_offered: bool = False  # a tool whose schema vLLM does not send with this request


def of_fields(label: str = "", **fields: object) -> Found:
    return Found(label, SimpleNamespace(**{**dict.fromkeys((*_FIELDS, "extra_args")), **fields}))


def of_schema(schema: object, label: str = "") -> Found:
    return of_fields(label, json=schema if isinstance(schema, str) else json.dumps(schema))


def is_request(document: object) -> bool:
    document = _opened(document)
    return isinstance(document, dict) and _is_no_schema(document, _SIGNS_OF_A_REQUEST)


def within(document: object) -> Iterator[Found]:
    is_mcp = isinstance(document, dict) and "jsonrpc" in document
    document = _opened(document)
    if is_mcp and not (isinstance(document, dict) and "tools" in document):
        return  # another message of the session
    if isinstance(document, list):
        if all(isinstance(item, str) for item in document):
            yield of_fields(choice=document)
        else:
            yield from _tools(document, None)
    elif not isinstance(document, dict):
        yield of_fields(json=json.dumps(document))
    elif _is_no_schema(document, (*_HOLDERS, *_FORMAT_HOLDERS, *_SIGNS_OF_A_REQUEST)):
        yield from _request(document)
    elif document.get("type") == "function" or (
        "type" not in document and "name" in document and document.keys() & _ARGUMENTS
    ):
        yield from _tools([document], None)
    else:
        yield _constraint(document)


def _is_no_schema(document: dict[str, object], keys: tuple[str, ...]) -> bool:
    """Whether it has one of the keys, and nothing that a schema would have."""
    return not document.keys().isdisjoint(keys) and FORMS.keys().isdisjoint(document)


def _opened(document: object) -> object:
    """What a batch's line, a log's entry or an MCP reply wraps."""
    if not isinstance(document, dict) or not document.keys().isdisjoint((*_HOLDERS, "messages")):
        return document
    # A log's entry may have a "type" or a "format" of its own.
    if document.get("type") in TYPES or not _SCHEMA_ONLY.isdisjoint(document):
        return document
    for key in _ENVELOPES:
        inner = document.get(key)
        if isinstance(inner, str) and inner.startswith("{"):
            inner = parse_json(inner)
        if isinstance(inner, dict):
            return _opened(inner)
    return document


def _request(request: dict[str, object]) -> Iterator[Found]:
    extra_body = request.get("extra_body")
    nested = extra_body if isinstance(extra_body, dict) else {}
    request = {**request, **nested}  # as OpenAI's client sends it
    for key in (*_HOLDERS, *_FORMAT_HOLDERS):
        held = request.get(key)
        if key in _FORMAT_HOLDERS:
            held = held.get("format") if isinstance(held, dict) else None
        if (
            not held
            or key == "extra_body"
            or (isinstance(held, dict) and held.get("type") == "text")
        ):
            continue
        if key == "tools" and isinstance(held, list):
            choice = (request.get("tool_choice") or "auto") if is_request(request) else None
            constraints = _tools(held, choice)
        elif key == "sampling_params" and isinstance(held, dict):
            constraints = _request({**held, "vllm_xargs": held.get("extra_args")})
        else:
            constraints = within(held)
        for found in constraints:
            options = found.fields.extra_args or request.get("vllm_xargs")
            if not isinstance(options, dict | None):
                raise InputError('has "vllm_xargs" that is not an object')
            found.fields.extra_args = options
            place = f"extra_body {key}" if key in nested else key
            yield found._replace(label=f"{place} {found.label}".strip())


def _constraint(document: dict[str, object]) -> Found:
    form = document.get("type")
    if form == "json_schema":
        wrapper = document.get("json_schema", document)
        if not isinstance(wrapper, dict) or "schema" not in wrapper:
            raise InputError('is a response_format with no "schema" in its "json_schema"')
        return of_schema(wrapper["schema"])
    if form == "json_object":
        return of_fields(json_object=True)
    if form == "structural_tag":
        return of_fields(structural_tag=document)
    if form is None and "schema" in document:
        return of_schema(document["schema"])
    if document.keys() & _FIELDS and document.keys() <= {*_FIELDS, *JSON_SETTINGS}:
        if sum(document.get(field) is not None for field in _FIELDS) != 1:
            raise InputError(f"must set exactly one of {', '.join(_FIELDS)}")
        return of_fields("", **document)
    if document and FORMS.keys().isdisjoint(document):
        raise InputError(
            f"has no keyword that constrains anything, only {', '.join(list(document)[:8])}"
        )
    return of_schema(document)


def _tools(tools: list[object], choice: object) -> Iterator[Found]:
    """`choice` is the request's `tool_choice`, or None for tools outside a request."""
    for index, tool in enumerate(tools):
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if not (isinstance(tool, dict) and isinstance(function, dict)):
            raise InputError(f"item {index} is not a tool")
        if isinstance(members := function.get("tools"), list):  # a namespace
            yield from _tools(members, choice)
        elif "name" in function:
            yield _tool(function, choice)
        elif tool.get("type", "function") == "function":  # a built-in tool has no name or schema
            raise InputError(f'tool {index} has no "name"')


def _tool(function: dict[str, object], choice: object) -> Found:
    name, strict = str(function["name"]), function.get("strict")
    schema = next((function[key] for key in _ARGUMENTS if function.get(key) is not None), None)
    is_sent = _is_sent(name, strict, choice)
    if isinstance(schema, dict | None):  # a tool that is not sent cannot get its request refused
        schema = marks.as_tool(schema, marks.Tool(name, strict is True and is_sent))
    return of_schema(schema, name)._replace(is_only_offered=not is_sent)


def _is_sent(name: str, strict: object, choice: object) -> bool:
    if isinstance(choice, dict):
        chosen = choice.get("function", choice)
        if isinstance(chosen, dict) and chosen.get("name", name) != name:
            return False
        choice = choice.get("mode", choice.get("type"))
    if choice == "auto":
        return strict is True
    return choice is None or (choice != "none" and strict is not False)
