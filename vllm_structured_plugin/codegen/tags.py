"""Turns a structural tag's tree of formats into a program.

A tag describes a whole output: free text, literal markup, and parts that follow a schema, a regex
or a grammar. One that this file cannot write goes to xgrammar instead.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeAlias

from vllm_structured_plugin import marks
from vllm_structured_plugin.codegen import free_text, gbnf, regular, schemas, xml_styles
from vllm_structured_plugin.codegen.tag_syntax import Format
from vllm_structured_plugin.compile_limits import Limits
from vllm_structured_plugin.constraint import JsonStyle
from vllm_structured_plugin.errors import Problem, RefusalError
from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.program.instructions import Address

# The strings that close the enclosing tag, which its free text cannot hold. None outside all tags.
_Ends: TypeAlias = tuple[bytes, ...] | None

_NO_MAXIMUM = -1  # as the "max" of a repeat


class _Bounds(NamedTuple):
    least: int
    most: int | None


class _TriggeredTag(NamedTuple):
    begin: bytes
    after_begin: Address


def is_supported(root: Format) -> bool:
    """Whether the tag is about text alone, rather than tokens, and in a style that we write."""
    return all(map(_is_supported_part, root.walk()))


def _is_supported_part(part: Format) -> bool:
    fields = part.fields
    match part.kind:
        case "any_text":
            return "max_tokens" not in fields and "max_chars" not in fields
        case "tag":  # an object in one of these is a token format
            return not isinstance(fields["begin"], dict) and not isinstance(fields["end"], dict)
        case "json_schema":
            style = fields.get("style", "json")
            return (style == "json" or style in xml_styles.STYLES) and not fields.get("excludes")
        case "grammar":
            with located(part, "grammar"):
                return fields.get("syntax") != "lark" and gbnf.is_supported(fields["grammar"])
    return "token" not in part.kind


def for_tag(root: Format, style: JsonStyle, limits: Limits) -> schemas.Linked:
    """The tag must be supported."""
    linker = schemas.Linker(limits)
    entry = _Writer(linker, style).write(root, ends=None, then=linker.asm.done)
    return linker.finish(entry)


def style_of(part: Format, style: JsonStyle) -> JsonStyle:
    """For a schema in a tag, which is a tool's arguments unless it is marked as the answer."""
    own_whitespace = part.fields.get("max_whitespace_cnt", op.UNLIMITED)
    return replace(
        style,
        max_whitespace=min(style.max_whitespace, own_whitespace),
        is_arguments=not marks.is_answer(part.fields["json_schema"]),
    )


def within(part: Format, field: str, problem: Problem) -> Problem:
    """A problem with a part's field, made to point into the whole tag."""
    if problem.tool is not None:  # the client sent a tool, and has never seen this tag
        return problem
    return replace(problem, pointer=f"{part.pointer}/{field}{problem.pointer or ''}")


@contextmanager
def located(part: Format, field: str) -> Iterator[None]:
    """A refusal from inside the block is about this field of the part."""
    try:
        yield
    except RefusalError as error:
        problems = [within(part, field, problem) for problem in error.problems]
        raise RefusalError(*problems) from None


def _bounds(repeat: Format) -> _Bounds:
    match repeat.kind:
        case "optional":
            return _Bounds(0, 1)
        case "plus":
            return _Bounds(1, None)
        case "star":
            return _Bounds(0, None)
    least = repeat.fields["min"]
    most = repeat.fields["max"]
    if most == _NO_MAXIMUM:
        return _Bounds(least, None)
    if most < least:
        raise repeat.invalid("max", 'must be -1, or at least "min".')
    return _Bounds(least, most)


class _Writer:
    def __init__(self, linker: schemas.Linker, style: JsonStyle) -> None:
        self._linker = linker
        self._asm = linker.asm
        self._style = style

    def write(self, part: Format, ends: _Ends, then: Address) -> Address:
        asm = self._asm
        fields = part.fields
        match part.kind:
            case "const_string":
                return self._markup(fields["value"], then)
            case "json_schema":
                return self._schema(part, then)
            case "regex":
                with located(part, "pattern"):
                    return asm.call(asm.link(regular.for_regex(fields["pattern"])), then)
            case "grammar":
                with located(part, "grammar"):
                    return asm.call(asm.link(gbnf.for_grammar(fields["grammar"])), then)
            case "any_text":
                return self._free_text(part, {}, ends, then)
            case "sequence":
                for child in reversed(part.children):
                    then = self.write(child, ends, then)
                return then
            case "or":
                return asm.fork([self.write(child, ends, then) for child in part.children])
            case "optional" | "plus" | "star" | "repeat":
                least, most = _bounds(part)
                return asm.repeat(partial(self.write, part.children[0], ends), least, most, then)
            case "tag":
                return self._markup(fields["begin"], self._content_and_end(part, then))
            case "triggered_tags":
                return self._triggered_tags(part, ends, then)
            case "tags_with_separator":
                return self._tags_with_separator(part, then)
            case "dispatch":
                return self._dispatch(part, ends, then)
        raise AssertionError(f"{part.kind} is supported, and so needs a case above")

    def _markup(self, text: str, then: Address) -> Address:
        return self._asm.literal(op.MARKUP, text.encode(), then)

    def _schema(self, part: Format, then: Address) -> Address:
        rule = self._linker.rule(
            part.fields["json_schema"],
            style_of(part, self._style),
            notation=part.fields.get("style", "json"),
            locate=partial(within, part, part.schema_field),
        )
        return self._asm.call(rule, then)

    def _content_and_end(self, tag: Format, then: Address) -> Address:
        given = tag.fields["end"]
        texts = [given] if isinstance(given, str) else given
        ends = tuple(text.encode() for text in texts)
        return self.write(tag.children[0], ends, self._asm.one_of(op.MARKUP, ends, then))

    def _free_text(
        self, part: Format, triggers: Mapping[bytes, Address], ends: _Ends, then: Address
    ) -> Address:
        excludes = [text.encode() for text in part.fields.get("excludes", ())]
        if ends is None:
            return free_text.write(self._asm, op.TEXT, triggers, excludes, then)
        excludes += [end for end in ends if end != b""]
        return free_text.write(self._asm, op.PROSE, triggers, excludes, then)

    def _triggered_tags(self, part: Format, ends: _Ends, then: Address) -> Address:
        """Free text, in which a trigger must go on as one of the tags that begin with it."""
        asm = self._asm
        text = asm.label()
        after_tag = then if part.fields.get("stop_after_first") else text
        triggers = tuple(trigger.encode() for trigger in part.fields["triggers"])
        tags = []
        for child in part.children:
            begin = child.fields["begin"].encode()
            if not begin.startswith(triggers):
                raise child.invalid("begin", 'must start with one of the "triggers".')
            tags.append(_TriggeredTag(begin, self._content_and_end(child, after_tag)))

        def rest_of_tag(read: bytes) -> Address:
            """Of any tag whose `begin` starts with what has been read."""
            return asm.fork(
                asm.literal(op.MARKUP, tag.begin.removeprefix(read), tag.after_begin)
                for tag in tags
                if tag.begin.startswith(read)
            )

        after_trigger = {trigger: rest_of_tag(trigger) for trigger in triggers}
        asm.bind(text, self._free_text(part, after_trigger, ends, then))
        if part.fields.get("at_least_one"):  # which also rules out text before the first
            return rest_of_tag(read=b"")
        return text

    def _tags_with_separator(self, part: Format, then: Address) -> Address:
        asm = self._asm
        again = asm.label()
        after_tag = then if part.fields.get("stop_after_first") else again
        any_tag = asm.fork([self.write(tag, ends=None, then=after_tag) for tag in part.children])
        asm.bind(again, asm.fork((self._markup(part.fields["separator"], any_tag), then)))
        if part.fields.get("at_least_one"):
            return any_tag
        return asm.fork((any_tag, then))

    def _dispatch(self, part: Format, ends: _Ends, then: Address) -> Address:
        """Free text, in which each trigger is followed by a format of its own."""
        asm = self._asm
        text = asm.label()
        after_format = text if part.fields.get("loop", True) else then
        after_trigger: dict[bytes, Address] = {}
        for (given, _), child in zip(part.fields["rules"], part.children, strict=True):
            trigger = given.encode()
            earlier = after_trigger.get(trigger, asm.fail)  # a trigger may have several rules
            entry = self.write(child, ends=ends or (), then=after_format)  # never outside a tag
            after_trigger[trigger] = asm.fork((earlier, entry))
        return asm.bind(text, self._free_text(part, after_trigger, ends, then))
