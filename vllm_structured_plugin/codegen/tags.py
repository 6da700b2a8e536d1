"""The program for a structural tag."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from vllm_structured_plugin import marks
from vllm_structured_plugin.codegen import free_text, gbnf, regular, schemas, xml_arguments
from vllm_structured_plugin.codegen.tag_syntax import Format
from vllm_structured_plugin.config import Options
from vllm_structured_plugin.constraint import JsonStyle
from vllm_structured_plugin.errors import Problem, RefusalError
from vllm_structured_plugin.program import instructions as op

_REPEATS = {"optional": (0, 1), "plus": (1, None), "star": (0, None)}
_Ends = tuple[bytes, ...] | None  # the strings that close the enclosing tag, if there is one


def is_supported(root: Format) -> bool:
    """Whether the tag is about text alone, rather than tokens, and in a style that we write."""
    for part in root.walk():
        fields = part.fields
        if (
            "token" in part.kind
            or not fields.keys().isdisjoint(("max_tokens", "max_chars"))
            or any(isinstance(fields.get(side), dict) for side in ("begin", "end"))
            or fields.get("style", "json") not in ("json", *xml_arguments.STYLES)
            or (part.kind == "json_schema" and fields.get("excludes"))
            or fields.get("syntax") == "lark"
        ):
            return False
        if part.kind == "grammar":
            with located(part, "grammar"):
                if not gbnf.is_supported(fields["grammar"]):
                    return False
    return True


def for_tag(root: Format, style: JsonStyle, limits: Options) -> schemas.Linked:
    writer = _Writer(style, limits)
    return writer.linker.finish(writer.write(root, None, writer.asm.done))


def style_of(part: Format, style: JsonStyle) -> JsonStyle:
    """For a schema in a tag, which is a tool's arguments unless it is marked as the answer."""
    return replace(
        style,
        max_whitespace=min(
            style.max_whitespace, part.fields.get("max_whitespace_cnt", op.UNLIMITED)
        ),
        is_arguments=not marks.is_answer(part.fields["json_schema"]),
    )


def within(part: Format, field: str, problem: Problem) -> Problem:
    if problem.tool is not None:  # the client sent a tool, and has never seen this tag
        return problem
    return replace(problem, pointer=f"{part.pointer}/{field}{problem.pointer or ''}")


@contextmanager
def located(part: Format, field: str) -> Iterator[None]:
    try:
        yield
    except RefusalError as error:
        raise RefusalError(*(within(part, field, p) for p in error.problems)) from None


class _Writer:
    def __init__(self, style: JsonStyle, limits: Options) -> None:
        self.linker = schemas.Linker(limits)
        self.asm = self.linker.asm
        self._style = style

    def write(self, part: Format, ends: _Ends, then: int) -> int:
        asm, fields = self.asm, part.fields
        match part.kind:
            case "const_string":
                return asm.literal(op.MARKUP, fields["value"].encode(), then)
            case "json_schema":
                return self._schema(part, then)
            case "regex":
                with located(part, "pattern"):
                    return asm.call(asm.link(regular.for_regex(fields["pattern"])), then)
            case "grammar":
                with located(part, "grammar"):
                    return asm.call(asm.link(gbnf.for_grammar(fields["grammar"])), then)
            case "any_text":
                return self._text(part, {}, ends, then)
            case "sequence":
                for child in reversed(part.children):
                    then = self.write(child, ends, then)
                return then
            case "or":
                return asm.fork([self.write(child, ends, then) for child in part.children])
            case "tag":
                return asm.literal(op.MARKUP, fields["begin"].encode(), self._body(part, then))
            case "triggered_tags":
                return self._triggered(part, ends, then)
            case "tags_with_separator":
                return self._separated(part, then)
            case "dispatch":
                return self._dispatch(part, ends, then)
        least, most = _REPEATS.get(part.kind) or (fields["min"], fields["max"])
        if most not in (None, -1) and most < least:
            raise part.invalid("max", 'must be -1, or at least "min".')
        body = partial(self.write, part.children[0], ends)
        return asm.repeat(body, least, None if most == -1 else most, then)

    def _schema(self, part: Format, then: int) -> int:
        rule = self.linker.rule(
            part.fields["json_schema"],
            style_of(part, self._style),
            part.fields.get("style", "json"),
            locate=partial(within, part, part.schema_field),
        )
        return self.asm.call(rule, then)

    def _body(self, tag: Format, then: int) -> int:
        end = tag.fields["end"]
        ends = tuple(text.encode() for text in ([end] if isinstance(end, str) else end))
        return self.write(tag.children[0], ends, self.asm.one_of(op.MARKUP, ends, then))

    def _text(self, part: Format, triggers: dict[bytes, int], ends: _Ends, then: int) -> int:
        excludes = [*(text.encode() for text in part.fields.get("excludes", ())), *(ends or ())]
        role = op.TEXT if ends is None else op.PROSE
        return free_text.write(self.asm, role, triggers, [*filter(None, excludes)], then)

    def _triggered(self, part: Format, ends: _Ends, then: int) -> int:
        asm, text = self.asm, self.asm.label()
        after = then if part.fields.get("stop_after_first") else text
        triggers = [trigger.encode() for trigger in part.fields["triggers"]]
        bodies = []
        for tag in part.children:
            begin = tag.fields["begin"].encode()
            if not begin.startswith(tuple(triggers)):
                raise tag.invalid("begin", 'must start with one of the "triggers".')
            bodies.append((begin, self._body(tag, after)))

        def following(trigger: bytes) -> int:
            return asm.fork(
                asm.literal(op.MARKUP, begin[len(trigger) :], body)
                for begin, body in bodies
                if begin.startswith(trigger)
            )

        asm.bind(text, self._text(part, {t: following(t) for t in triggers}, ends, then))
        return following(b"") if part.fields.get("at_least_one") else text

    def _separated(self, part: Format, then: int) -> int:
        asm, again = self.asm, self.asm.label()
        after = then if part.fields.get("stop_after_first") else again
        tag = asm.fork([self.write(child, None, after) for child in part.children])
        separator = asm.literal(op.MARKUP, part.fields["separator"].encode(), tag)
        asm.bind(again, asm.fork((separator, then)))
        return tag if part.fields.get("at_least_one") else asm.fork((tag, then))

    def _dispatch(self, part: Format, ends: _Ends, then: int) -> int:
        asm, text = self.asm, self.asm.label()
        after = text if part.fields.get("loop", True) else then
        triggers: dict[bytes, int] = {}
        for (trigger, _), child in zip(part.fields["rules"], part.children, strict=True):
            earlier = triggers.get(trigger.encode(), asm.fail)
            triggers[trigger.encode()] = asm.fork((earlier, self.write(child, (), after)))
        return asm.bind(text, self._text(part, triggers, ends, then))
