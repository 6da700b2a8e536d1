"""Parses a regex with Python's own parser, after respelling what other dialects add."""

from __future__ import annotations

import re
import warnings
from functools import cache, lru_cache
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from vllm_structured_plugin.errors import refusal
from vllm_structured_plugin.regular import charset
from vllm_structured_plugin.regular.charset import CharSet

_LEXEME = re.compile(
    r"""\\(?P<sign>[pP])(?:\{(?P<property>[\w=^ -]+)\}|(?P<letter>[A-Z]))
      | \\[ux]\{(?P<point>[0-9a-fA-F]{1,6})\}
      | \\u(?P<high>[dD][89abAB][0-9a-fA-F]{2})\\u(?P<low>[dD][c-fC-F][0-9a-fA-F]{2})
      | \\c(?P<control>[A-Za-z])
      | \[:(?P<posix>[a-z]+):\]
      | \\[dDsSwW]-
      | \\. | \(\?<(?![=!]) | \[\^?\]? | .""",
    re.VERBOSE | re.DOTALL,
)
_POSIX = {
    "alnum": "0-9A-Za-z",
    "alpha": "A-Za-z",
    "blank": r" \t",
    "cntrl": r"\x00-\x1f\x7f",
    "digit": "0-9",
    "graph": "!-~",
    "lower": "a-z",
    "print": " -~",
    "punct": r"!-/:-@\[-`{-~",
    "space": r" \t-\r",
    "upper": "A-Z",
    "word": "0-9A-Z_a-z",
    "xdigit": "0-9A-Fa-f",
}
_OUTSIDE_CLASS = {"(?<": "(?P<", r"\z": r"\Z"}
_CLOSING_BRACKET = re.compile(r"(?:\\.|[^\[\]\\])*\]", re.DOTALL)


def parse(pattern: str) -> Any:
    """Return the tree of `re._parser`; its `state.flags` are the pattern's global flags."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # "possible nested set", about a future Python
            return _parser.parse(_respell(pattern))
    except (re.error, OverflowError, ValueError) as error:
        raise refusal("invalid", f"is not a valid regular expression: {error}.") from None


@cache
def every_character() -> str:
    return "".join(map(chr, range(charset.LAST + 1)))


def _respell(pattern: str) -> str:
    parts, in_class = [], False
    for found in _LEXEME.finditer(pattern):
        text = found[0]
        if found["sign"]:
            chars = _property(found["property"] or found["letter"])
            chars = charset.invert(chars) if found["sign"] == "P" else chars
            text = "".join(rf"\U{low:08x}-\U{high:08x}" for low, high in chars)
            text = text if in_class else f"[{text}]"
        elif found["point"]:
            text = rf"\U{int(found['point'], 16):08x}"
        elif found["high"]:
            text = bytes.fromhex(found["high"] + found["low"]).decode("utf-16-be")
        elif found["control"]:
            text = rf"\x{ord(found['control']) % 32:02x}"
        elif in_class and found["posix"] in _POSIX:
            text = _POSIX[found["posix"]]
        elif in_class:
            in_class = not text.endswith("]") or text == r"\]"
            if len(text) == 3 and text[0] == "\\":  # JavaScript reads the dash of [\w-.] as a dash
                text = text[:2] + r"\-"
        elif text == "[^]" and not _CLOSING_BRACKET.match(pattern, found.end()):
            text = r"[\s\S]"
        else:
            in_class = text[0] == "[" and not found["posix"]
            text = _OUTSIDE_CLASS.get(text, text)
        parts.append(text)
    return "".join(parts)


@lru_cache(maxsize=64)
def _property(name: str) -> CharSet:
    import regex  # slow to load, and few patterns need it

    try:
        runs = regex.finditer(rf"\p{{{name}}}+", every_character())
    except regex.error:
        raise ValueError(f"unknown Unicode property {name!r}") from None
    return charset.merge((run.start(), run.end() - 1) for run in runs)
