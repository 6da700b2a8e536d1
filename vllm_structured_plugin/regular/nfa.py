"""Turns a parsed regex into a non-deterministic automaton with look-around nodes."""

from __future__ import annotations

import re
from dataclasses import dataclass
from re import _constants  # type: ignore[attr-defined]
from typing import Any

from vllm_structured_plugin.errors import RefusalError, refusal
from vllm_structured_plugin.meter import spend
from vllm_structured_plugin.regular import charset, dialect
from vllm_structured_plugin.regular.charset import CharSet
from vllm_structured_plugin.regular.dialect import Dialect


@dataclass(eq=False)
class Read:
    chars: CharSet
    then: Node


@dataclass(eq=False)
class Fork:
    options: list[Node]


@dataclass(eq=False)
class Ahead:
    """Go on only if the rest of the text is (or is not) matched from `test`."""

    test: Node
    wanted: bool
    then: Node


@dataclass(eq=False)
class Behind:
    """Go on only if there is (or is not) a previous character from `chars`."""

    chars: CharSet
    wanted: bool
    then: Node


@dataclass(eq=False)
class Accept:
    any_rest: bool


Node = Read | Fork | Ahead | Behind | Accept
AT_END, WITH_ANY_REST = Accept(any_rest=False), Accept(any_rest=True)
_NOT_NEWLINE = charset.invert(charset.of("\n"))
_UNSUPPORTED = {
    "GROUPREF": "a back-reference",
    "GROUPREF_EXISTS": "a conditional group",
    "ATOMIC_GROUP": "an atomic group",
    "POSSESSIVE_REPEAT": "a possessive quantifier",
}


def single_character(item: tuple[Any, Any], flags: int, reading: Dialect) -> CharSet | None:
    """The characters that the item matches, if it always matches exactly one."""
    kind, value = str(item[0]), item[1]
    if kind == "ANY":
        return dialect.dot(flags, reading)
    if kind == "LITERAL":
        return dialect.members((("LITERAL", value),), flags, reading)
    if kind == "NOT_LITERAL":
        return dialect.members((("NEGATE", None), ("LITERAL", value)), flags, reading)
    if kind == "IN":
        return dialect.members(tuple((str(k), v) for k, v in value), flags, reading)
    return None


class Builder:
    """Builds from the end backwards: each method takes the node that follows."""

    def __init__(self) -> None:
        self.sets: list[CharSet] = []

    def sequence(self, items: Any, then: Node, flags: int, reading: Dialect) -> Node:
        spend(1 + len(items))
        for item in reversed(list(items)):
            then = self._item(item, then, flags, reading)
        return then

    def _item(self, item: tuple[Any, Any], then: Node, flags: int, reading: Dialect) -> Node:
        if (chars := single_character(item, flags, reading)) is not None:
            return Read(self._noted(chars), then)
        kind, value = str(item[0]), item[1]
        if kind == "BRANCH":
            return Fork([self.sequence(option, then, flags, reading) for option in value[1]])
        if kind == "SUBPATTERN":
            return self.sequence(value[3], then, (flags | value[1]) & ~value[2], reading)
        if kind in ("MAX_REPEAT", "MIN_REPEAT"):
            return self._repeat(value, then, flags, reading)
        if kind in ("ASSERT", "ASSERT_NOT"):
            return self._look(value, kind == "ASSERT", then, flags, reading)
        if kind == "AT":
            return self._anchor(str(value), then, flags, reading)
        if kind == "FAILURE":
            return Fork([])
        raise _unsupported(_UNSUPPORTED.get(kind, kind))

    def _repeat(self, value: Any, then: Node, flags: int, reading: Dialect) -> Node:
        least, most, body = value
        node = then
        if most == _constants.MAXREPEAT:
            node = loop = Fork([then])
            loop.options.append(self.sequence(body, loop, flags, reading))
        else:
            for _ in range(most - least):
                node = Fork([then, self.sequence(body, node, flags, reading)])
        for _ in range(least):
            node = self.sequence(body, node, flags, reading)
        return node

    def _look(self, value: Any, wanted: bool, then: Node, flags: int, reading: Dialect) -> Node:
        direction, body = value
        reading = reading if wanted else reading.opposite()
        if direction > 0:
            return Ahead(self.sequence(body, WITH_ANY_REST, flags, reading), wanted, then)
        chars = single_character(body[0], flags, reading) if len(body) == 1 else None
        if chars is None:
            raise _unsupported("a look-behind of more than one character")
        return Behind(self._noted(chars), wanted, then)

    def _anchor(self, name: str, then: Node, flags: int, reading: Dialect) -> Node:
        by_line = flags & re.MULTILINE and not name.endswith("_STRING")
        others = self._noted(_NOT_NEWLINE if by_line else charset.ANY)
        if name.startswith("AT_BEGINNING"):
            return Behind(others, False, then)
        if name.startswith("AT_END"):
            end = Ahead(Read(others, WITH_ANY_REST), False, then)
            if name == "AT_END" and reading is Dialect.EITHER:  # Python's $ allows a last newline
                return Fork([end, Ahead(Read(self._noted(charset.of("\n")), AT_END), True, then)])
            return end
        boundary, words = name == "AT_BOUNDARY", dialect.words(flags, reading)
        if reading is Dialect.EITHER:
            return Fork([self._boundary(word, boundary, then) for word in words])
        for word in words:
            then = self._boundary(word, boundary, then)
        return then

    def _boundary(self, word: CharSet, boundary: bool, then: Node) -> Node:
        self._noted(word)
        return Fork(
            [
                Behind(word, before, Ahead(Read(word, WITH_ANY_REST), before != boundary, then))
                for before in (True, False)
            ]
        )

    def _noted(self, chars: CharSet) -> CharSet:
        self.sets.append(chars)
        return chars


def _unsupported(what: str) -> RefusalError:
    return refusal("unsupported", f"uses {what}, which cannot be enforced. Rewrite it without.")
