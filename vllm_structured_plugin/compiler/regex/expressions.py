"""Turn a regex without look-around into an expression over sets of characters.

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
    min_count: int
    max_count: int | None


Expression: TypeAlias = Characters | Group["Expression"] | Repeat["Expression"]

_EMPTY: Expression = Group(((),))


class _NotPlainError(Exception):
    pass


def of_regex(
    regex: tree.Regex, dialect: Dialect, *, fullmatch: bool, excluded: CharSet
) -> Expression | None:
    """Return the regex as an expression, for the texts that have no `excluded` character.

    Return None if there are no such texts, or if the regex has look-around.
    """
    items = regex.items
    if items and isinstance(items[0], tree.Start) and (fullmatch or nfa.is_anchored(regex)):
        items = items[1:]
    elif not fullmatch:
        items = (tree.ANY_TEXT, *items)
    last = items[-1] if items else None
    if isinstance(last, tree.End) and (fullmatch or nfa.is_of_text(last, regex.flags)):
        items = items[:-1]
    elif not fullmatch:
        items = (*items, tree.ANY_TEXT)
    try:
        return _sequence(items, regex.flags, dialect, excluded)
    except _NotPlainError:
        return None


def min_length(expression: Expression) -> int:
    match expression:
        case Characters():
            return 1
        case Group(options):
            return min(sum(map(min_length, parts)) for parts in options)
    return expression.min_count * min_length(expression.body)


def max_length(expression: Expression) -> float:
    match expression:
        case Characters():
            return 1
        case Group(options):
            return max(sum(map(max_length, parts)) for parts in options)
    if expression.max_count is None:
        return math.inf
    return float(expression.max_count) * max_length(expression.body)


def counts_ambiguously(expression: Expression, min_count: int) -> bool:
    """Return whether a repeat with a lower bound that high may split one text in many ways.

    Each count short of the bound would then need a thread of its own.
    """
    match expression:
        case Characters():
            return False
        case Group(options):
            return any(counts_ambiguously(part, min_count) for parts in options for part in parts)
    body = expression.body
    if expression.min_count >= min_count and min_length(body) < max_length(body):
        first = edge_characters(body, side=1)
        if charset.intersect(first, edge_characters(body, side=-1)):
            return True
    return counts_ambiguously(body, min_count)


def edge_characters(expression: Expression, side: int) -> CharSet:
    """Return the characters that a text may begin with, for side 1, or end with, for -1."""
    match expression:
        case Characters(chars):
            return chars
        case Repeat(body, _, _):
            return edge_characters(body, side)
    found: CharSet = ()
    for parts in expression.options:
        for part in parts[::side]:
            found = charset.union(found, edge_characters(part, side))
            if min_length(part) > 0:
                break
    return found


def _sequence(
    items: tree.Items, flags: int, dialect: Dialect, excluded: CharSet
) -> Expression | None:
    spend(1 + len(items))
    parts = []
    for item in items:
        part = _item(item, flags, dialect, excluded)
        if part is None:
            return None
        parts.append(part)
    return parts[0] if len(parts) == 1 else Group((tuple(parts),))


def _item(item: tree.Item, flags: int, dialect: Dialect, excluded: CharSet) -> Expression | None:
    match item:
        case tree.CharacterClass() | tree.Dot():
            chars = charset.subtract(single_character(item, flags, dialect) or (), excluded)
            return Characters(chars) if chars else None
        case tree.Alternatives():
            return _choice(_sequence(items, flags, dialect, excluded) for items in item.options)
        case tree.Group():
            inner_flags = (flags | item.flags_on) & ~item.flags_off
            return _sequence(item.body, inner_flags, dialect, excluded)
        case tree.Repeat():
            body = _sequence(item.body, flags, dialect, excluded)
            return _repeat(body, item.min_count, item.max_count)
    raise _NotPlainError


def _choice(options: Iterable[Expression | None]) -> Expression | None:
    possible = tuple(option for option in options if option is not None)
    if len(possible) > 1:
        return Group(tuple((option,) for option in possible))
    return possible[0] if possible else None


def _repeat(body: Expression | None, min_count: int, max_count: int | None) -> Expression | None:
    # An empty repetition adds nothing, and would make a thread run through every count.
    if body is not None and min_length(body) == 0:
        body = _not_empty(body)
        min_count = 0
    if body is None or max_count == 0:
        return _EMPTY if min_count == 0 else None
    return Repeat(body, min_count, max_count)


def _not_empty(expression: Expression) -> Expression | None:
    if min_length(expression) > 0:
        return expression
    if isinstance(expression, Repeat):
        return Repeat(expression.body, 1, expression.max_count)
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
