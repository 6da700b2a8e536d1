"""Parses GBNF, the grammar notation of llama.cpp and xgrammar."""

from __future__ import annotations

import re
from dataclasses import dataclass

from vllm_structured_plugin.errors import RefusalError, refusal
from vllm_structured_plugin.regular import charset
from vllm_structured_plugin.regular.charset import CharSet


@dataclass(frozen=True)
class Characters:
    chars: CharSet


@dataclass(frozen=True)
class Reference:
    name: str


@dataclass(frozen=True)
class Repeat:
    body: Expression
    least: int
    most: int | None


@dataclass(frozen=True)
class Group:
    options: tuple[tuple[Expression, ...], ...]


Expression = bytes | Characters | Reference | Repeat | Group

_LEXEME = re.compile(
    r"""(?P<skip>\s+|\#[^\n]*)
      | (?P<rule>\w[\w-]*)\s*::=
      | (?P<extension>\(=|(?:TagDispatch|TokenTagDispatch|Token|ExcludeToken|Regex|Substring)\()
      | (?P<name>\w[\w-]*)
      | (?P<text>"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')
      | (?P<set>\[(?:\\.|[^\]\\])*\])
      | (?P<repeat>[*+?]|\{\s*\d{1,9}\s*(?:,\s*\d{0,9}\s*)?\})
      | (?P<mark>.)""",
    re.VERBOSE | re.DOTALL,
)
_CHARACTER = re.compile(r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\?.", re.DOTALL)
_ESCAPES = dict(zip("abefnrtv0", "\a\b\x1b\f\n\r\t\v\0", strict=True))
_QUANTIFIERS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


def is_gbnf(grammar: str) -> bool:
    """GBNF begins with `name ::=`, which Lark never does."""
    first = next((found for found in _LEXEME.finditer(grammar) if not found["skip"]), None)
    return first is not None and first.lastgroup == "rule"


def uses_extensions(grammar: str) -> bool:
    """Whether it has the macros or look-ahead hints that only xgrammar reads."""
    return any(found["extension"] for found in _LEXEME.finditer(grammar))


def parse(grammar: str, max_nesting: int = 400) -> dict[str, Group]:
    return _Parser(grammar, max_nesting).rules()


class _Parser:
    def __init__(self, grammar: str, max_nesting: int) -> None:
        self._grammar = grammar
        self._max_nesting = max_nesting
        self._ahead = [found for found in _LEXEME.finditer(grammar) if not found["skip"]][::-1]
        self._references: list[re.Match[str]] = []

    def rules(self) -> dict[str, Group]:
        rules: dict[str, Group] = {}
        while self._ahead:
            found = self._ahead.pop()
            if not found["rule"]:
                raise self._error(found, f"unexpected {found[0]!r}")
            if found["rule"] in rules:
                raise self._error(found, f"rule {found['rule']!r} is defined twice")
            rules[found["rule"]] = self._group(0)
        for found in self._references:
            if found[0] not in rules:
                raise self._error(found, f"rule {found[0]!r} is not defined")
        if "root" not in rules:
            raise refusal("invalid", 'has no rule named "root", where GBNF starts.')
        return rules

    def _group(self, depth: int) -> Group:
        options: list[list[Expression]] = [[]]
        while self._ahead and not self._ahead[-1]["rule"] and self._ahead[-1][0] != ")":
            found = self._ahead.pop()
            if found[0] == "|":
                options.append([])
            elif found["repeat"] and options[-1]:
                options[-1][-1] = Repeat(options[-1][-1], *self._bounds(found))
            else:
                options[-1].append(self._item(found, depth))
        return Group(tuple(map(tuple, options)))

    def _item(self, found: re.Match[str], depth: int) -> Expression:
        if found["name"]:
            self._references.append(found)
            return Reference(found[0])
        if found["text"]:
            return "".join(
                self._decode(c, found) for c in _CHARACTER.findall(found[0][1:-1])
            ).encode()
        if found["set"]:
            return Characters(self._set(found))
        if found[0] == ".":
            return Characters(charset.ANY)
        if found[0] != "(":
            raise self._error(found, f"unexpected {found[0]!r}")
        if depth >= self._max_nesting:
            raise self._error(found, f"brackets nest more than {self._max_nesting} deep")
        group = self._group(depth + 1)
        if not self._ahead or self._ahead.pop()[0] != ")":
            raise self._error(found, "this bracket is never closed")
        return group

    def _set(self, found: re.Match[str]) -> CharSet:
        body = found[0][1:-1]
        parts = _CHARACTER.findall(body.removeprefix("^"))[::-1]
        ranges = []
        while parts:
            low = high = ord(self._decode(parts.pop(), found))
            if len(parts) > 1 and parts[-1] == "-":
                parts.pop()
                high = ord(self._decode(parts.pop(), found))
            if high < low:
                raise self._error(found, "a range of characters runs backwards")
            ranges.append((low, high))
        chars = charset.intersect(charset.merge(ranges), charset.ANY)
        return charset.invert(chars) if body.startswith("^") else chars

    def _bounds(self, found: re.Match[str]) -> tuple[int, int | None]:
        if found[0] in _QUANTIFIERS:
            return _QUANTIFIERS[found[0]]
        parts = [part.strip() for part in found[0][1:-1].split(",")]
        least, most = int(parts[0]), int(parts[-1]) if parts[-1] else None
        if most is not None and most < least:
            raise self._error(found, f"{found[0]} runs backwards")
        return least, most

    def _decode(self, spelled: str, found: re.Match[str]) -> str:
        if len(spelled) > 2:
            point = int(spelled[2:], 16)
            if not charset.contains(charset.ANY, point):
                raise self._error(found, f"{spelled} is not a character")
            return chr(point)
        if len(spelled) == 2 and spelled[1].isalnum():
            if spelled[1] not in _ESCAPES:
                raise self._error(found, f"{spelled} is not an escape in GBNF; list the characters")
            return _ESCAPES[spelled[1]]
        return spelled[-1]

    def _error(self, found: re.Match[str], reason: str) -> RefusalError:
        before = self._grammar[: found.start()].split("\n")
        place = f"line {len(before)}, column {len(before[-1]) + 1}"
        return refusal("invalid", f"is not valid GBNF at {place}: {reason}.")
