"""Tool arguments as several models write them: one XML-like element for each."""

from __future__ import annotations

import json
from threading import Lock
from typing import NamedTuple

from cachetools import LRUCache, cached

from vllm_structured_plugin.codegen import free_text, regular
from vllm_structured_plugin.codegen.json_value import Writer, Written
from vllm_structured_plugin.constraint import JsonStyle
from vllm_structured_plugin.errors import Problem, RefusalError
from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.program.instructions import Program
from vllm_structured_plugin.regular import dfa, regex
from vllm_structured_plugin.regular.dialect import Dialect
from vllm_structured_plugin.regular.regex import Language
from vllm_structured_plugin.schema import strings
from vllm_structured_plugin.schema.forms import Form, ListForm, Literals, ObjectForm, Plan, SetForm
from vllm_structured_plugin.schema.terms import Number, String, Term


class _Style(NamedTuple):
    before_key: str
    after_key: str  # {type} is the value's JSON type; a line end stands for any white space
    closing: str
    pads_text: bool = False  # whether a line end on either side of a string is not part of it
    strips_text: bool = False  # whether no white space around a string is part of it

    @property
    def markers(self) -> tuple[str, str]:
        """Parsers look for these anywhere, so no value may hold them."""
        return self.before_key, self.closing


def _dsml(name: str) -> _Style:
    return _Style(f'<｜DSML｜{name} name="', '" string="{is_string}">', f"</｜DSML｜{name}>")


STYLES = {
    "qwen_xml": _Style("<parameter=", ">", "</parameter>", pads_text=True),
    "minimax_xml": _Style('<parameter name="', '">', "</parameter>"),
    "glm_xml": _Style("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>"),
    "deepseek_xml": _dsml("parameter"),
    "deepseek_v4_1_xml": _dsml(" parameter"),
    "kimi_k3_xml": _Style(
        '<|open|>argument key="', '" type="{type}"<|sep|>', "<|close|>argument<|sep|>"
    ),
    # xgrammar does not know these.
    "mimo_xml": _Style("<parameter=", ">", "</parameter>"),
    "dots_xml": _Style('<parameter name="', '">', "</parameter>", strips_text=True),
    "hy_v4_xml": _Style("<arg_key>", "</arg_key><arg_value>", "</arg_value>"),
    "k2_horizon_xml": _Style(
        "<ifm|arg_key>", "</ifm|arg_key>\n<ifm|arg_value>", "</ifm|arg_value>"
    ),
}
_LEAST_GAP = 8  # these formats need line ends even where JSON may have no white space
_TYPES = {Number: "number", ListForm: "array", SetForm: "array", ObjectForm: "object"}
_LITERAL_TYPES = {"n": "null", "t": "boolean", "f": "boolean"}


def for_plan(plan: Plan, style: JsonStyle, name: str) -> Written:
    writer = Writer(plan, style, STYLES[name].markers)
    notation = _Elements(writer, plan, STYLES[name], max(style.max_whitespace, _LEAST_GAP))
    objects = [form for form in plan.forms[plan.root] if isinstance(form, ObjectForm)]
    if not objects:
        raise RefusalError(
            Problem("invalid", f"must allow an object, to be written as {name}.", "")
        )
    return writer.finish(writer.asm.fork([writer.members(form, notation) for form in objects]))


@cached(LRUCache(2**24, getsizeof=lambda program: len(program.code)), lock=Lock())
def _bare_text(shape: String, spelling: str) -> Program:
    texts = strings.language(shape)
    spelled = dfa.intersect(texts.dfa, regex.automaton(spelling, Dialect.PYTHON, whole=True))
    if not spelled.has_path(texts.longest):
        reason = "asks for a key or a string that cannot be written in this style of tag."
        raise RefusalError(Problem("unsupported", reason, ""))
    return regular.for_language(Language(spelled, 0, texts.longest))


def _has_strings(form: Form) -> bool:
    if isinstance(form, Literals):
        return any(text[0] == '"' for text in form.texts)
    return isinstance(form, String)


class _Elements:
    """Strings are written bare, and every other value as JSON."""

    def __init__(self, writer: Writer, plan: Plan, style: _Style, longest_gap: int) -> None:
        self._writer = writer
        self._asm = writer.asm
        self._plan = plan
        self._style = style
        self._gap_rule = writer.asm.link(regular.for_gap(None, longest_gap))

    def open(self, then: int) -> int:
        return then

    def close(self) -> int:
        return self._asm.done

    def gap(self, then: int) -> int:
        return self._asm.call(self._gap_rule, then)

    def separator(self, then: int) -> int:
        return then

    def member(self, key: str | String, value: Term, then: int) -> int:
        asm = self._asm
        closing = self._markup(self._style.closing, then)
        forms = self._plan.forms[value]
        # Where only the text tells null from a string, ` null` would be read as a string.
        is_exact = "{" not in self._style.after_key and any(map(_has_strings, forms))
        then = asm.fork(entry for form in forms for entry in self._values(form, closing, is_exact))
        if isinstance(key, str):
            return self._markup(self._style.before_key + key, then)
        name = asm.call(self._text(key, r'[^\s<>"]+'), then)
        return self._markup(self._style.before_key, name)

    def _values(self, form: Form, closing: int, is_exact: bool) -> list[int]:
        asm = self._asm
        if form == String():
            markers = [marker.encode() for marker in self._style.markers]
            return [self._typed("string", free_text.write(asm, op.PROSE, {}, markers, closing))]
        if isinstance(form, String):
            form = self._writer.text(form)
            if self._style.strips_text:
                return [self._string(self._text(form, r"(?s)(?!\s).*(?<!\s)"), closing)]
            whole = self._text(form, "(?s).*")
            if not self._style.pads_text:
                return [self._string(whole, closing)]
            # The parser takes one line end off each side, so a length must not count on those.
            padded = self._markup("\n", asm.call(whole, self._markup("\n", closing)))
            unpadded = self._text(form, r"(?s)(?!\n).*(?<!\n)")
            return [self._string(unpadded, closing), self._typed("string", padded)]
        if not isinstance(form, Literals):
            return [self._json(_TYPES[type(form)], form, closing, is_exact)]
        self._writer.check_literals(form.texts)
        by_type: dict[str, list[str]] = {}
        for literal in form.texts:
            kind = "string" if literal[0] == '"' else _LITERAL_TYPES.get(literal[0], "number")
            by_type.setdefault(kind, []).append(literal)
        texts = [json.loads(literal).encode() for literal in by_type.pop("string", ())]
        entries = [
            self._json(kind, Literals(tuple(some)), closing, is_exact)
            for kind, some in by_type.items()
        ]
        if texts:
            entries.append(self._string(asm.one_of(op.VALUE, texts, asm.done), closing))
        return entries

    def _json(self, kind: str, form: Form, closing: int, is_exact: bool) -> int:
        padded = self._padded if is_exact else self.gap
        return self._typed(kind, padded(self._asm.call(self._writer.form(form), padded(closing))))

    def _string(self, rule: int, closing: int) -> int:
        return self._typed("string", self._padded(self._asm.call(rule, self._padded(closing))))

    def _padded(self, then: int) -> int:
        """The white space that the parser takes off a string."""
        if self._style.strips_text:
            return self.gap(then)
        if self._style.pads_text:
            return self._asm.fork((then, self._markup("\n", then)))
        return then

    def _text(self, shape: String, spelling: str) -> int:
        return self._asm.imported(_bare_text(shape, spelling))

    def _typed(self, kind: str, then: int) -> int:
        text = self._style.after_key.format(type=kind, is_string=json.dumps(kind == "string"))
        first, gap, second = text.partition("\n")
        return self._markup(first, self.gap(self._markup(second, then)) if gap else then)

    def _markup(self, text: str, then: int) -> int:
        return self._asm.literal(op.MARKUP, text.encode(), then)
