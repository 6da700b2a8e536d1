"""Reads text, JSON and YAML as people save them."""

from __future__ import annotations

import codecs
import gzip
import json
import re
import sys
import zlib
from pathlib import Path
from typing import Any

_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# YAML 1.2's plain values. PyYAML's own are 1.1's, where `no` is false and 2024-01-01 is a date.
_YAML_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(?:0|[1-9][0-9]*)|0x[0-9a-fA-F]+",
    "float": r"[-+]?(?:[0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))(?:[eE][-+]?[0-9]+)?",
    "merge": "<<",
}


class InputError(Exception):
    """A source cannot be read."""


def read_text(name: str, errors: str = "strict") -> str:
    try:
        data = sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes()
        if name.endswith(".gz"):
            data = gzip.decompress(data)
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror or error}") from None
    except (EOFError, zlib.error) as error:
        raise InputError(f"cannot be read: {error}") from None
    encoding = next((name for bom, name in _BOMS if data.startswith(bom)), "utf-8")
    if encoding == "utf-8" and b"\0" in data[:2]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    try:
        text = data.decode(encoding, errors)
    except UnicodeDecodeError as error:
        lines = data[: error.start].decode(encoding, errors="replace").split("\n")
        place = f"line {len(lines)}, column {len(lines[-1]) + 1}"
        raise InputError(f"{place}: not {encoding.upper()}. Save the file as UTF-8.") from None
    return re.sub(r"\r\n?", "\n", text.lstrip("\ufeff"))


def parse_json(text: str, first_line: int = 1) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        place = f"line {first_line + error.lineno - 1}, column {error.colno}"
        raise InputError(f"{place}: not JSON: {error.msg}") from None
    except (RecursionError, ValueError) as error:
        raise InputError(f"not JSON that can be read: {error}") from None


def parse_yaml(text: str) -> Any:
    import yaml

    class Loader(yaml.SafeLoader):
        yaml_implicit_resolvers = {}  # noqa: RUF012 (PyYAML's way to start from none)

    for tag, pattern in _YAML_SCALARS.items():
        Loader.add_implicit_resolver(
            f"tag:yaml.org,2002:{tag}", re.compile(f"(?:{pattern})$"), None
        )
    try:
        return json.loads(json.dumps(yaml.load(text, Loader)))  # keys become strings
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        place = f"line {mark.line + 1}, column {mark.column + 1}: " if mark else ""
        raise InputError(f"{place}not YAML: {error.problem}") from None
    except (yaml.YAMLError, RecursionError, TypeError, ValueError) as error:
        raise InputError(f"not YAML that JSON can hold: {error}") from None
