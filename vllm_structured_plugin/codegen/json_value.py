"""Turns a schema's plan into the program for its instances, written as JSON.

Each term of the plan becomes a rule, which forks to the term's forms. Objects are left to
`members`, and strings and numbers to `regular`.
"""

from __future__ import annotations

import json
from dataclasses import replace
from typing import NamedTuple

from vllm_structured_plugin.codegen import members, patterns, regular
from vllm_structured_plugin.constraint import Change, JsonStyle
from vllm_structured_plugin.errors import Problem, RefusalError
from vllm_structured_plugin.meter import cached
from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.program.assembler import Assembler
from vllm_structured_plugin.program.instructions import Address
from vllm_structured_plugin.program.program import Program
from vllm_structured_plugin.schema import digits, numerals, strings
from vllm_structured_plugin.schema.blame import blamed
from vllm_structured_plugin.schema.forms import (
    Form,
    ListForm,
    Literals,
    ObjectForm,
    Plan,
    SetForm,
)
from vllm_structured_plugin.schema.terms import ANYTHING, Number, String, Term


class Written(NamedTuple):
    program: Program
    changes: frozenset[Change]


def for_plan(plan: Plan, style: JsonStyle) -> Written:
    writer = Writer(plan, style)
    return writer.finish(writer.value(plan.root, writer.asm.done))


def root_objects(plan: Plan) -> list[ObjectForm]:
    """The forms of the whole instance that are objects."""
    return [form for form in plan.forms[plan.root] if isinstance(form, ObjectForm)]


def gap_rule(style: JsonStyle) -> Program | None:
    """For the white space between two JSON tokens. None if there may be none."""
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
    """As it stands between the quotes of a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def encode(text: str) -> bytes:
    return text.encode(errors="backslashreplace")  # a lone surrogate becomes its JSON escape


def is_string(literal: str) -> bool:
    """Of the JSON text of a value."""
    return literal[0] == '"'


@cached(regular.CACHE_BYTES)
def _scalar(shape: String | Number) -> Program:
    if isinstance(shape, Number):
        return regular.for_language(numerals.language(shape))
    return patterns.for_json_string(shape)


class Writer:
    """Writes one plan. A method that takes no `then` returns a rule."""

    def __init__(self, plan: Plan, style: JsonStyle, markers: tuple[str, ...] = ()) -> None:
        """No string that it writes will hold one of the `markers`."""
        self.asm = Assembler()
        self._plan = plan
        self._style = style
        self._markers = markers
        self._changes = set(plan.changes)
        # Terms may refer to each other, so a rule is a label until `finish` writes it.
        self._rules: dict[Term, Address] = {}
        self._unwritten: list[Term] = []
        gap = gap_rule(style)
        self._gap_rule = None if gap is None else self.asm.link(gap)

    def finish(self, entry: Address) -> Written:
        while self._unwritten:
            term = self._unwritten.pop()
            options = [self.form(form) for form in self._plan.forms[term]]
            self.asm.bind(self._rules[term], self.asm.fork(options))
        return Written(self.asm.finish(entry), frozenset(self._changes))

    def value(self, term: Term, then: Address) -> Address:
        if term not in self._rules:
            self._rules[term] = self._new_rule(term)
        return self.asm.call(self._rules[term], then)

    def form(self, form: Form) -> Address:
        if isinstance(form, Literals):
            return self._literals(form.texts, self.asm.done)
        if isinstance(form, ListForm):
            return self._list(form)
        if isinstance(form, SetForm):
            return self._set(form)
        if isinstance(form, ObjectForm):
            return self.members(form, _Braces(self))
        with blamed(form.origin):
            if isinstance(form, String):
                return self.asm.link(_scalar(self.writable_strings(form)))
            return self.asm.link(_scalar(self._writable_numbers(form)))

    def members(self, form: ObjectForm, notation: members.Notation) -> Address:
        order = self._style.key_order
        if self._style.strict_key_order is None and members.is_reordered(form, order):
            self._changes.add(Change.KEY_ORDER)
        return members.write(self.asm, form, notation, order)

    def gap(self, then: Address) -> Address:
        if self._gap_rule is None or then == self.asm.fail:
            return then
        return self.asm.call(self._gap_rule, then)

    def syntax(self, text: bytes, then: Address) -> Address:
        return self.asm.literal(op.SYNTAX, text, then)

    def comma(self, then: Address) -> Address:
        return self.syntax(b",", self.gap(then))

    def writable_strings(self, shape: String) -> String:
        """The shape, less the strings with an endless run of digits or with a marker."""
        if self._style.intended:
            bounded = digits.bounded_string(shape)
            if bounded is not shape:
                self._changes.add(Change.DIGITS)
                shape = bounded
        if self._markers:
            shape = strings.without(shape, self._markers)
            if strings.is_empty(shape):
                raise self._marker_refusal()
        return shape

    def check_literals(self, texts: tuple[str, ...]) -> None:
        """Raises RefusalError if one holds a marker."""
        for marker in map(escaped, self._markers):
            if any(marker in text for text in texts):
                raise self._marker_refusal()

    def _new_rule(self, term: Term) -> Address:
        if term is ANYTHING and self._plan.root is not ANYTHING:
            # Free JSON comes out the same for every schema, so as a program it is stored once.
            writer = Writer(replace(self._plan, root=ANYTHING), self._style, self._markers)
            written = writer.finish(writer.value(ANYTHING, writer.asm.done))
            self._changes |= written.changes
            return self.asm.link(written.program)
        self._unwritten.append(term)
        return self.asm.label()

    def _marker_refusal(self) -> RefusalError:
        markers = " or ".join(self._markers)
        reason = f"asks for a string with {markers} in it, which would break the tag."
        return RefusalError(Problem("unsupported", reason, ""))

    def _writable_numbers(self, shape: Number) -> Number:
        if not self._style.intended:
            return shape
        if not (shape.whole and shape.low and shape.high):
            self._changes.add(Change.DIGITS)
        return digits.bounded_number(shape)

    def _literals(self, texts: tuple[str, ...], then: Address) -> Address:
        """Strings are kept apart from the rest, since their quotes are syntax."""
        self.check_literals(texts)
        asm = self.asm
        contents = [encode(text[1:-1]) for text in texts if is_string(text)]
        others = [encode(text) for text in texts if not is_string(text)]
        inside_quotes = asm.fail
        if contents:
            inside_quotes = asm.one_of(op.VALUE, contents, self.syntax(b'"', then))
        return asm.fork((asm.one_of(op.VALUE, others, then), self.syntax(b'"', inside_quotes)))

    def _list(self, form: ListForm) -> Address:
        """The address says which node of the items' graph is reached; the register counts items."""
        asm = self.asm
        graph = form.items
        longest = form.shape.longest
        close = self.syntax(b"]", asm.done)
        labels = [asm.label() for _ in graph.edges]
        for node, edges in enumerate(graph.edges):
            options = [close] if graph.accepting[node] else []
            for item, target in edges:
                entry = self.value(item, labels[target])
                if node != 0:  # the start, where no item has come
                    entry = self.comma(entry)
                # The items that must still come count against the limit.
                limit = None if longest is None else longest - graph.distances[target]
                options.append(asm.count(limit, entry))
            asm.bind(labels[node], self.gap(asm.fork(options)))
        return self.syntax(b"[", labels[0])

    def _set(self, form: SetForm) -> Address:
        """The register has a bit for each literal. The count up to `shortest` is in the address."""
        asm = self.asm
        close = self.syntax(b"]", asm.done)
        widest = max((len(encode(text)) for text in form.texts), default=0)

        def item(then: Address, *, is_first: bool) -> Address:
            options = []
            for bit, text in enumerate(form.texts):
                literal = self._literals((text,), then)
                # The short ones may be used up, so steering reckons with the widest.
                options.append(asm.claim(bit, literal, extra_distance=widest - len(encode(text))))
            entry = asm.fork(options)
            if not is_first:
                entry = self.comma(entry)
            return asm.if_fewer_claimed(form.longest, entry)

        long_enough = asm.label()
        asm.bind(long_enough, self.gap(asm.fork((close, item(long_enough, is_first=False)))))
        after_first = long_enough
        for _ in range(form.shortest - 1):
            after_first = self.gap(item(after_first, is_first=False))
        first = item(after_first, is_first=True)
        empty = close if form.shortest == 0 else asm.fail
        return self.syntax(b"[", self.gap(asm.fork((first, empty))))


class _Braces:
    """JSON's own `members.Notation`."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer

    def open(self, then: Address) -> Address:
        return self._writer.syntax(b"{", then)

    def close(self) -> Address:
        return self._writer.syntax(b"}", self._writer.asm.done)

    def gap(self, then: Address) -> Address:
        return self._writer.gap(then)

    def separator(self, then: Address) -> Address:
        return self._writer.comma(then)

    def member(self, key: str | String, value: Term, then: Address) -> Address:
        writer = self._writer
        after_colon = writer.gap(writer.value(value, then))
        after_key = writer.gap(writer.syntax(b":", after_colon))
        if isinstance(key, str):
            return writer.syntax(encode(f'"{escaped(key)}"'), after_key)
        return writer.asm.call(writer.form(key), after_key)
