"""Turns a schema's plan into the program for a tool's arguments, with an element for each.

In the style `qwen_xml`, {"city": "Oslo", "days": [1]} is written as
`<parameter=city>Oslo</parameter><parameter=days>[1]</parameter>`. Strings are bare, and every other
value is JSON. `xml_styles` lists the styles.
"""

from __future__ import annotations

import json

from vllm_structured_plugin.codegen import free_text, json_value, loops, regular
from vllm_structured_plugin.codegen.json_value import Writer, Written
from vllm_structured_plugin.codegen.xml_styles import STYLES, XmlStyle
from vllm_structured_plugin.constraint import JsonStyle
from vllm_structured_plugin.errors import Problem, RefusalError
from vllm_structured_plugin.meter import cached
from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.program.assembler import Assembler
from vllm_structured_plugin.program.instructions import Address
from vllm_structured_plugin.program.program import Program
from vllm_structured_plugin.regular import automata, charset, regex
from vllm_structured_plugin.regular.dialect import Dialect
from vllm_structured_plugin.regular.regex import Language
from vllm_structured_plugin.schema import strings
from vllm_structured_plugin.schema.blame import blamed
from vllm_structured_plugin.schema.forms import Form, ListForm, Literals, ObjectForm, Plan, SetForm
from vllm_structured_plugin.schema.terms import Number, String, Term

_LEAST_GAP = 8  # these formats need line ends even where JSON may have no white space
_JSON_TYPES = {Number: "number", ListForm: "array", SetForm: "array", ObjectForm: "object"}

# Patterns for the texts that a parser reads back unchanged.
_KEY = r'[^\s<>"]+'
_ANY_TEXT = "(?s).*"
_NO_BLANK_AT_EITHER_END = r"(?s)(?!\s).*(?<!\s)"
_NO_LINE_END_AT_EITHER_END = r"(?s)(?!\n).*(?<!\n)"


def for_plan(plan: Plan, style: JsonStyle, style_name: str) -> Written:
    xml_style = STYLES[style_name]
    writer = Writer(plan, style, xml_style.markers)
    notation = _Elements(writer, plan, xml_style, max(style.max_whitespace, _LEAST_GAP))
    objects = json_value.root_objects(plan)
    if not objects:
        reason = f"must allow an object, to be written as {style_name}."
        raise RefusalError(Problem("invalid", reason, ""))
    return writer.finish(writer.asm.fork([writer.members(form, notation) for form in objects]))


@cached(regular.CACHE_BYTES)
def _bare_text(shape: String, pattern: str) -> Program:
    """The strings of the shape that match the pattern, with no quotes or escapes."""
    texts = strings.language(shape)
    matching = automata.intersect(
        texts.automaton, regex.automaton(pattern, Dialect.PYTHON, whole=True)
    )
    if not matching.has_path(texts.longest):
        reason = "asks for a key or a string that cannot be written in this style of tag."
        raise RefusalError(Problem("unsupported", reason, ""))
    return regular.for_language(Language(matching, longest=texts.longest))


@cached(regular.CACHE_BYTES)
def _free_text(markers: tuple[str, ...]) -> Program:
    asm = Assembler()
    excludes = [marker.encode() for marker in markers]
    return asm.finish(free_text.write(asm, op.PROSE, {}, excludes, asm.done))


def _has_strings(form: Form) -> bool:
    if isinstance(form, Literals):
        return any(map(json_value.is_string, form.texts))
    return isinstance(form, String)


def _json_type(literal: str) -> str:
    """Of the JSON text of a scalar."""
    if json_value.is_string(literal):
        return "string"
    if literal in ("true", "false"):
        return "boolean"
    return "null" if literal == "null" else "number"


class _Elements:
    """The `members.Notation` of an XML style.

    The methods for values return addresses that stand right after the key, since the markup
    between a key and its value may name the value's type.
    """

    def __init__(self, writer: Writer, plan: Plan, style: XmlStyle, longest_gap: int) -> None:
        self._writer = writer
        self._asm = writer.asm
        self._plan = plan
        self._style = style
        self._gap_rule = writer.asm.link(regular.for_gap(None, longest_gap))

    def open(self, then: Address) -> Address:
        return then

    def close(self) -> Address:
        return self._asm.done

    def gap(self, then: Address) -> Address:
        return self._asm.call(self._gap_rule, then)

    def separator(self, then: Address) -> Address:
        return then

    def member(self, key: str | String, value: Term, then: Address) -> Address:
        after_key = self._value(value, self._markup(self._style.closing, then))
        if isinstance(key, str):
            return self._markup(self._style.before_key + key, after_key)
        any_key = self._asm.call(self._text_rule(key, _KEY), after_key)
        return self._markup(self._style.before_key, any_key)

    def _value(self, term: Term, closing: Address) -> Address:
        forms = self._plan.forms[term]
        # Where only the text tells null from a string, ` null` would be read as a string.
        may_be_string = not self._style.tells_type and any(map(_has_strings, forms))
        options = []
        for form in forms:
            if isinstance(form, String):
                with blamed(form.origin):
                    options += self._strings(form, closing)
            elif isinstance(form, Literals):
                options += self._literals(form, closing, may_be_string=may_be_string)
            else:
                json_type = _JSON_TYPES[type(form)]
                options.append(self._json(json_type, form, closing, may_be_string=may_be_string))
        return self._asm.fork(options)

    def _strings(self, shape: String, closing: Address) -> list[Address]:
        if shape == String():
            rule = self._asm.link(_free_text(self._style.markers))
            return [self._after_key("string", self._asm.call(rule, closing))]
        if (large := self._large_pattern(shape)) is not None:
            if self._style.pads_text:
                return [self._padded_string(large, closing)]
            return [self._string(large, closing)]
        shape = self._writer.writable_strings(shape)
        if self._style.strips_text:
            return [self._string(self._text_rule(shape, _NO_BLANK_AT_EITHER_END), closing)]
        any_text = self._text_rule(shape, _ANY_TEXT)
        if not self._style.pads_text:
            return [self._string(any_text, closing)]
        needs_no_padding = self._text_rule(shape, _NO_LINE_END_AT_EITHER_END)
        return [self._string(needs_no_padding, closing), self._padded_string(any_text, closing)]

    def _large_pattern(self, shape: String) -> Address | None:
        """Loops cannot look for a marker, so they leave out the character that starts one."""
        if self._style.strips_text:
            return None
        openers = charset.of("".join(marker[0] for marker in self._style.markers))
        texts = strings.expression(shape, but=openers)
        return None if texts is None else self._asm.link(loops.for_text(texts))

    def _padded_string(self, rule: Address, closing: Address) -> Address:
        """The parser takes one line end off each side, so a string's own need padding."""
        padded = self._markup("\n", self._asm.call(rule, self._markup("\n", closing)))
        return self._after_key("string", padded)

    def _literals(self, form: Literals, closing: Address, *, may_be_string: bool) -> list[Address]:
        self._writer.check_literals(form.texts)
        by_type: dict[str, list[str]] = {}
        for literal in form.texts:
            by_type.setdefault(_json_type(literal), []).append(literal)
        texts = [json.loads(literal).encode() for literal in by_type.pop("string", ())]
        options = [
            self._json(json_type, Literals(tuple(literals)), closing, may_be_string=may_be_string)
            for json_type, literals in by_type.items()
        ]
        if texts:
            rule = self._asm.one_of(op.VALUE, texts, self._asm.done)
            options.append(self._string(rule, closing))
        return options

    def _json(
        self, json_type: str, form: Form, closing: Address, *, may_be_string: bool
    ) -> Address:
        blanks = self._padding if may_be_string else self.gap
        value = self._asm.call(self._writer.form(form), blanks(closing))
        return self._after_key(json_type, blanks(value))

    def _string(self, rule: Address, closing: Address) -> Address:
        value = self._asm.call(rule, self._padding(closing))
        return self._after_key("string", self._padding(value))

    def _padding(self, then: Address) -> Address:
        """The white space that the parser takes off a string."""
        if self._style.strips_text:
            return self.gap(then)
        if self._style.pads_text:
            return self._asm.fork((then, self._markup("\n", then)))
        return then

    def _after_key(self, json_type: str, value: Address) -> Address:
        is_string = "true" if json_type == "string" else "false"
        markup = self._style.after_key.format(type=json_type, is_string=is_string)
        if "\n" not in markup:
            return self._markup(markup, value)
        before_gap, _, after_gap = markup.partition("\n")
        return self._markup(before_gap, self.gap(self._markup(after_gap, value)))

    def _text_rule(self, shape: String, pattern: str) -> Address:
        return self._asm.link(_bare_text(shape, pattern))

    def _markup(self, text: str, then: Address) -> Address:
        return self._asm.literal(op.MARKUP, text.encode(), then)
