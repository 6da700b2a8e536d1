"""Decide which characters a regex's classes stand for, where Python and JavaScript disagree.

JSON Schema says that a `pattern` is JavaScript's, but many clients validate with Python. To Python
\\w holds "é", and to JavaScript it does not. An output must be valid for both.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from enum import Enum, auto
from functools import cache

from vllm_structured_plugin.common.meter import cached
from vllm_structured_plugin.compiler.regex import charset, tree
from vllm_structured_plugin.compiler.regex.charset import CharSet


class Dialect(Enum):
    PYTHON = auto()  # but \d is 0-9 only
    BOTH = auto()  # what matches in both: safe where a match is required
    EITHER = auto()  # what matches in either: safe where a match is forbidden

    def opposite(self) -> Dialect:
        """Return the dialect that is safe under a negation."""
        if self is Dialect.PYTHON:
            return self
        return Dialect.EITHER if self is Dialect.BOTH else Dialect.BOTH


# What \d, \w and \s stand for, by their letter.
_ASCII_CATEGORIES: dict[str, CharSet] = {
    "d": charset.of("0123456789"),
    "w": charset.of("0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ_abcdefghijklmnopqrstuvwxyz"),
    "s": charset.of(" \t\n\v\f\r"),
}
_JAVASCRIPT_CATEGORIES = _ASCII_CATEGORIES | {
    "s": charset.union(
        _ASCII_CATEGORIES["s"],
        ((0x2000, 0x200A),),
        charset.of("\xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff"),
    )
}
_PYTHON_LINE_ENDS = "\n"
_JAVASCRIPT_LINE_ENDS = "\n\r\u2028\u2029"
_CACHE_BYTES = 2**20
_END_OF_CASED = 0x1F000  # no character from here on has another case


def single_character(item: tree.Item, flags: int, dialect: Dialect) -> CharSet | None:
    """Return the characters that the item matches, if it is a class or a dot."""
    if isinstance(item, tree.CharacterClass):
        if _is_one_ascii_range(item) and not flags & re.IGNORECASE:
            return item.ranges
        return _members(item, flags, dialect)
    if not isinstance(item, tree.Dot):
        return None
    if flags & re.DOTALL:
        return charset.ANY
    line_ends = _JAVASCRIPT_LINE_ENDS if dialect is Dialect.BOTH else _PYTHON_LINE_ENDS
    return charset.invert(charset.of(line_ends))


def word_characters(flags: int, dialect: Dialect) -> list[CharSet]:
    """Return the word characters, for \\b, of each language that the dialect covers."""
    if flags & re.ASCII:
        return [_ASCII_CATEGORIES["w"]]
    if dialect is Dialect.PYTHON:
        return [_python_category("w")]
    return [_python_category("w"), _JAVASCRIPT_CATEGORIES["w"]]


def _is_one_ascii_range(item: tree.CharacterClass) -> bool:
    """Recognise the commonest kind of class, which is quicker than a cache look-up."""
    if item.categories or item.is_negated or len(item.ranges) != 1:
        return False
    _, high = item.ranges[0]
    return high <= 0x7F


@cached(_CACHE_BYTES)
def _members(item: tree.CharacterClass, flags: int, dialect: Dialect) -> CharSet:
    listed = charset.merge(item.ranges)
    if flags & re.IGNORECASE and listed:
        listed = _in_any_case(listed, flags & re.ASCII)

    def members_if(meanings: Mapping[str, CharSet]) -> CharSet:
        named = (
            charset.invert(meanings[letter]) if is_negated else meanings[letter]
            for letter, is_negated in item.categories
        )
        chars = charset.intersect(charset.union(listed, *named), charset.ANY)
        return charset.invert(chars) if item.is_negated else chars

    if flags & re.ASCII or not item.categories:
        return members_if(_ASCII_CATEGORIES)
    if dialect is Dialect.BOTH and _is_narrowest_in_ascii(item):
        return members_if(_ASCII_CATEGORIES)  # spares the common case a scan of all Unicode
    python = {letter: _python_category(letter) for letter, _ in item.categories}
    if dialect is Dialect.PYTHON:
        with_ascii_digits = python | {"d": _ASCII_CATEGORIES["d"]}
        return charset.intersect(members_if(python), members_if(with_ascii_digits))
    combine = charset.intersect if dialect is Dialect.BOTH else charset.union
    return combine(members_if(python), members_if(_JAVASCRIPT_CATEGORIES))


def _is_narrowest_in_ascii(item: tree.CharacterClass) -> bool:
    """Return whether the class has only \\d and \\w, whose ASCII meaning is the narrowest."""
    if item.is_negated:
        return False
    return all(letter in ("d", "w") and not is_negated for letter, is_negated in item.categories)


@cache
def _python_category(letter: str) -> CharSet:
    runs = re.finditer(rf"\{letter}+", charset.every_code_point())
    return tuple((run.start(), run.end() - 1) for run in runs)


@cache
def _cased_characters() -> str:
    candidates = charset.every_code_point()[:_END_OF_CASED]
    return "".join(char for char in candidates if char.lower() != char or char.upper() != char)


def _in_any_case(chars: CharSet, flags: int) -> CharSet:
    pattern = f"[{charset.as_regex_ranges(chars)}]"
    found = re.findall(pattern, _cased_characters(), re.IGNORECASE | flags)
    return charset.union(chars, charset.of("".join(found)))
