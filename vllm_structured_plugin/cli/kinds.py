"""Guesses what a file holds, by its name or else by how it starts."""

from __future__ import annotations

import re
from pathlib import Path

from vllm_structured_plugin.compiler.grammar.gbnf_syntax import is_gbnf

KINDS = ("json", "jsonl", "yaml", "regex", "grammar")
SUFFIXES = {
    ".json": "json",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".log": "jsonl",
    ".yaml": "yaml",
    ".yml": "yaml",
    ".regex": "regex",
    ".re": "regex",
    ".gbnf": "grammar",
    ".ebnf": "grammar",
    ".lark": "grammar",
}

_ROTATION = re.compile(r"(?:\.[0-9][0-9-]*)?(?:\.gz)?$")  # requests.log.2.gz
_TWO_JSON_LINES = re.compile(r"\s*\{.*\}[ \t]*\n\s*\{")
# An MCP server that answers over HTTP may wrap its reply in server-sent events.
_EVENT_START = re.compile(r'(?:(?:event|id):.*\n)*data: ?\{"')
# A regex may start with "[" too, so not every one counts. A comment is for the parser to report.
_JSON_START = re.compile(r'\s*(?:\{|\[\s*["{\]]|//|/\*|(?:true|false)\s*$)')
_LARK_START = re.compile(r"^[?!]?start\s*:", re.MULTILINE)
_YAML_START = re.compile(r"[\w$-]+: |- \w")


def by_suffix(name: str) -> str | None:
    unrotated = _ROTATION.sub("", name)
    return SUFFIXES.get(Path(unrotated).suffix.lower())


def guess(name: str, text: str) -> str:
    named = by_suffix(name)
    has_json_lines = _TWO_JSON_LINES.match(text) or _EVENT_START.match(text)
    if has_json_lines and named in (None, "json"):
        return "jsonl"
    if named:
        return named
    if _JSON_START.match(text):
        return "json"
    if is_gbnf(text) or _LARK_START.search(text):
        return "grammar"
    if "\n" in text.strip() or _YAML_START.match(text):
        return "yaml"
    return "regex"
