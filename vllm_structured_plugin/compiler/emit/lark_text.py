"""Turn a Lark grammar into the program for a string, as the input of a custom tool needs.

The string must also pass an automaton, which keeps the markers of its notation out of it. So this
is the product of a grammar and an automaton. Small rules are inlined, which makes most grammars one
graph. Any other rule is written once for each pair of states that it can start and end in.
"""

from __future__ import annotations

import math
from typing import NamedTuple, NoReturn, TypeAlias

from vllm_structured_plugin.common.errors import refusal
from vllm_structured_plugin.common.json_types import Json
from vllm_structured_plugin.common.meter import spend
from vllm_structured_plugin.compiler.emit import gbnf, regular
from vllm_structured_plugin.compiler.emit.spelling import Quoting
from vllm_structured_plugin.compiler.grammar import (
    lark_syntax,
    left_recursion,
    operator_loops,
    rule_analysis,
    tree,
)
from vllm_structured_plugin.compiler.grammar.tree import Expression, Reference, Rules
from vllm_structured_plugin.compiler.regex import charset
from vllm_structured_plugin.compiler.regex.automata import Automaton
from vllm_structured_plugin.compiler.regex.charset import CharSet
from vllm_structured_plugin.compiler.regex.expressions import Characters, Group, Repeat
from vllm_structured_plugin.compiler.regex.graph import START, breadth_first
from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.program.assembler import Assembler
from vllm_structured_plugin.program.instructions import Address
from vllm_structured_plugin.program.program import Program

_MAX_INLINED = 200  # nodes
_END = 0  # the node at which every rule ends
_NO_EXTENSIONS = "has %json or another extension of Lark, which a custom tool cannot have."


class _Entry(NamedTuple):
    rule: str
    state: int  # of the automaton, where the rule starts


class _Call(NamedTuple):
    entry: _Entry
    state: int  # where the rule ends


_Pair: TypeAlias = tuple[int, int]  # a node of the grammar, and a state of the automaton
_Step: TypeAlias = CharSet | tree.Boundary | None  # only a set of characters reads anything
_Edges: TypeAlias = list[tuple[_Step | _Call, _Pair]]


def within(grammar: str, automaton: Automaton, quoting: Quoting | None) -> Program:
    """Return a program for the texts that both allow, in quotes if there is a quoting."""
    if lark_syntax.needs_llguidance(grammar):
        raise refusal("unsupported", _NO_EXTENSIONS)
    rules = rule_analysis.pruned(lark_syntax.parse(grammar, _refuse_schema))
    rules = left_recursion.without_left_recursion(operator_loops.as_loops(rules))
    root = _Entry("root", START)
    product = _Product(_Nodes(rules), automaton, root)
    ends = [state for state in product.ends[root] if automaton.accepting[state]]
    if not ends:
        raise refusal("unsupported", "has no text that can be written in this style of tag.")
    asm = Assembler()
    quote = quoting.quote.encode() if quoting else b""
    text = _Writer(asm, product, quoting).write(root, ends, asm.literal(op.SYNTAX, quote, asm.done))
    return asm.finish(asm.literal(op.SYNTAX, quote, text))


def _refuse_schema(schema: Json) -> NoReturn:
    raise refusal("unsupported", _NO_EXTENSIONS)


class _Nodes:
    """This is the grammar as a graph. An edge reads a character, calls a rule, or does neither."""

    def __init__(self, rules: Rules) -> None:
        self.edges: list[list[tuple[_Step | str, int]]] = [[]]
        self._rules = rules
        self._starts: dict[str, int] = {}
        self._sizes: dict[str, float] = {}

    def start(self, rule: str) -> int:
        if rule not in self._starts:
            self._starts[rule] = self._write(self._rules[rule], _END)
        return self._starts[rule]

    def _add(self, *edges: tuple[_Step | str, int]) -> int:
        spend(1)
        self.edges.append(list(edges))
        return len(self.edges) - 1

    def _write(self, expression: Expression, then: int) -> int:
        match expression:
            case bytes():
                for character in reversed(expression.decode()):
                    then = self._add((charset.of(character), then))
                return then
            case Characters(chars):
                return self._add((chars, then))
            case tree.Ending() | tree.Unless() | tree.Detour():
                return self._add((expression, then))
            case Reference(name) if self._rule_size(name) <= _MAX_INLINED:
                return self._write(self._rules[name], then)
            case Reference(name):
                return self._add((name, then))
            case Repeat():
                return self._repeat(expression, then)
            case Group(options):
                starts = []
                for items in options:
                    start = then
                    for item in reversed(items):
                        start = self._write(item, start)
                    starts.append(start)
                return starts[0] if len(starts) == 1 else self._add(*((None, to) for to in starts))
        raise refusal("unsupported", _NO_EXTENSIONS)

    def _repeat(self, repeat: Repeat[Expression], then: int) -> int:
        body = repeat.body
        start = then
        if repeat.max_count is not None:
            for _ in range(repeat.max_count - repeat.min_count):
                start = self._add((None, then), (None, self._write(body, start)))
        else:
            start = self._add((None, then))
            if isinstance(body, Characters):  # an edge to its own node can have a shortcut
                self.edges[start].append((body.chars, start))
            else:
                self.edges[start].append((None, self._write(body, start)))
        for _ in range(repeat.min_count):
            spend(1)
            start = self._write(body, start)
        return start

    def _rule_size(self, name: str) -> float:
        if name not in self._sizes:
            self._sizes[name] = math.nan  # for a cycle to find, and so not to be inlined
            size = self._size(self._rules[name])
            self._sizes[name] = math.inf if math.isnan(size) else size
        return self._sizes[name]

    def _size(self, expression: Expression) -> float:
        match expression:
            case bytes():
                return len(expression)
            case Reference(name):
                size = self._rule_size(name)
                return 1 if size > _MAX_INLINED else size
            case Repeat(body, min_count, max_count):
                return 1 + self._size(body) * (max_count or min_count + 1)
            case Group(options):
                return 1 + sum(self._size(item) for items in options for item in items)
        return 1


class _Product:
    """This finds the pairs that can be reached from each entry, and the states that it ends in."""

    def __init__(self, nodes: _Nodes, automaton: Automaton, root: _Entry) -> None:
        self.nodes = nodes
        self.graphs: dict[_Entry, dict[_Pair, _Edges]] = {}
        self.ends: dict[_Entry, list[int]] = {}
        self._automaton = automaton
        # Each caller is an entry, one of its pairs, and the node to go on at.
        self._callers: dict[_Entry, list[tuple[_Entry, _Pair, int]]] = {}
        self._pending: list[tuple[_Entry, _Pair]] = []
        self._enter(root)
        while self._pending:
            self._visit(*self._pending.pop())

    def start(self, entry: _Entry) -> _Pair:
        return self.nodes.start(entry.rule), entry.state

    def _enter(self, entry: _Entry) -> None:
        if entry not in self.graphs:
            self.graphs[entry] = {self.start(entry): []}
            self.ends[entry] = []
            self._callers[entry] = []
            self._pending.append((entry, self.start(entry)))

    def _link(self, entry: _Entry, pair: _Pair, label: _Step | _Call, to: _Pair) -> None:
        spend(1)
        graph = self.graphs[entry]
        graph[pair].append((label, to))
        if to not in graph:
            graph[to] = []
            self._pending.append((entry, to))

    def _visit(self, entry: _Entry, pair: _Pair) -> None:
        node, state = pair
        if node == _END:
            self.ends[entry].append(state)
            for caller, source, then in self._callers[entry]:
                self._link(caller, source, _Call(entry, state), (then, state))
        for label, then in self.nodes.edges[node]:
            if label is None or isinstance(label, tree.Boundary):
                self._link(entry, pair, label, (then, state))
            elif isinstance(label, str):
                called = _Entry(label, state)
                self._enter(called)
                self._callers[called].append((entry, pair, then))
                for end in self.ends[called]:
                    self._link(entry, pair, _Call(called, end), (then, end))
            else:
                for chars, next_state in self._automaton.edges[state]:
                    if common := charset.intersect(label, chars):
                        self._link(entry, pair, common, (then, next_state))


class _Writer:
    def __init__(self, asm: Assembler, product: _Product, quoting: Quoting | None) -> None:
        self._asm = asm
        self._product = product
        self._quoting = quoting
        self._rules: dict[_Call, Address] = {}
        self._unwritten: list[_Call] = []

    def write(self, root: _Entry, ends: list[int], then: Address) -> Address:
        entry = self._rule(root, ends, then)
        while self._unwritten:
            call = self._unwritten.pop()
            self._asm.bind(self._rules[call], self._rule(call.entry, [call.state], self._asm.done))
        return entry

    def _rule(self, entry: _Entry, ends: list[int], then: Address) -> Address:
        """Write only the pairs that lead to one of the ends, so that there is no dead end."""
        asm = self._asm
        graph = self._product.graphs[entry]
        spend(len(graph))
        sources: dict[_Pair, list[_Pair]] = {pair: [] for pair in graph}
        for pair, edges in graph.items():
            for _, to in edges:
                sources[to].append(pair)
        live = breadth_first(((_END, state) for state in ends), sources.__getitem__)
        addresses = {pair: then if pair[0] == _END else asm.label() for pair in live}
        for pair, address in addresses.items():
            options = [
                self._edge(label, addresses[to], is_loop=to == pair)
                for label, to in graph[pair]
                if to in live
            ]
            if options:
                asm.bind(address, asm.fork(options))
        return addresses[self._product.start(entry)]

    def _edge(self, label: _Step | _Call, then: Address, *, is_loop: bool) -> Address:
        asm = self._asm
        if label is None:
            return then
        if isinstance(label, tree.Boundary):
            return gbnf.write_boundary(asm, label, then)
        if isinstance(label, _Call):
            if label not in self._rules:
                self._rules[label] = asm.label()
                self._unwritten.append(label)
            return asm.call(self._rules[label], then)
        reader = regular.character(asm, label, then, self._quoting)
        shortcut = regular.shortcut_in(self._quoting)
        if is_loop and shortcut is not None and not charset.subtract(regular.PLAIN, label):
            return asm.shortcut(shortcut, reader, margin=0, max_length=op.UNLIMITED)
        return reader
