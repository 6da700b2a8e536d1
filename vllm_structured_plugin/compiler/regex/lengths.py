"""Lift bounds on the length of the whole text out of a regex.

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
    """This stands for the texts that `rest` matches and whose length is within the bounds."""

    rest: tree.Regex
    min_length: int
    max_length: int | None


class _Run(NamedTuple):
    unbounded: tree.Items
    min_length: int = 0
    max_length: int | None = None


def lifted(regex: tree.Regex, *, fullmatch: bool, within: int | None) -> Lifted:
    """Lift the regex's length bounds. `within` is a further upper bound on the length."""
    rest, min_length, max_length = _lifted(regex, fullmatch=fullmatch)
    if within is not None:
        max_length = within if max_length is None else min(max_length, within)
    if max_length is not None:
        rest = rest._replace(items=_without_redundant_bounds(rest.items, max_length))
    return Lifted(rest, min_length, max_length)


def _without_redundant_bounds(items: tree.Items, max_length: int) -> tree.Items:
    """Remove each repeat's upper bound if no text of that length could exceed it."""

    def is_redundant(body: tree.Items, max_count: int) -> bool:
        if max_count < _SHORT_RUN:
            return False
        min_length = sizes.min_length(body)
        if min_length == 0 and not sizes.may_be_empty(body):  # it may repeat without reading
            return False
        return (max_count + 1) * max(min_length, 1) > max_length

    def relaxed(item: tree.Item) -> tree.Item:
        match item:
            case tree.Alternatives(options):
                return tree.Alternatives(tuple(tuple(map(relaxed, items)) for items in options))
            case tree.Group(body):
                return replace(item, body=tuple(map(relaxed, body)))
            case tree.Repeat(body, _, max_count):
                if max_count is not None and is_redundant(body, max_count):
                    max_count = None
                return replace(item, body=tuple(map(relaxed, body)), max_count=max_count)
        return item

    return tuple(map(relaxed, items))


def _lifted(regex: tree.Regex, *, fullmatch: bool) -> Lifted:
    if regex.flags & re.MULTILINE or not (fullmatch or nfa.is_anchored(regex)):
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
    runs.append(_run(regex.items[len(items) :], ends_text=fullmatch))
    min_length = max(run.min_length for run in runs)
    max_length = min((run.max_length for run in runs if run.max_length is not None), default=None)
    return Lifted(regex._replace(items=(*items, *runs[-1].unbounded)), min_length, max_length)


def _look_ahead_run(body: tree.Items) -> _Run:
    match body:
        case (tree.Start() as start, *rest):
            run = _look_ahead_run(tuple(rest))
            return run._replace(unbounded=(start, *run.unbounded))
        case (
            tree.Repeat((tree.Dot() | tree.CharacterClass(),), min_count, int(max_count)) as repeat,
            tree.Repeat((tree.CharacterClass(),), min_count=0, max_count=1) as tail,
            tree.End() as end,
        ) if max_count - min_count >= _LONG_RUN:
            return _Run((replace(repeat, max_count=None), tail, end), max_length=max_count)
    return _run(body, ends_text=False)


def _run(items: tree.Items, *, ends_text: bool) -> _Run:
    """Lift the bounds if the items reach the end of the text, and only one varies in length."""
    has_end = items[-1:] == (tree.End(),)
    if not (ends_text or has_end):
        return _Run(items)
    reading = items[:-1] if has_end else items
    repeats = [item for item in reading if not _is_character(item)]
    match repeats:
        case [tree.Repeat((repeated,), min_count, max_count) as repeat] if _is_character(repeated):
            others = len(reading) - 1
            if others and (max_count is None or max_count - min_count < _SHORT_RUN):
                return _Run(items)
            unbounded = replace(repeat, min_count=min_count if others else 0, max_count=None)
            rest = tuple(unbounded if item is repeat else item for item in items)
            return _Run(rest, min_count + others, None if max_count is None else max_count + others)
    return _Run(items)


def _is_character(item: tree.Item) -> bool:
    return isinstance(item, tree.Dot | tree.CharacterClass)
