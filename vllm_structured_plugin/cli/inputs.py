"""Finds the constraints in what `check` is given."""

from __future__ import annotations

import importlib
import json
import os
import re
import sys
from collections.abc import Iterator
from functools import reduce
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from vllm_structured_plugin.cli.files import InputError, parse_json, parse_yaml, read_text
from vllm_structured_plugin.program.gbnf_syntax import is_gbnf
from vllm_structured_plugin.schema.keywords import FORMS

KINDS = ("json", "yaml", "regex", "grammar")
_BY_SUFFIX = {
    **dict.fromkeys((".json",), "json"),
    **dict.fromkeys((".yaml", ".yml"), "yaml"),
    **dict.fromkeys((".regex", ".re"), "regex"),
    **dict.fromkeys((".gbnf", ".ebnf", ".lark"), "grammar"),
}
_FIELDS = ("json", "json_object", "regex", "choice", "grammar", "structural_tag")
_HOLDERS = ("response_format", "structured_outputs", "tools", "text", "extra_body")
_ARGUMENTS = ("parameters", "input_schema", "inputSchema")
_SETTINGS = ("disable_any_whitespace", "disable_additional_properties", "whitespace_pattern")
_MODEL = re.compile(r"([\w.]+|.+\.py):([\w.]+)")
_LARK_START = re.compile(r"^[?!]?start\s*:", re.MULTILINE)
_JSON_START = re.compile(r'\s*(?:\{|\[\s*["{\]]|//|/\*|(?:true|false)\s*$)')


class Found(NamedTuple):
    label: str  # which part of the source, if it has several
    fields: SimpleNamespace  # as in a request's `structured_outputs`


def of_fields(label: str = "", **fields: Any) -> Found:
    return Found(label, SimpleNamespace(**{**dict.fromkeys((*_FIELDS, "extra_args")), **fields}))


def load(source: str, kind: str | None) -> list[Found]:
    if (model := _MODEL.fullmatch(source)) and not os.path.exists(source):
        return [_schema("", _model_schema(*model.groups()))]
    text = read_text(source)
    if not text.strip():
        raise InputError("is empty")
    kind = kind or _BY_SUFFIX.get(Path(source).suffix.lower()) or _guess(text)
    if kind == "regex":
        return [of_fields(regex=text.removesuffix("\n"))]
    if kind == "grammar":
        return [of_fields(grammar=text)]
    found = list(_within(parse_json(text) if kind == "json" else parse_yaml(text)))
    if not found:
        raise InputError("holds no constraint")
    return found


def _guess(text: str) -> str:
    if _JSON_START.match(text):
        return "json"
    if is_gbnf(text) or _LARK_START.search(text):
        return "grammar"
    is_yaml = "\n" in text.strip() or re.match(r"[\w$-]+: |- \w", text)
    return "yaml" if is_yaml else "regex"


def _schema(label: str, schema: Any) -> Found:
    return of_fields(label, json=schema if isinstance(schema, str) else json.dumps(schema))


def _within(document: Any, *, within_request: bool = False) -> Iterator[Found]:
    if isinstance(document, list):
        if all(isinstance(item, str) for item in document):
            yield of_fields(choice=document)
            return
        for index, tool in enumerate(document):
            yield from _tool(tool, index)
        return
    if not isinstance(document, dict):
        yield of_fields(json=json.dumps(document))
        return
    holders = [key for key in _HOLDERS if key in document]
    form = document.get("type")
    if holders and FORMS.keys().isdisjoint(document):
        for key in filter(document.get, holders):
            inner = document[key]
            if key == "text":
                inner = inner.get("format", {"type": "text"}) if isinstance(inner, dict) else []
            for found in _within(inner, within_request=True) if inner else ():
                if "vllm_xargs" in document:
                    found.fields.extra_args = document["vllm_xargs"]
                yield found._replace(label=f"{key} {found.label}".strip())
    elif document == {"type": "text"} and within_request:
        return
    elif form == "json_schema":
        wrapper = document.get("json_schema", document)
        if not isinstance(wrapper, dict) or "schema" not in wrapper:
            raise InputError('is a response_format with no "schema" in its "json_schema"')
        yield _schema("", wrapper["schema"])
    elif form == "json_object":
        yield of_fields(json_object=True)
    elif form == "structural_tag":
        yield of_fields(structural_tag=document)
    elif form == "function" or (
        form is None and "name" in document and document.keys() & _ARGUMENTS
    ):
        yield from _tool(document, 0)
    elif form is None and "schema" in document:
        yield _schema("", document["schema"])
    elif document.keys() & _FIELDS and document.keys() <= {*_FIELDS, *_SETTINGS}:
        if sum(document.get(field) is not None for field in _FIELDS) != 1:
            raise InputError(f"must set exactly one of {', '.join(_FIELDS)}")
        yield of_fields(**document)
    elif document and FORMS.keys().isdisjoint(document):
        raise InputError(
            f"has no keyword that constrains anything, only {', '.join(list(document)[:8])}"
        )
    else:
        yield _schema("", document)


def _tool(tool: Any, index: int) -> Iterator[Found]:
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    if not isinstance(function, dict):
        raise InputError(f"item {index} is not a tool")
    if "name" in function:  # a built-in tool has no schema
        given = (function[key] for key in _ARGUMENTS if function.get(key) is not None)
        yield _schema(str(function["name"]), next(given, {"type": "object"}))
    elif tool.get("type", "function") == "function":
        raise InputError(f'tool {index} has no "name"')


def _model_schema(module: str, name: str) -> Any:
    from pydantic import TypeAdapter

    is_path = module.endswith(".py")
    sys.path.insert(0, os.path.dirname(os.path.abspath(module)) if is_path else os.getcwd())
    try:
        loaded: Any = importlib.import_module(Path(module).stem if is_path else module)
        return TypeAdapter(reduce(getattr, name.split("."), loaded)).json_schema()
    except Exception as error:  # importing runs the user's code
        raise InputError(f"gives no schema: {type(error).__name__}: {error}") from None
