"""A regex without look-around, as a plain expression over sets of characters.

A program can run that as it stands, with a count in a register for each repeat. So it serves where
an automaton would be too large: that of `(.{0,500}\\n){1,200}` has 100,000 nodes.

Every expression matches some text, and the body of a repeat never matches the empty one.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Generic, TypeAlias, TypeVar

from vllm_structured_plugin.common.meter import spend
from vllm_structured_plugin.compiler.regex import charset, nfa, tree
from vllm_structured_plugin.compiler.regex.charset import CharSet
from vllm_structured_plugin.compiler.regex.dialect import Dialect, single_character

_Child = TypeVar("_Child", covariant=True)  # a grammar's trees have more kinds of leaf


@dataclass(frozen=True)
class Characters:
    """This matches one character of the set."""

    chars: CharSet


@dataclass(frozen=True)
class Group(Generic[_Child]):
    """This matches any one of the options, each of which is a sequence."""

    options: tuple[tuple[_Child, ...], ...]


@dataclass(frozen=True)
class Repeat(Generic[_Child]):
    body: _Child
    least: int
    most: int | None


Expression: TypeAlias = Characters | Group["Expression"] | Repeat["Expression"]

_EMPTY: Expression = Group(((),))


class _NotPlainError(Exception):
    pass


def of_regex(
    regex: tree.Regex, dialect: Dialect, *, whole: bool, but: CharSet
) -> Expression | None:
    """For the texts with no character of `but`. None if there are none, or if it looks around."""
    items = regex.items
    if items and isinstance(items[0], tree.Start) and (whole or nfa.is_anchored(regex)):
        items = items[1:]
    elif not whole:
        items = (tree.ANY_TEXT, *items)
    if (
        items
        and isinstance(items[-1], tree.End)
        and (whole or nfa.is_of_text(items[-1], regex.flags))
    ):
        items = items[:-1]
    elif not whole:
        items = (*items, tree.ANY_TEXT)
    try:
        return _sequence(items, regex.flags, dialect, but)
    except _NotPlainError:
        return None


def shortest(expression: Expression) -> int:
    match expression:
        case Characters():
            return 1
        case Group(options):
            return min(sum(map(shortest, parts)) for parts in options)
    return expression.least * shortest(expression.body)


def longest(expression: Expression) -> float:
    match expression:
        case Characters():
            return 1
        case Group(options):
            return max(sum(map(longest, parts)) for parts in options)
    if expression.most is None:
        return math.inf
    return float(expression.most) * longest(expression.body)


def counts_ambiguously(expression: Expression, least: int) -> bool:
    """Whether a repeat with a lower bound that high may split one text in many ways.

    Each count short of the bound would then need a thread of its own.
    """
    match expression:
        case Characters():
            return False
        case Group(options):
            return any(counts_ambiguously(part, least) for parts in options for part in parts)
    body = expression.body
    if expression.least >= least and shortest(body) < longest(body):
        first = _at_edge(body, side=1)
        if charset.intersect(first, _at_edge(body, side=-1)):
            return True
    return counts_ambiguously(body, least)


def _at_edge(expression: Expression, side: int) -> CharSet:
    """The characters that a text may begin with, for side 1, or end with, for -1."""
    match expression:
        case Characters(chars):
            return chars
        case Repeat(body, _, _):
            return _at_edge(body, side)
    found: CharSet = ()
    for parts in expression.options:
        for part in parts[::side]:
            found = charset.union(found, _at_edge(part, side))
            if shortest(part) > 0:
                break
    return found


def _sequence(items: tree.Items, flags: int, dialect: Dialect, but: CharSet) -> Expression | None:
    spend(1 + len(items))
    parts = []
    for item in items:
        part = _item(item, flags, dialect, but)
        if part is None:
            return None
        parts.append(part)
    return parts[0] if len(parts) == 1 else Group((tuple(parts),))


def _item(item: tree.Item, flags: int, dialect: Dialect, but: CharSet) -> Expression | None:
    match item:
        case tree.CharacterClass() | tree.Dot():
            chars = charset.subtract(single_character(item, flags, dialect) or (), but)
            return Characters(chars) if chars else None
        case tree.Alternatives():
            return _choice(_sequence(items, flags, dialect, but) for items in item.options)
        case tree.Group():
            return _sequence(item.body, (flags | item.flags_on) & ~item.flags_off, dialect, but)
        case tree.Repeat():
            return _repeat(_sequence(item.body, flags, dialect, but), item.least, item.most)
    raise _NotPlainError


def _choice(options: Iterable[Expression | None]) -> Expression | None:
    possible = tuple(option for option in options if option is not None)
    if len(possible) > 1:
        return Group(tuple((option,) for option in possible))
    return possible[0] if possible else None


def _repeat(body: Expression | None, least: int, most: int | None) -> Expression | None:
    # An empty repetition adds nothing, and would make a thread run through every count.
    if body is not None and shortest(body) == 0:
        body = _not_empty(body)
        least = 0
    if body is None or most == 0:
        return _EMPTY if least == 0 else None
    return Repeat(body, least, most)


def _not_empty(expression: Expression) -> Expression | None:
    if shortest(expression) > 0:
        return expression
    if isinstance(expression, Repeat):
        return Repeat(expression.body, 1, expression.most)
    assert isinstance(expression, Group)
    if len(expression.options) > 1:  # `_choice` made it, so each option has one part
        return _choice(_not_empty(option) for (option,) in expression.options)
    (parts,) = expression.options
    spend(len(parts) ** 2)
    return _choice(  # by the first part that reads something
        Group(((first, *parts[index + 1 :]),))
        for index, first in enumerate(map(_not_empty, parts))
        if first is not None
    )
