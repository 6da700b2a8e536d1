"""Turn a schema's plan into the program for a tool's arguments, with an element for each.

In the style `qwen_xml`, {"city": "Oslo", "days": [1]} is written as
`<parameter=city>Oslo</parameter><parameter=days>[1]</parameter>`. Strings are bare, and every other
value is JSON. `xml_styles` lists the styles, and `xml_trees` adds what those need that nest.
"""

from __future__ import annotations

import json
import re
from contextlib import suppress
from dataclasses import replace

from vllm_structured_plugin.common.constraint import JsonStyle
from vllm_structured_plugin.common.errors import RefusalError
from vllm_structured_plugin.compiler.emit import json_value, patterns, regular
from vllm_structured_plugin.compiler.emit.arguments import bare_text
from vllm_structured_plugin.compiler.emit.arguments.xml_styles import XmlStyle
from vllm_structured_plugin.compiler.emit.json_value import Writer, Written
from vllm_structured_plugin.compiler.schema.algebra import strings
from vllm_structured_plugin.compiler.schema.diagnostics.blame import blamed
from vllm_structured_plugin.compiler.schema.plan import examples, forms
from vllm_structured_plugin.compiler.schema.plan.forms import Form, Plan
from vllm_structured_plugin.compiler.schema.plan.object_layout import FEW_KEYS
from vllm_structured_plugin.compiler.schema.terms import ANYTHING, Number, String, Term, TextTest
from vllm_structured_plugin.program import entries
from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.program.instructions import Address

_MIN_GAP = 8  # these formats need line ends even where JSON may have no white space
_JSON_TYPES = {
    Number: "number",
    forms.ListForm: "array",
    forms.SetForm: "array",
    forms.ObjectForm: "object",
}

# Patterns for the texts that a parser reads back unchanged.
_KEY = r'[^\s<>"]+'
_NO_BLANK_AT_EITHER_END = r"(?s)(?!\s).*(?<!\s)"
_NO_LINE_END_AT_EITHER_END = r"(?s)(?!\n).*(?<!\n)"
# Where only its text tells a string from these, one that looks like them would be read as one.
_LOOKS_LIKE = {
    "object": r'^\s*\{\s*(?:"[\s\S]*)?\}\s*$',
    "array": r'^\s*\[\s*(?:(?:[-0-9"\[{]|true|false|null)[\s\S]*)?\]\s*$',
}

# MiniCPM's parser rewrites these: XML's entities, and what its tokenizer has for white space.
_ENTITIES = ("&amp;", "&lt;", "&gt;", "&quot;", "&apos;", "&#", "Ġ", "Ċ")
_CDATA_START = "<![CDATA["
_CDATA_END = "]]>"
_DECLARED_AS = {"number": "number|integer", "array": r"array(\[[^<>\n]{0,80}\])?"}


def _has_strings(form: Form) -> bool:
    if isinstance(form, forms.Literals):
        return any(map(json_value.is_string, form.texts))
    return isinstance(form, String)


def _json_type(literal: str) -> str:
    if json_value.is_string(literal):
        return "string"
    if literal in ("true", "false"):
        return "boolean"
    return "null" if literal == "null" else "number"


def _with_few_keys_named(form: forms.ObjectForm) -> forms.ObjectForm:
    """Name the keys of a kind that could run out, or the markup before one would be a dead end."""
    members = list(form.members)
    extras: list[forms.Extra] = []
    for extra in form.extras:
        names = examples.texts(extra.key, FEW_KEYS + form.min_properties)
        if len(names) < FEW_KEYS + form.min_properties:
            members += (forms.Member(name, extra.value, required=False) for name in names)
        else:
            extras.append(extra)
    deduplicated = {member.name: member for member in members}
    return replace(form, members=tuple(deduplicated.values()), extras=tuple(extras))


class Elements:
    """This is the `ObjectNotation` of an XML style.

    The methods for values return addresses that stand right after the key, since the markup
    between a key and its value may name the value's type.
    """

    starts_with_key = False

    def __init__(self, plan: Plan, json_style: JsonStyle, style: XmlStyle) -> None:
        # A keyword holds for the value that the parser reads, in which an entity is one character.
        entities = _ENTITIES if style.has_cdata else ()
        self._writer = Writer(plan, json_style, (*style.markers, *entities))
        self._excludes = json_style.excludes
        self._asm = self._writer.asm
        self._plan = plan
        self._style = style
        max_gap = max(json_style.max_whitespace, _MIN_GAP)
        self._gap_rule = self._asm.link(regular.for_gap(None, max_gap))

    def write(self, style_name: str) -> Written:
        objects = json_value.arguments_of(self._plan, style_name)
        return self._writer.finish(self._asm.fork([self._object(form) for form in objects]))

    def open(self, then: Address) -> Address:
        return then

    def close(self) -> Address:
        return self._asm.done

    def gap(self, then: Address) -> Address:
        return self._asm.call(self._gap_rule, then)

    def separator(self, then: Address) -> Address:
        return then

    def marked_separator(self, then: Address) -> Address:
        """Mark the markup before a key or an item, which serves as the separator."""
        return self._asm.marked_separator(op.MARKUP, self._style.before_key.encode()[0], then)

    def member(
        self, key: str | String, value: Term, then: Address, reserve: int | None = None
    ) -> Address:
        after_key = self._value(value, self._markup(self._style.closing, then))
        return self._key(key, after_key, reserve)

    def _object(self, form: forms.ObjectForm) -> Address:
        return self._writer.members(_with_few_keys_named(form), self)

    def _key(self, key: str | String, then: Address, reserve: int | None) -> Address:
        return self._markup(self._style.before_key, self._bare_key(key, then, reserve))

    def _bare_key(self, key: str | String, then: Address, reserve: int | None) -> Address:
        if isinstance(key, str) and reserve is None:
            return self._markup(key, then)
        if isinstance(key, str):
            rule = self._markup(key, self._asm.done)
        else:
            rule = self._text_rule(self._writer.writable_keys(key), _KEY)
        return self._asm.entry(entries.BARE_KEY, rule, then, reserve or 0)

    def _value(self, term: Term, closing: Address) -> Address:
        value_forms = self._plan.forms[term]
        # Where only the text tells null from a string, ` null` would be read as a string.
        may_be_string = not self._style.tells_type and any(map(_has_strings, value_forms))
        options = []
        for form in value_forms:
            if isinstance(form, String):
                with blamed(form.origin):
                    shape = self._unlike_others(form, term)
                    options += self._strings(shape, closing)
                    if self._style.has_cdata:
                        options.append(self._cdata(shape, closing))
            elif isinstance(form, forms.Literals):
                options += self._literals(form, closing, may_be_string=may_be_string)
            else:
                json_type = _JSON_TYPES[type(form)]
                options.append(self._other(json_type, form, closing, may_be_string=may_be_string))
        return self._asm.fork(options)

    def _unlike_others(self, shape: String, term: Term) -> String:
        """Remove the strings that would be read as an object or an array, which may be invalid."""
        if self._style.tells_type or term is ANYTHING:
            return shape
        types = {_JSON_TYPES.get(type(form)) for form in self._plan.forms[term]}
        tests = [
            TextTest("pattern", _LOOKS_LIKE[name], False) for name in _LOOKS_LIKE if name in types
        ]
        return strings.intersect(shape, String(tests=tuple(tests))) if tests else shape

    def _cdata(self, shape: String, closing: Address) -> Address:
        avoided = (_CDATA_END, *self._excludes)
        text = bare_text.of_large_pattern(shape, avoided) or bare_text.matching(
            strings.without(shape, avoided), bare_text.ANY_TEXT
        )
        section = self._asm.call(self._asm.link(text), self._markup(_CDATA_END, closing))
        return self._after_key("string", self._markup(_CDATA_START, section))

    def _strings(self, shape: String, closing: Address) -> list[Address]:
        if shape == String():
            rule = self._asm.link(bare_text.without((*self._style.markers, *self._excludes)))
            return [self._after_key("string", self._asm.call(rule, closing))]
        avoided = self._writer.avoided
        if not self._style.strips_text and (text := bare_text.of_large_pattern(shape, avoided)):
            large = self._asm.link(text)
            if self._style.pads_text:
                return [self._padded_string(large, closing)]
            return [self._string(large, closing)]
        shape = self._writer.writable_strings(shape)
        if self._style.strips_text:
            return [self._string(self._text_rule(shape, _NO_BLANK_AT_EITHER_END), closing)]
        any_text = self._text_rule(shape, bare_text.ANY_TEXT)
        if not self._style.pads_text:
            return [self._string(any_text, closing)]
        options = []
        with suppress(RefusalError):  # every one of the strings may have a line end at an end
            needs_no_padding = self._text_rule(shape, _NO_LINE_END_AT_EITHER_END)
            options.append(self._string(needs_no_padding, closing))
        return [*options, self._padded_string(any_text, closing)]

    def _padded_string(self, rule: Address, closing: Address) -> Address:
        """Put a line end on each side of the string, since the parser takes one off each."""
        padded = self._markup("\n", self._asm.call(rule, self._markup("\n", closing)))
        return self._after_key("string", padded)

    def _literals(
        self, form: forms.Literals, closing: Address, *, may_be_string: bool
    ) -> list[Address]:
        by_type: dict[str, list[str]] = {}
        for literal in self._writer.writable_literals(form.texts):
            by_type.setdefault(_json_type(literal), []).append(literal)
        texts = [json.loads(literal).encode() for literal in by_type.pop("string", ())]
        options = [
            self._other(
                json_type, forms.Literals(tuple(literals)), closing, may_be_string=may_be_string
            )
            for json_type, literals in by_type.items()
        ]
        if texts:
            rule = self._asm.one_of(op.VALUE, texts, self._asm.done)
            options.append(self._string(rule, closing))
        return options

    def _other(
        self, json_type: str, form: Form, closing: Address, *, may_be_string: bool
    ) -> Address:
        """Write a value that is not a string."""
        blanks = self._padding if may_be_string else self.gap
        value = self._asm.call(self._writer.form(form), blanks(closing))
        return self._after_key(json_type, blanks(value))

    def _string(self, rule: Address, closing: Address) -> Address:
        value = self._asm.call(rule, self._padding(closing))
        return self._after_key("string", self._padding(value))

    def _padding(self, then: Address) -> Address:
        """Write the white space that the parser takes off a string."""
        if self._style.strips_text:
            return self.gap(then)
        if self._style.pads_text:
            return self._asm.fork((then, self._markup("\n", then)))
        return then

    def _after_key(self, json_type: str, value: Address) -> Address:
        is_string = "true" if json_type == "string" else "false"
        markup = self._style.after_key.replace("{type}", json_type).replace(
            "{is_string}", is_string
        )
        for part in reversed(re.split(r"(\n|{declared})", markup)):
            if part == "\n":
                value = self.gap(value)
            elif part == "{declared}":
                declared = patterns.for_regex(_DECLARED_AS.get(json_type, json_type))
                value = self._asm.call(self._asm.link(declared), value)
            else:
                value = self._markup(part, value)
        return value

    def _text_rule(self, shape: String, pattern: str) -> Address:
        return self._asm.link(bare_text.matching(shape, pattern))

    def _markup(self, text: str, then: Address) -> Address:
        return self._asm.literal(op.MARKUP, text.encode(), then)
