"""Reads what `check` and `audit` are given: files, folders, logs and Pydantic models."""

from __future__ import annotations

import importlib
import os
import re
import sys
from collections.abc import Iterator
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from pydantic import TypeAdapter

from vllm_structured_plugin.cli import inputs, kinds
from vllm_structured_plugin.cli.files import InputError, parse_json, parse_yaml, read_text
from vllm_structured_plugin.cli.found import Found
from vllm_structured_plugin.cli.terminal import printable
from vllm_structured_plugin.common.json_types import Json, JsonObject

_MODEL = re.compile(r"(?P<module>[\w.]+|.+\.py):(?P<name>[\w.]+)")
_EVENT_FIELD = re.compile(r"^(?:(?:event|id):.*|data: ?)")  # of server-sent events


class Request(NamedTuple):
    name: str
    body: JsonObject


class Entry(NamedTuple):
    name: str
    content: Found | InputError | None  # None is a request with no constraint
    is_traffic: bool = False  # one of many, from a log or a folder
    request: Request | None = None  # in which the constraint was found


def load(source: str, kind: str | None) -> Iterator[Entry]:
    """Yield a source's entries. What cannot be read becomes one too, so the rest is checked."""
    if os.path.isdir(source):
        return _folder(source, kind)
    return _source(source, kind, is_traffic=False)


def _folder(folder: str, kind: str | None) -> Iterator[Entry]:
    known: list[str] = []
    skipped: list[str] = []
    for path in sorted(Path(folder).rglob("*")):
        is_hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
        if is_hidden or not path.is_file():
            continue
        if kinds.by_suffix(str(path)):
            known.append(str(path))
        else:
            skipped.append(str(path))
    if skipped:
        message = f"Files skipped for their suffix: {len(skipped):,}, such as {skipped[0]}"
        print(printable(message), file=sys.stderr)
    if not known:
        yield Entry(folder, InputError(f"holds no file that ends in {', '.join(kinds.SUFFIXES)}"))
    for source in known:
        yield from _source(source, kind, is_traffic=True)


def _source(source: str, kind: str | None, *, is_traffic: bool) -> Iterator[Entry]:
    name = "standard input" if source == "-" else source
    model = _MODEL.fullmatch(source)
    try:
        if model and not os.path.exists(source):
            yield Entry(name, Found.of_schema(_model_schema(model["module"], model["name"])))
        else:
            yield from _file(source, name, kind, is_traffic=is_traffic)
    except InputError as error:
        yield Entry(name, error, is_traffic)


def _file(source: str, name: str, kind: str | None, *, is_traffic: bool) -> Iterator[Entry]:
    # A log that was cut within a character must not lose its other lines.
    is_log = (kind or kinds.by_suffix(source)) == "jsonl"
    text = read_text(source, errors="replace" if is_log else "strict")
    if not text.strip():
        raise InputError("is empty")
    match kind or kinds.guess(source, text):
        case "regex":
            yield Entry(name, Found.of_fields({"regex": text.removesuffix("\n")}), is_traffic)
        case "grammar":
            yield Entry(name, Found.of_fields({"grammar": text}), is_traffic)
        case "jsonl":
            yield from _lines(name, text)
        case "json":
            yield from _document(name, parse_json(text), is_traffic=is_traffic)
        case "yaml":
            yield from _document(name, parse_yaml(text), is_traffic=is_traffic)


def _lines(name: str, text: str) -> Iterator[Entry]:
    for number, line in enumerate(text.split("\n"), 1):
        line = line.removeprefix("\ufeff")  # logs get concatenated, byte order marks and all
        line = _EVENT_FIELD.sub("", line)
        if not line.strip():
            continue
        try:
            yield from _document(f"{name}:{number}", parse_json(line, number), is_traffic=True)
        except InputError as error:
            yield Entry(f"{name}:{number}", error, is_traffic=True)


def _document(name: str, document: Json, *, is_traffic: bool) -> Iterator[Entry]:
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
        # That is usual in traffic. In a file that was named by itself, it is a mistake.
        content = None if is_traffic else InputError("holds no constraint")
        yield Entry(name, content, is_traffic)
        return
    request = Request(name, inputs.body_of(document)) if inputs.is_request(document) else None
    for found in constraints:
        yield Entry(f"{name} [{found.label}]" if found.label else name, found, is_traffic, request)


def _model_schema(module: str, name: str) -> JsonObject:
    if module.endswith(".py"):
        sys.path.insert(0, os.path.dirname(os.path.abspath(module)))
        module = Path(module).stem
    else:
        sys.path.insert(0, os.getcwd())
    try:
        model = attrgetter(name)(importlib.import_module(module))
        return TypeAdapter(model).json_schema()
    except Exception as error:  # importing runs the user's code
        raise InputError(f"gives no schema: {type(error).__name__}: {error}") from None
