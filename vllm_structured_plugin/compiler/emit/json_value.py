"""Turn a schema's plan into the program for its instances, written as JSON.

Each term of the plan becomes a rule, which forks to the term's forms. Objects are left to
`members`, arrays to `items`, strings to `patterns`, and numbers to `regular`.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from vllm_structured_plugin.common.constraint import Change, JsonStyle, KeyOrder
from vllm_structured_plugin.common.errors import Problem, RefusalError
from vllm_structured_plugin.common.meter import cached
from vllm_structured_plugin.compiler.emit import (
    items,
    members,
    patterns,
    regular,
    remainders,
    spelling,
)
from vllm_structured_plugin.compiler.emit.notation import ArrayNotation, ObjectNotation
from vllm_structured_plugin.compiler.schema.algebra import strings
from vllm_structured_plugin.compiler.schema.diagnostics.blame import blamed
from vllm_structured_plugin.compiler.schema.lexical import digits, multiples, numerals
from vllm_structured_plugin.compiler.schema.plan import forms
from vllm_structured_plugin.compiler.schema.plan.forms import Form, Plan
from vllm_structured_plugin.compiler.schema.terms import ANYTHING, Number, String, Term
from vllm_structured_plugin.program import entries
from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.program.assembler import Assembler
from vllm_structured_plugin.program.instructions import Address
from vllm_structured_plugin.program.program import Program


class Written(NamedTuple):
    program: Program
    changes: frozenset[Change]


def root_objects(plan: Plan) -> list[forms.ObjectForm]:
    return [form for form in plan.forms[plan.root] if isinstance(form, forms.ObjectForm)]


def arguments_of(plan: Plan, style_name: str) -> list[forms.ObjectForm]:
    """Return the root's objects, for a style that can write nothing else."""
    objects = root_objects(plan)
    if not objects:
        reason = f"must allow an object, to be written as {style_name}."
        raise RefusalError(Problem("invalid", reason, ""))
    return objects


def gap_rule(style: JsonStyle) -> Program | None:
    """Return the rule for white space between JSON tokens, or None if none is allowed."""
    if style.max_whitespace == 0:
        return None
    try:
        return regular.for_gap(style.whitespace_pattern, style.max_whitespace)
    except RefusalError as error:
        problem = error.problems[0]
        raise RefusalError(
            Problem(problem.category, problem.reason, keyword="whitespace_pattern")
        ) from None


def escaped(text: str) -> str:
    """Return the text as it stands between the quotes of a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def encode(text: str) -> bytes:
    return text.encode(errors="backslashreplace")  # a lone surrogate becomes its JSON escape


def is_string(literal: str) -> bool:
    return literal[0] == '"'


@cached(regular.CACHE_BYTES)
def scalar(shape: String | Number, quoting: spelling.Quoting = spelling.JSON) -> Program:
    if isinstance(shape, Number) and multiples.is_large(shape):
        return remainders.for_number(shape)
    if isinstance(shape, Number):
        return regular.for_language(numerals.language(shape))
    return patterns.for_string(shape, quoting)


class Writer:
    """This emits one plan. A method that takes no `then` returns a rule."""

    item_notation = entries.JSON
    key_notation = entries.JSON

    def __init__(self, plan: Plan, style: JsonStyle, markers: tuple[str, ...] = ()) -> None:
        """No string that it writes will hold one of the `markers`, or of the style's `excludes`."""
        self.asm = Assembler()
        self.avoided = (*markers, *style.excludes)
        self._plan = plan
        self._style = style
        self._markers = markers
        self._changes = set(plan.changes)
        # Terms may refer to each other, so a rule is a label until `finish` writes it.
        self._rules: dict[Hashable, Address] = {}
        self._unwritten: list[tuple[Address, Callable[[], Address]]] = []
        gap = gap_rule(style)
        self._gap_rule = None if gap is None else self.asm.link(gap)

    def write(self) -> Written:
        """Write the program for the plan's root."""
        return self.finish(self.value(self._plan.root, self.asm.done))

    def finish(self, entry: Address) -> Written:
        while self._unwritten:
            label, write = self._unwritten.pop()
            self.asm.bind(label, write())
        if self.asm.has_loose_entries:  # this change turns on the dropping of duplicates
            self._changes.add(Change.REPEATS)
        return Written(self.asm.finish(entry), frozenset(self._changes))

    def rule(self, name: Hashable, write: Callable[[], Address]) -> Address:
        """Return a label for the named rule, which is written once, by `finish`."""
        if name not in self._rules:
            self._rules[name] = self.asm.label()
            self._unwritten.append((self._rules[name], write))
        return self._rules[name]

    def value(self, term: Term, then: Address) -> Address:
        return self.asm.call(self.value_rule(term), then)

    def value_rule(self, term: Term) -> Address:
        if term is ANYTHING and self._plan.root is not ANYTHING and term not in self._rules:
            self._rules[term] = self._free_value()
        return self.rule(term, partial(self._any_form, term))

    def form(self, form: Form) -> Address:
        if isinstance(form, forms.Literals):
            return self.literals(self.writable_literals(form.texts), self.asm.done)
        if isinstance(form, forms.ListForm | forms.SetForm):
            return self.items(form, _Brackets(self))
        if isinstance(form, forms.ObjectForm):
            return self.members(form, _Braces(self))
        with blamed(form.origin):
            if isinstance(form, String):
                return self.string(form)
            return self.asm.link(scalar(self._writable_numbers(form)))

    def items(self, form: forms.ListForm | forms.SetForm, notation: ArrayNotation) -> Address:
        if form.is_loose:
            self._changes.add(Change.REPEATS)
        form = replace(form, is_loose=form.is_loose and self._style.drops_repeats)
        return items.write(self.asm, self.writable_items(form), notation)

    def members(self, form: forms.ObjectForm, notation: ObjectNotation) -> Address:
        style = self._style
        if form.is_loose and (form.extras or form.is_map):
            self._changes.add(Change.REPEATS)
        if form.is_loose and not style.drops_repeats:
            form = replace(form, is_loose=False)
        order = members.order_of(form, notation, style)
        if style.key_order is KeyOrder.OPTIONAL_LATE and members.is_reordered(form, order):
            self._changes.add(Change.KEY_ORDER)
        if style.excludes:
            for member in form.members:
                self.writable_literals((json.dumps(member.name),))
        return members.write(self.asm, form, notation, order)

    def gap(self, then: Address) -> Address:
        if self._gap_rule is None or then == self.asm.fail:
            return then
        return self.asm.call(self._gap_rule, then)

    def syntax(self, text: bytes, then: Address) -> Address:
        return self.asm.literal(op.SYNTAX, text, then)

    # How strings are spelled, which a subclass may change.

    def string(self, shape: String) -> Address:
        return self.asm.link(scalar(self.writable_strings(shape)))

    def unnamed_key(self, shape: String) -> Address:
        return self.form(shape)

    def named_key(self, name: str, then: Address) -> Address:
        return self.syntax(encode(f'"{escaped(name)}"'), then)

    def quote(self, then: Address) -> Address:
        return self.syntax(b'"', then)

    def contents(self, literal: str) -> bytes:
        """Return what stands between the quotes, given the JSON of a string."""
        return encode(literal[1:-1])

    def literals(self, texts: tuple[str, ...], then: Address) -> Address:
        """Write any of the literals. Strings are written apart, since their quotes are syntax."""
        asm = self.asm
        contents = [self.contents(text) for text in texts if is_string(text)]
        others = [encode(text) for text in texts if not is_string(text)]
        inside_quotes = asm.fail
        if contents:
            inside_quotes = asm.one_of(op.VALUE, contents, self.quote(then))
        return asm.fork((asm.one_of(op.VALUE, others, then), self.quote(inside_quotes)))

    # What can be written.

    def writable_strings(self, shape: String) -> String:
        """Remove the strings that hold an endless run of digits or an avoided text."""
        if self._style.intended:
            bounded = digits.bounded_string(shape)
            if bounded is not shape:
                self._changes.add(Change.DIGITS)
                shape = bounded
        if self.avoided:
            shape = strings.without(shape, self.avoided)
            if strings.is_empty(shape):
                raise self._avoidance_refusal()
        return shape

    def writable_keys(self, shape: String) -> String:
        """Remove the excluded keys. A bare key's own pattern keeps the markers out."""
        return self.writable_strings(shape) if self._style.excludes else shape

    def writable_literals(self, texts: tuple[str, ...]) -> tuple[str, ...]:
        """Remove the excluded literals. Refuse if one holds a marker, or if none is left."""
        if not self.avoided:
            return texts
        kept = tuple(text for text in texts if not _holds_any(text, self._style.excludes))
        if (texts and not kept) or any(_holds_any(text, self._markers) for text in kept):
            raise self._avoidance_refusal()
        return kept

    def writable_items(
        self, form: forms.ListForm | forms.SetForm
    ) -> forms.ListForm | forms.SetForm:
        if isinstance(form, forms.ListForm):
            return form
        texts = self.writable_literals(form.texts)
        if len(texts) < form.min_length:
            raise self._avoidance_refusal()
        return replace(form, texts=texts, max_length=min(form.max_length, len(texts)))

    def _writable_numbers(self, shape: Number) -> Number:
        if not self._style.intended:
            return shape
        if not (shape.is_integer and shape.low and shape.high):
            self._changes.add(Change.DIGITS)
        return digits.bounded_number(shape)

    def _avoidance_refusal(self) -> RefusalError:
        avoided = " or ".join(self.avoided)
        reason = f"asks for a string with {avoided} in it, which the tag rules out."
        return RefusalError(Problem("unsupported", reason, ""))

    def _any_form(self, term: Term) -> Address:
        return self.asm.fork([self.form(form) for form in self._plan.forms[term]])

    def _free_value(self) -> Address:
        """Import unconstrained JSON as a program of its own, which all schemas then share."""
        writer = type(self)(replace(self._plan, root=ANYTHING), self._style, self._markers)
        written = writer.write()
        self._changes |= written.changes
        return self.asm.link(written.program)


def _holds_any(literal: str, parts: tuple[str, ...]) -> bool:
    return is_string(literal) and any(part in json.loads(literal) for part in parts)


class _Container:
    _opener: bytes
    _closer: bytes

    def __init__(self, writer: Writer) -> None:
        self._writer = writer

    def open(self, then: Address) -> Address:
        return self._writer.syntax(self._opener, then)

    def close(self) -> Address:
        return self._writer.syntax(self._closer, self._writer.asm.done)

    def gap(self, then: Address) -> Address:
        return self._writer.gap(then)

    def separator(self, then: Address) -> Address:
        return self._writer.syntax(b",", self._writer.gap(then))

    def marked_separator(self, then: Address) -> Address:
        return self._writer.asm.marked_separator(op.SYNTAX, ord(","), self.separator(then))


class _Brackets(_Container):
    """This is the `ArrayNotation` of JSON."""

    _opener = b"["
    _closer = b"]"

    def item(self, value: Term, then: Address, reserve: int | None = None) -> Address:
        writer = self._writer
        if reserve is None:
            return writer.value(value, then)
        return writer.asm.entry(writer.item_notation, writer.value_rule(value), then, reserve)

    def literal_item(
        self, texts: tuple[str, ...], then: Address, reserve: int | None = None
    ) -> Address:
        writer = self._writer
        if reserve is None:
            return writer.literals(texts, then)
        rule = writer.literals(texts, writer.asm.done)
        return writer.asm.entry(writer.item_notation, rule, then, reserve)


class _Braces(_Container):
    """This is the `ObjectNotation` of JSON."""

    starts_with_key = True
    _opener = b"{"
    _closer = b"}"

    def member(
        self, key: str | String, value: Term, then: Address, reserve: int | None = None
    ) -> Address:
        writer = self._writer
        after_colon = writer.gap(writer.value(value, then))
        after_key = writer.gap(writer.syntax(b":", after_colon))
        if reserve is None:
            assert isinstance(key, str), "an unnamed key is always an entry"
            return writer.named_key(key, after_key)
        if isinstance(key, str):
            rule = writer.named_key(key, writer.asm.done)
        else:
            rule = writer.unnamed_key(key)
        return writer.asm.entry(writer.key_notation, rule, after_key, reserve)
