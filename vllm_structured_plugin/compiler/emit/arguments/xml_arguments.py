"""Turn a schema's plan into the program for a tool's arguments, with an element for each.

In the style `qwen_xml`, {"city": "Oslo", "days": [1]} is written as
`<parameter=city>Oslo</parameter><parameter=days>[1]</parameter>`. Strings are bare, and every other
value is JSON. `xml_styles` lists the styles, and `xml_trees` adds what those need that nest.
"""

from __future__ import annotations

import json
from dataclasses import replace

from vllm_structured_plugin.common.constraint import JsonStyle
from vllm_structured_plugin.common.errors import Problem, RefusalError
from vllm_structured_plugin.compiler.emit import json_value, regular
from vllm_structured_plugin.compiler.emit.arguments import bare_text
from vllm_structured_plugin.compiler.emit.arguments.xml_styles import XmlStyle
from vllm_structured_plugin.compiler.emit.json_value import Writer, Written
from vllm_structured_plugin.compiler.schema.diagnostics.blame import blamed
from vllm_structured_plugin.compiler.schema.plan import examples, forms
from vllm_structured_plugin.compiler.schema.plan.forms import Form, Plan
from vllm_structured_plugin.compiler.schema.plan.object_layout import FEW_KEYS
from vllm_structured_plugin.compiler.schema.terms import Number, String, Term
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
        self._writer = Writer(plan, json_style, style.markers)
        self._asm = self._writer.asm
        self._plan = plan
        self._style = style
        max_gap = max(json_style.max_whitespace, _MIN_GAP)
        self._gap_rule = self._asm.link(regular.for_gap(None, max_gap))

    def write(self, style_name: str) -> Written:
        objects = json_value.root_objects(self._plan)
        if not objects:
            reason = f"must allow an object, to be written as {style_name}."
            raise RefusalError(Problem("invalid", reason, ""))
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
                    options += self._strings(form, closing)
            elif isinstance(form, forms.Literals):
                options += self._literals(form, closing, may_be_string=may_be_string)
            else:
                json_type = _JSON_TYPES[type(form)]
                options.append(self._other(json_type, form, closing, may_be_string=may_be_string))
        return self._asm.fork(options)

    def _strings(self, shape: String, closing: Address) -> list[Address]:
        if shape == String():
            rule = self._asm.link(bare_text.without(self._writer.avoided))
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
        needs_no_padding = self._text_rule(shape, _NO_LINE_END_AT_EITHER_END)
        return [self._string(needs_no_padding, closing), self._padded_string(any_text, closing)]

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
        markup = self._style.after_key.format(type=json_type, is_string=is_string)
        if "\n" not in markup:
            return self._markup(markup, value)
        before_gap, _, after_gap = markup.partition("\n")
        return self._markup(before_gap, self.gap(self._markup(after_gap, value)))

    def _text_rule(self, shape: String, pattern: str) -> Address:
        return self._asm.link(bare_text.matching(shape, pattern))

    def _markup(self, text: str, then: Address) -> Address:
        return self._asm.literal(op.MARKUP, text.encode(), then)
