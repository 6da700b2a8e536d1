"""Which characters a regex's classes stand for, where Python and JavaScript disagree."""

from __future__ import annotations

import re
from enum import Enum, auto
from functools import cache, lru_cache
from typing import Any

from vllm_structured_plugin.regular import charset
from vllm_structured_plugin.regular.charset import CharSet
from vllm_structured_plugin.regular.syntax import every_character


class Dialect(Enum):
    PYTHON = auto()  # but \d is 0-9 only
    BOTH = auto()  # what matches in both: safe where a match is required
    EITHER = auto()  # what matches in either: safe where a match is forbidden

    def opposite(self) -> Dialect:
        return {Dialect.BOTH: Dialect.EITHER, Dialect.EITHER: Dialect.BOTH}.get(self, self)


_ASCII_CLASSES = {
    "DIGIT": charset.of("0123456789"),
    "WORD": ((48, 57), (65, 90), (95, 95), (97, 122)),
    "SPACE": charset.of(" \t\n\v\f\r"),
}
_JAVASCRIPT_CLASSES = _ASCII_CLASSES | {
    "SPACE": charset.union(
        _ASCII_CLASSES["SPACE"],
        ((0x2000, 0x200A),),
        charset.of("\xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff"),
    )
}


def dot(flags: int, dialect: Dialect) -> CharSet:
    if flags & re.DOTALL:
        return charset.ANY
    return charset.invert(charset.of("\n\r\u2028\u2029" if dialect is Dialect.BOTH else "\n"))


def words(flags: int, dialect: Dialect) -> list[CharSet]:
    """The characters that make a word, for \\b, in each of the dialects that count."""
    if flags & re.ASCII:
        return [_ASCII_CLASSES["WORD"]]
    return [_unicode_class("WORD")] + [_ASCII_CLASSES["WORD"]] * (dialect is not Dialect.PYTHON)


@lru_cache(maxsize=4096)
def members(items: tuple[tuple[str, Any], ...], flags: int, dialect: Dialect) -> CharSet:
    """The characters of a bracketed class, given its parsed items."""
    negated = items[0][0] == "NEGATE"
    listed = charset.merge(
        (value, value) if kind == "LITERAL" else value
        for kind, value in items
        if kind in ("LITERAL", "RANGE")
    )
    if flags & re.IGNORECASE and listed:
        listed = _in_any_case(listed, flags & re.ASCII)
    names = [str(value).removeprefix("CATEGORY_") for kind, value in items if kind == "CATEGORY"]

    def read(classes: dict[str, CharSet]) -> CharSet:
        named = (classes.get(name) or charset.invert(classes[name[4:]]) for name in names)
        chars = charset.intersect(charset.union(listed, *named), charset.ANY)
        return charset.invert(chars) if negated else chars

    if flags & re.ASCII or not names:
        return read(_ASCII_CLASSES)
    plain = [name.removeprefix("NOT_") for name in names]
    if dialect is Dialect.BOTH and not negated and plain == names and "SPACE" not in names:
        return read(_ASCII_CLASSES)  # spares the common case a scan of all Unicode
    python = {name: _unicode_class(name) for name in plain}
    if dialect is Dialect.PYTHON:
        return charset.intersect(read(python), read(python | {"DIGIT": _ASCII_CLASSES["DIGIT"]}))
    combine = charset.intersect if dialect is Dialect.BOTH else charset.union
    return combine(read(python), read(_JAVASCRIPT_CLASSES))


@cache
def _unicode_class(name: str) -> CharSet:
    runs = re.finditer(rf"\{name[0].lower()}+", every_character())
    return tuple((run.start(), run.end() - 1) for run in runs)


@cache
def _cased_characters() -> str:
    return "".join(c for c in every_character()[:0x1F000] if c.lower() != c or c.upper() != c)


def _in_any_case(chars: CharSet, flags: int) -> CharSet:
    spelled = "".join(rf"\U{low:08x}-\U{high:08x}" for low, high in chars)
    found = re.findall(f"[{spelled}]", _cased_characters(), re.IGNORECASE | flags)
    return charset.union(chars, charset.of("".join(found)))
