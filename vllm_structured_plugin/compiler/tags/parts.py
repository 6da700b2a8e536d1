"""What a tag's parts mean, whether the mask table runs them or xgrammar does."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from vllm_structured_plugin.common import marks
from vllm_structured_plugin.common.constraint import JsonStyle, KeyOrder
from vllm_structured_plugin.common.errors import Problem, RefusalError
from vllm_structured_plugin.compiler.emit.arguments import styles
from vllm_structured_plugin.compiler.grammar import gbnf_syntax, lark_syntax
from vllm_structured_plugin.compiler.tags.tag_syntax import Format
from vllm_structured_plugin.program import instructions as op

_NO_MAXIMUM = -1  # as the "max" of a repeat


def is_supported(root: Format) -> bool:
    """Return whether `tags` can write every part of the tag."""
    return all(map(_is_supported_part, root.walk()))


def _is_supported_part(part: Format) -> bool:
    fields = part.fields
    match part.kind:
        case "any_text":
            return "max_tokens" not in fields
        case "json_schema":
            return styles.is_known(fields.get("style", "json"))
        case "grammar" if fields.get("syntax") == "lark":
            return not lark_syntax.needs_llguidance(fields["grammar"])
        case "grammar":
            return not gbnf_syntax.needs_xgrammar(fields["grammar"])
    return True


def style_of(part: Format, style: JsonStyle) -> JsonStyle:
    """Return the style for a schema in a tag: a tool's arguments, unless marked as the answer."""
    own_whitespace = part.fields.get("max_whitespace_cnt", op.UNLIMITED)
    may_reorder = part.fields.get("any_order", False) and style.key_order is not KeyOrder.DECLARED
    return replace(
        style,
        key_order=KeyOrder.ANY if may_reorder else style.key_order,
        excludes=tuple(dict.fromkeys(_as_characters(part.fields.get("excludes", ())))),
        max_whitespace=min(style.max_whitespace, own_whitespace),
        is_arguments=not marks.is_answer(part.fields["json_schema"]),
    )


def _as_characters(excludes: Iterable[str]) -> Iterator[str]:
    """Yield each excluded text as given, and with its JSON escapes decoded."""
    for text in excludes:
        yield text
        with suppress(ValueError):
            yield json.loads(f'"{text}"')


def within(part: Format, field: str, problem: Problem) -> Problem:
    """Make a problem with a part's field point into the whole tag."""
    if problem.tool is not None:  # the client sent a tool, and has never seen this tag
        return problem
    return replace(problem, pointer=f"{part.pointer}/{field}{problem.pointer or ''}")


@contextmanager
def located(part: Format, field: str) -> Iterator[None]:
    """Point any refusal from inside the block to this field of the part."""
    try:
        yield
    except RefusalError as error:
        problems = [within(part, field, problem) for problem in error.problems]
        raise RefusalError(*problems) from None


def bounds(repeat: Format) -> tuple[int, int | None]:
    match repeat.kind:
        case "optional":
            return 0, 1
        case "plus":
            return 1, None
        case "star":
            return 0, None
    min_count = repeat.fields["min"]
    max_count = repeat.fields["max"]
    if max_count == _NO_MAXIMUM:
        return min_count, None
    if max_count < min_count:
        raise repeat.invalid("max", 'must be -1, or at least "min".')
    return min_count, max_count
