"""Turns a parsed regex into linked nodes, by Thompson's construction.

Only a `Read` node consumes a character. Anchors and word boundaries become look-around nodes, so
that `subsets` has just those two kinds of condition to handle.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias, assert_never

from vllm_structured_plugin.errors import RefusalError, refusal
from vllm_structured_plugin.meter import spend
from vllm_structured_plugin.regular import charset, tree
from vllm_structured_plugin.regular.charset import CharSet
from vllm_structured_plugin.regular.dialect import Dialect, single_character, word_characters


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


class Accept:
    """A match. There are only the two below."""


Node: TypeAlias = Read | Fork | Ahead | Behind | Accept

AT_END = Accept()  # the text must end here
WITH_ANY_REST = Accept()  # anything may follow

_NEWLINE = charset.of("\n")
_NOT_NEWLINE = charset.invert(_NEWLINE)


class Nfa(NamedTuple):
    start: Node
    sets: list[CharSet]  # each set that a node tests for, as often as the regex has it


def build(regex: tree.Regex, dialect: Dialect, *, whole: bool) -> Nfa:
    """With `whole` the regex must match all of a text, and otherwise anywhere in it."""
    builder = _Builder()
    end = AT_END if whole else WITH_ANY_REST
    start = builder.sequence(regex.items, end, regex.flags, dialect)
    if whole:
        return Nfa(start, builder.sets)
    skip = Fork([start])
    skip.options.append(Read(charset.ANY, skip))
    return Nfa(skip, builder.sets)


class _Builder:
    """Builds from the end backwards: each method takes the node that follows, `then`."""

    def __init__(self) -> None:
        self.sets: list[CharSet] = []

    def sequence(self, items: tree.Items, then: Node, flags: int, dialect: Dialect) -> Node:
        spend(1 + len(items))
        for item in reversed(items):
            then = self._item(item, then, flags, dialect)
        return then

    def _item(self, item: tree.Item, then: Node, flags: int, dialect: Dialect) -> Node:
        match item:
            case tree.CharacterClass() | tree.Dot():
                chars = single_character(item, flags, dialect)
                assert chars is not None
                return Read(self._recorded(chars), then)
            case tree.Alternatives():
                return Fork([self.sequence(items, then, flags, dialect) for items in item.options])
            case tree.Group():
                inner_flags = (flags | item.flags_on) & ~item.flags_off
                return self.sequence(item.body, then, inner_flags, dialect)
            case tree.Repeat():
                return self._repeat(item, then, flags, dialect)
            case tree.LookAround():
                return self._look_around(item, then, flags, dialect)
            case tree.Start():
                return Behind(self._not_at_anchor(item, flags), wanted=False, then=then)
            case tree.End():
                return self._end(item, then, flags, dialect)
            case tree.WordBoundary():
                return self._word_boundary(item, then, flags, dialect)
            case tree.Unsupported():
                raise _unsupported(item.what)
        assert_never(item)

    def _repeat(self, repeat: tree.Repeat, then: Node, flags: int, dialect: Dialect) -> Node:
        node = then
        if repeat.most is None:
            loop = Fork([then])
            loop.options.append(self.sequence(repeat.body, loop, flags, dialect))
            node = loop
        else:
            for _ in range(repeat.most - repeat.least):
                node = Fork([then, self.sequence(repeat.body, node, flags, dialect)])
        for _ in range(repeat.least):
            node = self.sequence(repeat.body, node, flags, dialect)
        return node

    def _look_around(self, look: tree.LookAround, then: Node, flags: int, dialect: Dialect) -> Node:
        if not look.wanted:
            dialect = dialect.opposite()
        if look.is_ahead:
            return Ahead(self.sequence(look.body, WITH_ANY_REST, flags, dialect), look.wanted, then)
        chars = single_character(look.body[0], flags, dialect) if len(look.body) == 1 else None
        if chars is None:
            raise _unsupported("a look-behind of more than one character")
        return Behind(self._recorded(chars), look.wanted, then)

    def _not_at_anchor(self, anchor: tree.Start | tree.End, flags: int) -> CharSet:
        """The characters that cannot stand before a start, or after an end."""
        is_of_line = flags & re.MULTILINE and not anchor.of_text
        return self._recorded(_NOT_NEWLINE if is_of_line else charset.ANY)

    def _end(self, anchor: tree.End, then: Node, flags: int, dialect: Dialect) -> Node:
        more = Read(self._not_at_anchor(anchor, flags), WITH_ANY_REST)
        at_end = Ahead(more, wanted=False, then=then)
        if anchor.of_text or dialect is not Dialect.EITHER:
            return at_end
        # Python's $ also matches before a last newline.
        last_newline = Read(self._recorded(_NEWLINE), AT_END)
        return Fork([at_end, Ahead(last_newline, wanted=True, then=then)])

    def _word_boundary(
        self, boundary: tree.WordBoundary, then: Node, flags: int, dialect: Dialect
    ) -> Node:
        self._recorded(charset.ANY)  # as ^ and $ do: it counts towards the size of the regex
        meanings = word_characters(flags, dialect)
        if dialect is Dialect.EITHER:
            return Fork([self._boundary_of(word, boundary.wanted, then) for word in meanings])
        for word in meanings:
            then = self._boundary_of(word, boundary.wanted, then)
        return then

    def _boundary_of(self, word: CharSet, wanted: bool, then: Node) -> Node:
        """At a boundary, a word character stands on exactly one side."""
        self._recorded(word)
        options: list[Node] = []
        for is_word_before in (True, False):
            is_word_after = not is_word_before if wanted else is_word_before
            after = Ahead(Read(word, WITH_ANY_REST), is_word_after, then)
            options.append(Behind(word, is_word_before, after))
        return Fork(options)

    def _recorded(self, chars: CharSet) -> CharSet:
        self.sets.append(chars)
        return chars


def _unsupported(what: str) -> RefusalError:
    return refusal("unsupported", f"uses {what}, which cannot be enforced. Rewrite it without.")
