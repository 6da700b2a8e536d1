"""The program for a schema's plan."""

from __future__ import annotations

import json
from threading import Lock

from cachetools import LRUCache, cached

from vllm_structured_plugin.constraint import JsonStyle
from vllm_structured_plugin.errors import Problem, RefusalError
from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.program import regular
from vllm_structured_plugin.program.assembler import Assembler
from vllm_structured_plugin.program.instructions import Program
from vllm_structured_plugin.schema import numerals, strings
from vllm_structured_plugin.schema.forms import (
    Extra,
    Form,
    ListForm,
    Literals,
    Member,
    ObjectForm,
    Plan,
    SetForm,
)
from vllm_structured_plugin.schema.terms import Number, String, Term


def for_plan(plan: Plan, style: JsonStyle) -> Program:
    return _Writer(plan, style).program()


@cached(LRUCache(2**24, getsizeof=lambda program: len(program.code)), lock=Lock())
def _scalar(shape: String | Number) -> Program:
    if isinstance(shape, Number):
        return regular.for_language(numerals.language(shape))
    return regular.for_json_string(strings.language(shape))


def _encode(text: str) -> bytes:
    return text.encode(errors="backslashreplace")  # a lone surrogate becomes its JSON escape


class _Writer:
    def __init__(self, plan: Plan, style: JsonStyle) -> None:
        self._plan = plan
        self._asm = Assembler()
        self._rules: dict[Term, int] = {}
        self._unwritten: list[Term] = []
        self._gap_rule: int | None = None
        if style.max_whitespace:
            try:
                gap = regular.for_gap(style.whitespace_pattern, style.max_whitespace)
            except RefusalError as error:
                problem = error.problems[0]
                raise RefusalError(
                    Problem(problem.category, problem.reason, keyword="whitespace_pattern")
                ) from None
            self._gap_rule = self._asm.link(gap)

    def program(self) -> Program:
        entry = self._rule(self._plan.root)
        while self._unwritten:
            term = self._unwritten.pop()
            options = [self._form(form) for form in self._plan.forms[term]]
            self._asm.bind(self._rules[term], self._asm.fork(options))
        return self._asm.finish(entry)

    def _rule(self, term: Term) -> int:
        if term not in self._rules:
            self._rules[term] = self._asm.label()
            self._unwritten.append(term)
        return self._rules[term]

    def _form(self, form: Form) -> int:
        if isinstance(form, Literals):
            return self._literals(form.texts, self._asm.done)
        if isinstance(form, ListForm):
            return self._list(form)
        if isinstance(form, SetForm):
            return self._set(form)
        if isinstance(form, ObjectForm):
            return self._object(form)
        return self._asm.link(_scalar(form))

    def _gap(self, then: int) -> int:
        if self._gap_rule is None or then == self._asm.fail:
            return then
        return self._asm.call(self._gap_rule, then)

    def _mark(self, mark: bytes, then: int) -> int:
        return self._asm.literal(op.SYNTAX, mark, then)

    def _value(self, term: Term, then: int) -> int:
        return self._asm.call(self._rule(term), then)

    def _literals(self, texts: tuple[str, ...], then: int) -> int:
        asm = self._asm
        bare = [_encode(text) for text in texts if text[0] != '"']
        quoted = [_encode(text[1:-1]) for text in texts if text[0] == '"']
        inside = asm.one_of(op.VALUE, quoted, self._mark(b'"', then)) if quoted else asm.fail
        return asm.fork((asm.one_of(op.VALUE, bare, then), self._mark(b'"', inside)))

    def _list(self, form: ListForm) -> int:
        asm, graph, longest = self._asm, form.items, form.shape.longest
        close = self._mark(b"]", asm.done)
        labels = [asm.label() for _ in graph.edges]
        for node, edges in enumerate(graph.edges):
            options = [close] if graph.accepting[node] else []
            for item, target in edges:
                entry = self._value(item, labels[target])
                entry = self._mark(b",", self._gap(entry)) if node else entry
                limit = None if longest is None else longest - graph.distances[target]
                options.append(asm.count(limit, entry))
            asm.bind(labels[node], self._gap(asm.fork(options)))
        return self._mark(b"[", labels[0])

    def _set(self, form: SetForm) -> int:
        asm = self._asm
        close = self._mark(b"]", asm.done)
        widest = max((len(_encode(text)) for text in form.texts), default=0)

        def item(then: int, *, first: bool) -> int:
            entry = asm.fork(
                asm.emit(op.CLAIM, bit, widest - len(_encode(text)), self._literals((text,), then))
                for bit, text in enumerate(form.texts)
            )
            entry = entry if first else self._mark(b",", self._gap(entry))
            return asm.emit(op.ROOM, form.longest, 0, entry)

        entry = loop = asm.label()
        asm.bind(loop, self._gap(asm.fork((close, item(loop, first=False)))))
        for _ in range(form.shortest - 1):
            entry = self._gap(item(entry, first=False))
        empty = asm.fail if form.shortest else close
        return self._mark(b"[", self._gap(asm.fork((item(entry, first=True), empty))))

    def _object(self, form: ObjectForm) -> int:
        """The register counts members for `most`. The count up to `fewest` is in the address."""
        asm, most = self._asm, form.most
        close = self._mark(b"}", asm.done)
        enough = max(form.fewest, 1)

        def leaving(owed: int, entry: int) -> int:
            """Count a member, if that leaves room for those still owed."""
            return asm.count(None if most is None else most - owed, entry)

        def boundary(may_close: bool, choice: int, *, first: bool = False) -> int:
            more = choice if first else asm.count(most, self._mark(b",", self._gap(choice)), add=0)
            return self._gap(asm.fork((close if may_close else asm.fail, more)))

        # choices[n] writes the next member, when n have been written.
        owed = int(bool(form.last))
        tail = asm.fork(self._extra(extra, self._gap(close)) for extra in form.last)
        if form.extras:
            loop = asm.label()
            extras = asm.fork(self._extra(extra, loop) for extra in form.extras)
            tail = asm.fork((tail, leaving(owed, extras)))
            asm.bind(loop, boundary(not owed, tail))
        # Unnamed keys may repeat, so all of them together count as one.
        choices = [tail if n + 1 >= form.fewest else asm.fail for n in range(enough + 1)]
        for member in reversed(form.members):
            taken = [
                leaving(owed, self._member(member, boundary(not owed and n >= form.fewest, choice)))
                for n, choice in enumerate(choices)
                if n
            ]
            taken.append(taken[-1])
            skips = [asm.fail] * len(taken) if member.required else choices
            choices = [asm.fork(pair) for pair in zip(taken, skips, strict=True)]
            owed += member.required
        return self._mark(b"{", boundary(not owed and not form.fewest, choices[0], first=True))

    def _member(self, member: Member, then: int) -> int:
        if then == self._asm.fail:
            return then
        key = _encode(json.dumps(member.name, ensure_ascii=False))
        return self._mark(key, self._after_key(member.value, then))

    def _extra(self, extra: Extra, then: int) -> int:
        key = self._asm.link(_scalar(extra.key))
        return self._asm.call(key, self._after_key(extra.value, then))

    def _after_key(self, value: Term, then: int) -> int:
        return self._gap(self._mark(b":", self._gap(self._value(value, then))))
