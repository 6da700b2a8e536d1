"""Make a regex's lazy repeats stop where Python's would, when it matches the start of a text.

`X*?` before the rest `R` is `(?:(?!R)X)*`. A lazy repeat with nothing after it would match as
little as it may, which is seldom meant, so that one stays greedy. So does one with a huge count,
which can run only as a counted loop.
"""

from __future__ import annotations

from dataclasses import replace

from vllm_structured_plugin.common.meter import spend
from vllm_structured_plugin.compiler.regex import sizes, tree

_MAX_COUNT = 1000


def stopping_early(items: tree.Items, flags: int = 0, after: tree.Items = ()) -> tree.Items:
    """Rewrite the items. What comes `after` them names all of its own flags."""
    if not _has_lazy_repeat(items):
        return items
    rewritten: list[tree.Item] = []
    for item in reversed(items):
        spend(len(after))
        rewritten += reversed(_item(item, flags, after))
        after = (_with_flags((item,), flags), *after)
    return tuple(reversed(rewritten))


def _has_lazy_repeat(items: tree.Items) -> bool:
    for item in items:
        match item:
            case tree.Repeat(is_lazy=True):
                return True
            case tree.Alternatives(options) if any(map(_has_lazy_repeat, options)):
                return True
            case tree.Group(body) | tree.Repeat(body) if _has_lazy_repeat(body):
                return True
    return False


def _item(item: tree.Item, flags: int, after: tree.Items) -> tree.Items:
    match item:
        case tree.Alternatives(options):
            return (tree.Alternatives(tuple(stopping_early(one, flags, after) for one in options)),)
        case tree.Group(body, flags_on, flags_off):
            inner_flags = (flags | flags_on) & ~flags_off
            return (replace(item, body=stopping_early(body, inner_flags, after)),)
        case tree.Repeat():
            return _repeat(item, flags, after)
    return (item,)


def _repeat(repeat: tree.Repeat, flags: int, after: tree.Items) -> tree.Items:
    more = None if repeat.max_count is None else repeat.max_count - 1
    again = tree.Repeat(repeat.body, max(repeat.min_count - 1, 0), more and max(more, 0))
    body = stopping_early(repeat.body, flags, (_with_flags((again,), flags), *after))
    if not repeat.is_lazy or sizes.may_be_empty(after) or (repeat.max_count or 0) > _MAX_COUNT:
        return (replace(repeat, body=body),)
    unless_rest = tree.LookAround(_deciding(after, repeat.body), is_ahead=True, wanted=False)
    optional = None if repeat.max_count is None else repeat.max_count - repeat.min_count
    needed = (tree.Repeat(body, repeat.min_count, repeat.min_count),) if repeat.min_count else ()
    return (*needed, tree.Repeat((unless_rest, *body), 0, optional))


def _deciding(after: tree.Items, body: tree.Items) -> tree.Items:
    """Cut the rest before the next such repeat, which can take whatever this one leaves."""
    for index, item in enumerate(after):
        while isinstance(item, tree.Group) and len(item.body) == 1:
            (item,) = item.body
        is_alike = isinstance(item, tree.Repeat) and (item.body, item.max_count) == (body, None)
        if is_alike and not sizes.may_be_empty(after[:index]):
            return after[:index]
    return after


def _with_flags(items: tree.Items, flags: int) -> tree.Group:
    return tree.Group(items, flags_on=flags, flags_off=~flags)
