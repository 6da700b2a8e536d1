"""Reads what `check` is given: files, folders, logs of requests and Pydantic models."""

from __future__ import annotations

import importlib
import os
import re
import sys
from collections.abc import Iterator
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from vllm_structured_plugin.cli import inputs
from vllm_structured_plugin.cli.files import InputError, parse_json, parse_yaml, read_text
from vllm_structured_plugin.cli.inputs import Found
from vllm_structured_plugin.codegen.gbnf_syntax import is_gbnf

KINDS = ("json", "jsonl", "yaml", "regex", "grammar")
_BY_SUFFIX = {
    **dict.fromkeys((".json",), "json"),
    **dict.fromkeys((".jsonl", ".ndjson", ".log"), "jsonl"),
    **dict.fromkeys((".yaml", ".yml"), "yaml"),
    **dict.fromkeys((".regex", ".re"), "regex"),
    **dict.fromkeys((".gbnf", ".ebnf", ".lark"), "grammar"),
}
_ROTATION = re.compile(r"(?:\.[0-9][0-9-]*)?(?:\.gz)?$")  # requests.log.2.gz
_MODEL = re.compile(r"([\w.]+|.+\.py):([\w.]+)")
_LARK_START = re.compile(r"^[?!]?start\s*:", re.MULTILINE)
_JSON_START = re.compile(r'\s*(?:\{|\[\s*["{\]]|//|/\*|(?:true|false)\s*$)')
_TWO_JSON_LINES = re.compile(r"\s*\{.*\}[ \t]*\n\s*\{")
# An MCP server that answers over HTTP may wrap its reply in server-sent events.
_EVENT_START = re.compile(r'(?:(?:event|id):.*\n)*data: ?\{"')
_EVENT_FIELD = re.compile(r"^(?:(?:event|id):.*|data: ?)")


class Entry(NamedTuple):
    name: str
    content: Found | InputError | None  # None is a request with no constraint
    is_traffic: bool = False  # one of many, from a log or a folder


def load(source: str, kind: str | None) -> Iterator[Entry]:
    if os.path.isdir(source):
        return _folder(source, kind)
    return _file(source, kind, is_traffic=False)


def _folder(source: str, kind: str | None) -> Iterator[Entry]:
    files = [
        path
        for path in sorted(Path(source).rglob("*"))
        if path.is_file()
        and not any(part.startswith(".") for part in path.relative_to(source).parts)
    ]
    paths = [path for path in files if _by_suffix(str(path))]
    if skipped := [path for path in files if not _by_suffix(str(path))]:
        print(
            f"Files skipped for their suffix: {len(skipped):,}, such as {skipped[0]}",
            file=sys.stderr,
        )
    if not paths:
        yield Entry(source, InputError(f"holds no file that ends in {', '.join(_BY_SUFFIX)}"))
    for path in paths:
        yield from _file(str(path), kind, is_traffic=True)


def _file(source: str, kind: str | None, *, is_traffic: bool) -> Iterator[Entry]:
    name = "standard input" if source == "-" else source
    try:
        if (model := _MODEL.fullmatch(source)) and not os.path.exists(source):
            yield Entry(name, inputs.of_schema(_model_schema(*model.groups())))
            return
        # A log that was cut within a character must not lose its other lines.
        is_log = (kind or _by_suffix(source)) == "jsonl"
        text = read_text(source, errors="replace" if is_log else "strict")
        if not text.strip():
            raise InputError("is empty")
        kind = kind or _kind(source, text)
        if kind == "regex":
            yield Entry(name, inputs.of_fields(regex=text.removesuffix("\n")), is_traffic)
        elif kind == "grammar":
            yield Entry(name, inputs.of_fields(grammar=text), is_traffic)
        elif kind == "jsonl":
            yield from _lines(name, text)
        else:
            document = parse_json(text) if kind == "json" else parse_yaml(text)
            yield from _document(name, document, is_traffic=is_traffic)
    except InputError as error:
        yield Entry(name, error, is_traffic)


def _lines(name: str, text: str) -> Iterator[Entry]:
    for number, line in enumerate(text.split("\n"), 1):
        line = _EVENT_FIELD.sub("", line.removeprefix("\ufeff"))  # logs get concatenated
        if not line.strip():
            continue
        try:
            yield from _document(f"{name}:{number}", parse_json(line, number), is_traffic=True)
        except InputError as error:
            yield Entry(f"{name}:{number}", error, is_traffic=True)


def _document(name: str, document: object, *, is_traffic: bool) -> Iterator[Entry]:
    if isinstance(document, list) and document and all(map(inputs.is_request, document)):
        for index, request in enumerate(document):
            yield from _document(f"{name}[{index}]", request, is_traffic=True)
        return
    try:
        constraints = list(inputs.within(document))
    except InputError as error:
        yield Entry(name, error, is_traffic)
        return
    if not constraints:
        yield Entry(name, None if is_traffic else InputError("holds no constraint"), is_traffic)
    for found in constraints:
        yield Entry(f"{name} [{found.label}]" if found.label else name, found, is_traffic)


def _by_suffix(source: str) -> str | None:
    return _BY_SUFFIX.get(Path(_ROTATION.sub("", source)).suffix.lower())


def _kind(source: str, text: str) -> str:
    by_suffix = _by_suffix(source)
    if by_suffix in (None, "json") and (_TWO_JSON_LINES.match(text) or _EVENT_START.match(text)):
        return "jsonl"
    if by_suffix:
        return by_suffix
    if _JSON_START.match(text):
        return "json"
    if is_gbnf(text) or _LARK_START.search(text):
        return "grammar"
    is_yaml = "\n" in text.strip() or re.match(r"[\w$-]+: |- \w", text)
    return "yaml" if is_yaml else "regex"


def _model_schema(module: str, name: str) -> object:
    from pydantic import TypeAdapter

    is_path = module.endswith(".py")
    sys.path.insert(0, os.path.dirname(os.path.abspath(module)) if is_path else os.getcwd())
    try:
        loaded = importlib.import_module(Path(module).stem if is_path else module)
        return TypeAdapter(attrgetter(name)(loaded)).json_schema()
    except Exception as error:  # importing runs the user's code
        raise InputError(f"gives no schema: {type(error).__name__}: {error}") from None
