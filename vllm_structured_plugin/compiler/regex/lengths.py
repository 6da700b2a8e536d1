"""Lifts bounds on the length of the whole text out of a regex.

A program counts characters in its register. Left in the regex, the 253 of `^(?=.{1,253}$)...` would
multiply the states of all that follows it.
"""

from __future__ import annotations

import re
from dataclasses import replace
from typing import NamedTuple

from vllm_structured_plugin.compiler.regex import nfa, sizes, tree

# From this bound on, an optional tail is counted with the run before it. That forbids the few texts
# in which only the tail is over the bound, such as a host name of 253 characters and a last dot.
_LONG_RUN = 100
_SHORT_RUN = 8  # among other characters, a shorter one is as cheap in states as in the register


class Lifted(NamedTuple):
    """The texts that `rest` matches, if their length in characters is within the bounds."""

    rest: tree.Regex
    shortest: int
    longest: int | None


class _Run(NamedTuple):
    unbounded: tree.Items
    shortest: int = 0
    longest: int | None = None


def lifted(regex: tree.Regex, *, whole: bool, within: int | None) -> Lifted:
    """`within` is a bound on the length that holds besides."""
    rest, shortest, longest = _lifted(regex, whole=whole)
    if within is not None:
        longest = within if longest is None else min(longest, within)
    if longest is not None:
        rest = rest._replace(items=_without_idle_bounds(rest.items, longest))
    return Lifted(rest, shortest, longest)


def _without_idle_bounds(items: tree.Items, longest: int) -> tree.Items:
    """A repeat needs no count if no text of that length could pass its bound."""

    def is_redundant(body: tree.Items, most: int) -> bool:
        shortest = sizes.shortest(body)
        if shortest == 0 and not sizes.may_be_empty(body):  # it may repeat without reading
            return False
        return (most + 1) * max(shortest, 1) > longest

    def relaxed(item: tree.Item) -> tree.Item:
        match item:
            case tree.Alternatives(options):
                return tree.Alternatives(tuple(tuple(map(relaxed, items)) for items in options))
            case tree.Group(body):
                return replace(item, body=tuple(map(relaxed, body)))
            case tree.Repeat(body, _, most):
                if most is not None and most >= _SHORT_RUN and is_redundant(body, most):
                    most = None
                return replace(item, body=tuple(map(relaxed, body)), most=most)
        return item

    return tuple(map(relaxed, items))


def _lifted(regex: tree.Regex, *, whole: bool) -> Lifted:
    if regex.flags & re.MULTILINE or not (whole or nfa.is_anchored(regex)):
        return Lifted(regex, 0, None)
    runs = []
    items: list[tree.Item] = []
    for item in regex.items:  # as far as they stand at the start of the text
        if isinstance(item, tree.LookAround) and item.is_ahead and item.wanted:
            runs.append(_look_ahead_run(item.body))
            items.append(replace(item, body=runs[-1].unbounded))
        elif isinstance(item, tree.Start | tree.LookAround):
            items.append(item)
        else:
            break
    runs.append(_run(regex.items[len(items) :], ends_text=whole))
    return Lifted(
        regex._replace(items=(*items, *runs[-1].unbounded)),
        shortest=max(run.shortest for run in runs),
        longest=min((run.longest for run in runs if run.longest is not None), default=None),
    )


def _look_ahead_run(body: tree.Items) -> _Run:
    match body:
        case (tree.Start() as start, *rest):
            run = _look_ahead_run(tuple(rest))
            return run._replace(unbounded=(start, *run.unbounded))
        case (
            tree.Repeat((tree.Dot() | tree.CharacterClass(),), least, int(most)) as repeat,
            tree.Repeat((tree.CharacterClass(),), least=0, most=1) as tail,
            tree.End() as end,
        ) if most - least >= _LONG_RUN:
            return _Run((replace(repeat, most=None), tail, end), longest=most)
    return _run(body, ends_text=False)


def _run(items: tree.Items, *, ends_text: bool) -> _Run:
    """Bounds are lifted if the items reach the end of the text, and only one varies in length."""
    has_end = items[-1:] == (tree.End(),)
    if not (ends_text or has_end):
        return _Run(items)
    reading = items[:-1] if has_end else items
    repeats = [item for item in reading if not _is_character(item)]
    match repeats:
        case [tree.Repeat((repeated,), least, most) as repeat] if _is_character(repeated):
            others = len(reading) - 1
            if others and (most is None or most - least < _SHORT_RUN):
                return _Run(items)
            unbounded = replace(repeat, least=least if others else 0, most=None)
            rest = tuple(unbounded if item is repeat else item for item in items)
            return _Run(rest, least + others, None if most is None else most + others)
    return _Run(items)


def _is_character(item: tree.Item) -> bool:
    return isinstance(item, tree.Dot | tree.CharacterClass)
