"""The program for a schema's plan."""

from __future__ import annotations

import json
import re
from threading import Lock
from typing import NamedTuple

from cachetools import LRUCache, cached

from vllm_structured_plugin.codegen import members, regular
from vllm_structured_plugin.constraint import Change, JsonStyle
from vllm_structured_plugin.errors import Problem, RefusalError
from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.program.assembler import Assembler
from vllm_structured_plugin.program.instructions import Fragment, Program
from vllm_structured_plugin.schema import digits, numerals, strings
from vllm_structured_plugin.schema.forms import (
    Form,
    ListForm,
    Literals,
    ObjectForm,
    Plan,
    SetForm,
)
from vllm_structured_plugin.schema.terms import Number, String, Term, TextTest


class Written(NamedTuple):
    fragment: Fragment
    changes: frozenset[Change]


def for_plan(plan: Plan, style: JsonStyle) -> Written:
    writer = Writer(plan, style)
    return writer.finish(writer.value(plan.root, writer.asm.done))


def gap_rule(style: JsonStyle) -> Program | None:
    if not style.max_whitespace:
        return None
    try:
        return regular.for_gap(style.whitespace_pattern, style.max_whitespace)
    except RefusalError as error:
        problem = error.problems[0]
        raise RefusalError(
            Problem(problem.category, problem.reason, keyword="whitespace_pattern")
        ) from None


@cached(LRUCache(2**24, getsizeof=lambda program: len(program.code)), lock=Lock())
def _scalar(shape: String | Number) -> Program:
    if isinstance(shape, Number):
        return regular.for_language(numerals.language(shape))
    return regular.for_json_string(strings.language(shape))


def encode(text: str) -> bytes:
    return text.encode(errors="backslashreplace")  # a lone surrogate becomes its JSON escape


class Writer:
    def __init__(self, plan: Plan, style: JsonStyle, markers: tuple[str, ...] = ()) -> None:
        """No string that it writes will hold one of the `markers`."""
        self._markers = markers
        self._plan = plan
        self._style = style
        self._changes = set(plan.changes)
        self.asm = Assembler()
        self._rules: dict[Term, int] = {}
        self._unwritten: list[Term] = []
        gap = gap_rule(style)
        self._gap_rule = self.asm.link(gap) if gap else None

    def finish(self, entry: int) -> Written:
        while self._unwritten:
            term = self._unwritten.pop()
            options = [self.form(form) for form in self._plan.forms[term]]
            self.asm.bind(self._rules[term], self.asm.fork(options))
        return Written(self.asm.fragment(entry), frozenset(self._changes))

    def _rule(self, term: Term) -> int:
        if term not in self._rules:
            self._rules[term] = self.asm.label()
            self._unwritten.append(term)
        return self._rules[term]

    def form(self, form: Form) -> int:
        if isinstance(form, Literals):
            return self._literals(form.texts, self.asm.done)
        if isinstance(form, ListForm):
            return self._list(form)
        if isinstance(form, SetForm):
            return self._set(form)
        if isinstance(form, ObjectForm):
            return self.members(form, _Braces(self))
        scalar = self.text(form) if isinstance(form, String) else self._number(form)
        return self.asm.imported(_scalar(scalar))

    def members(self, form: ObjectForm, notation: members.Notation) -> int:
        order = self._style.key_order
        if self._style.strict_key_order is None and members.is_reordered(form, order):
            self._changes.add(Change.KEY_ORDER)
        return members.write(self.asm, form, notation, order)

    def _number(self, shape: Number) -> Number:
        if not self._style.intended:
            return shape
        if not (shape.whole and shape.low and shape.high):
            self._changes.add(Change.DIGITS)
        return digits.bounded_number(shape)

    def text(self, shape: String) -> String:
        """The strings of the shape that may be written."""
        if self._style.intended and (bounded := digits.bounded_string(shape)) is not shape:
            self._changes.add(Change.DIGITS)
            shape = bounded
        if self._markers:
            marked = TextTest("pattern", "|".join(map(re.escape, self._markers)), wanted=False)
            shape = strings.intersect(shape, String(tests=(marked,)))
            if strings.is_empty(shape):
                raise self._holds_marker()
        return shape

    def check_literals(self, texts: tuple[str, ...]) -> None:
        for marker in self._markers:
            if any(json.dumps(marker, ensure_ascii=False)[1:-1] in text for text in texts):
                raise self._holds_marker()

    def _holds_marker(self) -> RefusalError:
        reason = (
            f"asks for a string with {' or '.join(self._markers)} in it, which would break the tag."
        )
        return RefusalError(Problem("unsupported", reason, ""))

    def gap(self, then: int) -> int:
        if self._gap_rule is None or then == self.asm.fail:
            return then
        return self.asm.call(self._gap_rule, then)

    def mark(self, mark: bytes, then: int) -> int:
        return self.asm.literal(op.SYNTAX, mark, then)

    def value(self, term: Term, then: int) -> int:
        return self.asm.call(self._rule(term), then)

    def _literals(self, texts: tuple[str, ...], then: int) -> int:
        asm = self.asm
        self.check_literals(texts)
        bare = [encode(text) for text in texts if text[0] != '"']
        quoted = [encode(text[1:-1]) for text in texts if text[0] == '"']
        inside = asm.one_of(op.VALUE, quoted, self.mark(b'"', then)) if quoted else asm.fail
        return asm.fork((asm.one_of(op.VALUE, bare, then), self.mark(b'"', inside)))

    def _list(self, form: ListForm) -> int:
        asm, graph, longest = self.asm, form.items, form.shape.longest
        close = self.mark(b"]", asm.done)
        labels = [asm.label() for _ in graph.edges]
        for node, edges in enumerate(graph.edges):
            options = [close] if graph.accepting[node] else []
            for item, target in edges:
                entry = self.value(item, labels[target])
                entry = self.mark(b",", self.gap(entry)) if node else entry
                limit = None if longest is None else longest - graph.distances[target]
                options.append(asm.count(limit, entry))
            asm.bind(labels[node], self.gap(asm.fork(options)))
        return self.mark(b"[", labels[0])

    def _set(self, form: SetForm) -> int:
        asm = self.asm
        close = self.mark(b"]", asm.done)
        widest = max((len(encode(text)) for text in form.texts), default=0)

        def item(then: int, *, first: bool) -> int:
            entry = asm.fork(
                asm.emit(op.CLAIM, bit, widest - len(encode(text)), self._literals((text,), then))
                for bit, text in enumerate(form.texts)
            )
            entry = entry if first else self.mark(b",", self.gap(entry))
            return asm.emit(op.ROOM, form.longest, 0, entry)

        entry = loop = asm.label()
        asm.bind(loop, self.gap(asm.fork((close, item(loop, first=False)))))
        for _ in range(form.shortest - 1):
            entry = self.gap(item(entry, first=False))
        empty = asm.fail if form.shortest else close
        return self.mark(b"[", self.gap(asm.fork((item(entry, first=True), empty))))


class _Braces:
    """JSON's own way to write an object."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer

    def open(self, then: int) -> int:
        return self._writer.mark(b"{", then)

    def close(self) -> int:
        return self._writer.mark(b"}", self._writer.asm.done)

    def gap(self, then: int) -> int:
        return self._writer.gap(then)

    def separator(self, then: int) -> int:
        return self._writer.mark(b",", self.gap(then))

    def member(self, key: str | String, value: Term, then: int) -> int:
        writer = self._writer
        then = writer.gap(writer.mark(b":", writer.gap(writer.value(value, then))))
        if isinstance(key, str):
            return writer.mark(encode(json.dumps(key, ensure_ascii=False)), then)
        return writer.asm.call(writer.form(key), then)
