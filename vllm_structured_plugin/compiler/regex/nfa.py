"""Turn a parsed regex into linked nodes, by Thompson's construction.

Only a `Read` node consumes a character. Anchors and word boundaries become look-around nodes, so
that `subsets` has just those two kinds of condition to handle. A counted repeat is not written out:
it is a `Loop`, whose count each thread carries.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias, assert_never

from vllm_structured_plugin.common.errors import RefusalError, refusal
from vllm_structured_plugin.common.meter import spend
from vllm_structured_plugin.compiler.regex import charset, sizes, tree
from vllm_structured_plugin.compiler.regex.charset import CharSet
from vllm_structured_plugin.compiler.regex.counts import Bounds
from vllm_structured_plugin.compiler.regex.dialect import Dialect, single_character, word_characters


@dataclass(eq=False)
class Read:
    chars: CharSet
    then: Node
    repeats: tuple[Bounds, ...]  # of the loops that it is in, outermost first


@dataclass(eq=False)
class Fork:
    options: list[Node]


@dataclass(eq=False)
class Loop:
    """Go to `body`, which leads back here, or to `then`, as far as the count allows each."""

    bounds: Bounds
    body: Node
    then: Node


@dataclass(eq=False)
class Enter:
    """Start a count for the loop."""

    loop: Loop


@dataclass(eq=False)
class LookAhead:
    """Go on only if the rest of the text is (or is not) matched from `test`."""

    test: Node
    wanted: bool
    then: Node


@dataclass(eq=False)
class LookBehind:
    """Go on only if there is (or is not) a previous character from `chars`."""

    chars: CharSet
    wanted: bool
    then: Node


@dataclass(eq=False)
class LongLookBehind:
    """Go on only if the text so far is (or is not) matched by the history with this index."""

    history: int
    wanted: bool
    then: Node


class Accept:
    """This node is a match. Its only instances are the two below."""


Node: TypeAlias = Read | Fork | Loop | Enter | LookAhead | LookBehind | LongLookBehind | Accept

AT_END = Accept()  # the text must end here
WITH_ANY_REST = Accept()  # anything may follow

_HIGH_LOWER_BOUND = 50
_NEWLINE = charset.of("\n")
_NOT_NEWLINE = charset.invert(_NEWLINE)


class Nfa(NamedTuple):
    start: Node
    reads: list[Read]
    sets_behind: list[CharSet]  # those of its look-behinds of one character
    histories: list[Nfa]  # for each longer one, the texts that end in a match of it


def build(
    regex: tree.Regex, dialect: Dialect, *, fullmatch: bool, prefers_low_counts: bool = False
) -> Nfa:
    """Build the NFA. With `fullmatch` it must match all of a text, and otherwise anywhere in it.

    With `prefers_low_counts`, a text counts as the fewest repetitions that it can be, even towards
    a high lower bound. That loses the texts which reach the bound only if they are split finer.
    """
    builder = _Builder(prefers_low_counts=prefers_low_counts)
    end = AT_END if fullmatch else WITH_ANY_REST
    start = builder.sequence(regex.items, end, regex.flags, dialect)
    if not fullmatch and not is_anchored(regex):
        skip = Fork([start])
        skip.options.append(builder.read(charset.ANY, skip))
        start = skip
    return Nfa(start, builder.reads, builder.sets_behind, builder.histories)


def is_anchored(regex: tree.Regex) -> bool:
    """Return whether the regex can match only at the start of a text."""
    return _begins_with_start(regex.items, regex.flags)


def is_of_text(anchor: tree.Start | tree.End, flags: int) -> bool:
    """Return whether the anchor is that of the whole text, and not of a line."""
    return anchor.of_text or not flags & re.MULTILINE


def _begins_with_start(items: tree.Items, flags: int) -> bool:
    match items:
        case (tree.Start() as start, *_):
            return is_of_text(start, flags)
        case (tree.LookAround(body, is_ahead=True, wanted=True), *_):
            return _begins_with_start(body, flags)
        case (tree.Group(body, flags_on=0), *_):
            return _begins_with_start(body, flags)
    return False


class _Builder:
    """This builds from the end backwards: each method takes the node that follows, `then`."""

    def __init__(self, *, prefers_low_counts: bool) -> None:
        self._prefers_low_counts = prefers_low_counts
        self.reads: list[Read] = []
        self.sets_behind: list[CharSet] = []
        self.histories: list[Nfa] = []
        self._repeats: tuple[Bounds, ...] = ()  # of the loops around what is being built

    def read(self, chars: CharSet, then: Node) -> Node:
        self.reads.append(Read(chars, then, self._repeats))
        return self.reads[-1]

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
                return self.read(chars, then)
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
                return self._behind(_not_at_anchor(item, flags), False, then)
            case tree.End():
                return self._end(item, then, flags, dialect)
            case tree.WordBoundary():
                return self._word_boundary(item, then, flags, dialect)
            case tree.Unsupported():
                raise _unsupported(item.what)
        assert_never(item)

    def _repeat(self, repeat: tree.Repeat, then: Node, flags: int, dialect: Dialect) -> Node:
        min_count = 0 if sizes.may_be_empty(repeat.body) else repeat.min_count
        if min_count == 0 and repeat.max_count == 1:
            return Fork([then, self.sequence(repeat.body, then, flags, dialect)])
        if min_count <= 1 and repeat.max_count is None:
            again = Fork([then])
            body = self.sequence(repeat.body, again, flags, dialect)
            again.options.append(body)
            return body if min_count == 1 else again
        loop = Loop(Bounds(min_count, repeat.max_count), body=then, then=then)
        ranked_by = loop.bounds
        is_high = min_count >= _HIGH_LOWER_BOUND and repeat.max_count is not None
        if self._prefers_low_counts and is_high:
            ranked_by = Bounds(0, repeat.max_count)
        with self._inside((*self._repeats, ranked_by)):
            loop.body = self.sequence(repeat.body, loop, flags, dialect)
        return Enter(loop)

    def _look_around(self, look: tree.LookAround, then: Node, flags: int, dialect: Dialect) -> Node:
        if not look.wanted:
            dialect = dialect.opposite()
        if look.is_ahead:
            prefers_low_counts = self._prefers_low_counts
            self._prefers_low_counts = False  # a test that missed a match could let a text through
            with self._inside(()):
                test = self.sequence(look.body, WITH_ANY_REST, flags, dialect)
            self._prefers_low_counts = prefers_low_counts
            return LookAhead(test, look.wanted, then)
        chars = single_character(look.body[0], flags, dialect) if len(look.body) == 1 else None
        if chars is not None:
            return self._behind(chars, look.wanted, then)
        if _may_look_past_end(look.body):
            raise _unsupported("a look-behind that also looks ahead")
        ending_in_match = tree.Regex((tree.ANY_TEXT, *look.body), flags)
        self.histories.append(build(ending_in_match, dialect, fullmatch=True))
        return LongLookBehind(len(self.histories) - 1, look.wanted, then)

    def _end(self, anchor: tree.End, then: Node, flags: int, dialect: Dialect) -> Node:
        chars = _not_at_anchor(anchor, flags)
        at_end: Node
        if chars == charset.ANY and isinstance(then, Accept):
            at_end = AT_END
        else:
            at_end = LookAhead(self._test(chars, WITH_ANY_REST), wanted=False, then=then)
        if anchor.of_text or dialect is not Dialect.EITHER:
            return at_end
        # Python's $ also matches before a last newline.
        return Fork([at_end, LookAhead(self._test(_NEWLINE, AT_END), wanted=True, then=then)])

    def _word_boundary(
        self, boundary: tree.WordBoundary, then: Node, flags: int, dialect: Dialect
    ) -> Node:
        meanings = word_characters(flags, dialect)
        if not boundary.wanted and dialect is not Dialect.EITHER:
            # To Python, \B does not match an empty text.
            has_more = LookAhead(self._test(charset.ANY, WITH_ANY_REST), wanted=True, then=then)
            then = Fork([self._behind(charset.ANY, True, then), has_more])
        if dialect is Dialect.EITHER:
            return Fork([self._boundary_of(word, boundary.wanted, then) for word in meanings])
        for word in meanings:
            then = self._boundary_of(word, boundary.wanted, then)
        return then

    def _boundary_of(self, word: CharSet, wanted: bool, then: Node) -> Node:
        """Build a boundary, at which a word character stands on exactly one side."""
        test = self._test(word, WITH_ANY_REST)
        options: list[Node] = []
        for is_word_before in (True, False):
            is_word_after = not is_word_before if wanted else is_word_before
            options.append(self._behind(word, is_word_before, LookAhead(test, is_word_after, then)))
        return Fork(options)

    def _test(self, chars: CharSet, end: Accept) -> Node:
        """Build the test for a look-ahead of one character."""
        with self._inside(()):
            return self.read(chars, end)

    def _behind(self, chars: CharSet, wanted: bool, then: Node) -> Node:
        self.sets_behind.append(chars)
        return LookBehind(chars, wanted, then)

    @contextmanager
    def _inside(self, repeats: tuple[Bounds, ...]) -> Iterator[None]:
        """Build within these loops. A look-ahead is in none: its threads start without counts."""
        outer = self._repeats
        self._repeats = repeats
        yield
        self._repeats = outer


def _may_look_past_end(items: tree.Items, *, is_followed: bool = False) -> bool:
    """Return whether a look-behind's items may test what comes after the look-behind.

    `is_followed` says that another of its characters comes after these items.
    """
    for index, item in enumerate(items):
        has_more = is_followed or sizes.min_length(items[index + 1 :]) > 0
        match item:
            case tree.LookAround(is_ahead=True):
                return True
            case tree.End() | tree.WordBoundary() if not has_more:
                return True
            case tree.Alternatives(options):
                if any(_may_look_past_end(option, is_followed=has_more) for option in options):
                    return True
            case tree.Group(body) | tree.Repeat(body) | tree.LookAround(body):
                if _may_look_past_end(body, is_followed=has_more):
                    return True
    return False


def _not_at_anchor(anchor: tree.Start | tree.End, flags: int) -> CharSet:
    """Return the characters that cannot stand before a start, or after an end."""
    return charset.ANY if is_of_text(anchor, flags) else _NOT_NEWLINE


def _unsupported(what: str) -> RefusalError:
    return refusal("unsupported", f"uses {what}, which cannot be enforced. Rewrite it without.")
