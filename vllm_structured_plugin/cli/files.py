"""Reads text, JSON and YAML as people save them."""

from __future__ import annotations

import gzip
import json
import re
import sys
import zlib
from pathlib import Path

from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import ScalarNode
from ruamel.yaml.resolver import VersionedResolver

from vllm_structured_plugin.common.json_types import Json

# Whatever version a file names, it is read as 1.2: under 1.1 a property called `y` would be `true`.
_YAML_VERSION = re.compile(r"^%YAML(?= 1\.)", re.MULTILINE)


class InputError(Exception):
    """A source cannot be read."""


def read_text(name: str, errors: str = "strict") -> str:
    """Read a file, or standard input for "-", in UTF-8, -16 or -32 and with any line ends."""
    data = _read_bytes(name)
    # As `json.loads` does it: by the byte order mark, or else by the first characters' zero bytes.
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding, errors)
    except UnicodeDecodeError as error:
        lines = error.object[: error.start].decode(encoding, errors="replace").split("\n")
        location = f"line {len(lines)}, column {len(lines[-1]) + 1}"
        raise InputError(
            f"{location}: not {error.encoding.upper()}. Save the file as UTF-8."
        ) from None
    return re.sub(r"\r\n?", "\n", text.lstrip("\ufeff"))


def parse_json(text: str, first_line: int = 1) -> Json:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        location = f"line {first_line + error.lineno - 1}, column {error.colno}"
        raise InputError(f"{location}: not JSON: {error.msg}") from None
    except (RecursionError, ValueError) as error:
        raise InputError(f"not JSON that can be read: {error}") from None


def parse_yaml(text: str) -> Json:
    """Parse YAML 1.2, in which `no` and `on` are strings and `1e3` is a number."""
    yaml = YAML(typ="safe", pure=True)  # the same parser, whether or not its C one is installed
    yaml.Constructor = _JsonConstructor
    yaml.composer.warn_double_anchors = False
    try:
        loaded = yaml.load(_YAML_VERSION.sub("#", text))
        return json.loads(json.dumps(loaded))  # keys become strings
    except MarkedYAMLError as error:
        mark = error.problem_mark
        location = f"line {mark.line + 1}, column {mark.column + 1}: " if mark else ""
        raise InputError(f"{location}not YAML: {error.problem}") from None
    except (YAMLError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise InputError(f"not YAML that JSON can hold: {error}") from None


class _JsonConstructor(SafeConstructor):
    """This keeps as strings what a schema's author means so: 2024-01-01, =, 007 and 2024_01."""

    def construct_integer_or_code(self, node: ScalarNode) -> object:
        is_code = "_" in node.value or re.match(r"[-+]?0[^x]", node.value)
        return node.value if is_code else self.construct_yaml_int(node)

    def construct_number_or_code(self, node: ScalarNode) -> object:
        is_code = "_" in node.value or not re.search("[0-9]", node.value)  # JSON has no .inf
        return node.value if is_code else self.construct_yaml_float(node)

    def check_mapping_key(self, *args: object, **kwargs: object) -> bool:
        return True  # a key that is repeated takes its last value, as in JSON


_TAG = "tag:yaml.org,2002"
_JsonConstructor.add_constructor(f"{_TAG}:timestamp", SafeConstructor.construct_yaml_str)
_JsonConstructor.add_constructor(f"{_TAG}:value", SafeConstructor.construct_yaml_str)
_JsonConstructor.add_constructor(f"{_TAG}:int", _JsonConstructor.construct_integer_or_code)
_JsonConstructor.add_constructor(f"{_TAG}:float", _JsonConstructor.construct_number_or_code)
# The one form of number in YAML 1.2 that the library takes for a string: .5e3
VersionedResolver.add_implicit_resolver(
    f"{_TAG}:float", re.compile(r"[-+]?\.[0-9]+[eE][0-9]+$"), list("-+.")
)


def _read_bytes(name: str) -> bytes:
    try:
        data = sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes()
        return gzip.decompress(data) if name.endswith(".gz") else data
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror or error}") from None
    except (EOFError, zlib.error) as error:
        raise InputError(f"cannot be read: {error}") from None
