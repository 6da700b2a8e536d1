"""Turn a Lark grammar into plain rules, in which each terminal sees to what stands before it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from vllm_structured_plugin.common.errors import excerpt, refusal
from vllm_structured_plugin.compiler.grammar import rule_analysis, tree
from vllm_structured_plugin.compiler.grammar.lexing import dead_ends, endings, terminals
from vllm_structured_plugin.compiler.grammar.lexing.boundaries import (
    TEXT_END,
    TEXT_START,
    Boundaries,
)
from vllm_structured_plugin.compiler.grammar.lexing.endings import NO_DEMAND, Variant
from vllm_structured_plugin.compiler.grammar.lexing.neighbours import Neighbours
from vllm_structured_plugin.compiler.grammar.lexing.terminals import Terminal
from vllm_structured_plugin.compiler.grammar.tree import Expression, Items, Reference, Rules
from vllm_structured_plugin.compiler.regex.expressions import Characters, Group, Repeat
from vllm_structured_plugin.compiler.regex.graph import START, breadth_first

_ROOT = "the root"  # no rule of the grammar can have this name
_PREFIX = "_"  # for the name of each rule, so that none is called "root"
_MAX_BYTES = 4  # of a character


class Grammar(NamedTuple):
    rules: Rules  # each of their leaves is a reference
    terminals: Rules
    ignored: list[str]  # names of terminals


def as_rules(grammar: Grammar) -> Rules:
    """Return rules that start at "root", or raise RefusalError."""
    root = Group(((Reference(TEXT_START), Reference("start"), Reference(TEXT_END)),))
    rules = _reachable({**grammar.rules, _ROOT: root}, [_ROOT])
    used = {name: None for body in rules.values() for name in tree.references(body)}
    names = [*(name for name in used if name in grammar.terminals), *grammar.ignored]
    found = {name: Terminal(name, grammar.terminals) for name in names}
    plain = [name for name in names if found[name].filled == Reference(name)]
    bodies = {
        name: terminals.without_patterns(name, body)
        for name, body in _reachable(grammar.terminals, plain).items()
    }
    for name in rule_analysis.nullable(bodies).intersection(plain):  # so it is not regular
        reason = f"has the terminal {excerpt(name)}, which may be empty and is not regular."
        raise refusal("unsupported", f"{reason} Make it a rule, with a name in lower case.")
    return _Writer(rules, found, grammar.ignored, bodies).rules()


def _reachable(rules: Rules, starts: Iterable[str]) -> dict[str, Expression]:
    def called(name: str) -> Iterable[str]:
        return (other for other in tree.references(rules[name]) if other in rules)

    return {name: rules[name] for name in breadth_first(starts, called)}


def _renamed(leaf: Expression) -> Items:
    return (Reference(_PREFIX + leaf.name) if isinstance(leaf, Reference) else leaf,)


class _Writer:
    def __init__(
        self, rules: Rules, found: Mapping[str, Terminal], ignored: list[str], bodies: Rules
    ) -> None:
        self._terminals = found
        self._ignored = ignored
        self._given, nullable = self._productive(rules)
        neighbours = Neighbours(self._given, [*found, TEXT_START, TEXT_END], nullable)
        self._boundaries = Boundaries(found, ignored, neighbours)
        dead_ends.check(self._given, _ROOT, nullable, self._boundaries)
        self._rules = {
            _PREFIX + name: tree.joined(tree.replacing(body, _renamed))
            for name, body in bodies.items()
        }
        self._known_items: dict[str, Items] = {TEXT_START: ()}
        self._gap_rules: dict[tuple[float, ...], Reference] = {}
        variants = self._boundaries.variants
        self._endings = sorted({ending for by_ending in variants.values() for ending in by_ending})
        self._endings_of_gaps = sorted(
            {
                after
                for name in ignored
                for ending in self._endings
                for after in self._boundaries.lengths(name, self._boundaries.variant(name, ending))
            }
        )
        self._has_endings = bool(ignored) or any(
            len(set(by_ending.values())) > 1 for by_ending in variants.values()
        )
        gaps = map(self._boundaries.gaps, self._endings)
        self._longest_gap = max((max(lengths.values()) for lengths in gaps), default=0)

    def rules(self) -> Rules:
        for name, body in self._given.items():
            own_name = "root" if name == _ROOT else _PREFIX + name
            self._rules[own_name] = tree.joined(tree.replacing(body, self._items))
        return self._rules

    def _productive(self, rules: Rules) -> tuple[Rules, set[str]]:
        """Prune the rules, and find the nullable names, with a placeholder for each terminal."""
        placeholders: dict[str, Expression] = {TEXT_START: b"x", TEXT_END: b"x"}
        for name, terminal in self._terminals.items():
            filled: Expression = b"x" if terminal.has_text else tree.NOTHING
            placeholders[name] = Repeat(filled, 0, 1) if terminal.is_nullable else filled
        whole = {**rules, **placeholders}
        if _ROOT in rule_analysis.unproductive(whole):
            raise rule_analysis.never_ends("start")
        pruned = rule_analysis.pruned(whole, start=_ROOT)
        kept = {name: body for name, body in pruned.items() if name not in placeholders}
        return _reachable(kept, [_ROOT]), rule_analysis.nullable(pruned)

    def _items(self, leaf: Expression) -> Items:
        if not isinstance(leaf, Reference) or leaf.name in self._given:
            return _renamed(leaf)
        if leaf.name not in self._known_items:
            self._known_items[leaf.name] = self._terminal(leaf.name)
        return self._known_items[leaf.name]

    def _terminal(self, name: str) -> Items:
        variants = self._boundaries.variants.get(name, {})
        options = self._options(name, variants, self._ending)
        items = options[0] if len(options) == 1 else (Group(tuple(options)),)
        if name == TEXT_END:  # another grammar may follow, in a tag, and has endings of its own
            return (*self._gap(name), *items, *[tree.Ending(NO_DEMAND)] * self._has_endings)
        terminal = self._terminals[name]
        if terminal.literal is None or len(options) > 1:  # other literals can share a trie
            if len(options) > 1:  # steering must expect the longest of them
                lengths = (self._boundaries.lengths(name, one) for one in variants.values())
                longest = max(min(found.values(), default=0) for found in lengths)
                items = (tree.Detour(_MAX_BYTES * longest), *items)
            items = (tree.add_rule(self._rules, tree.joined(items)),)
        items = (*self._gap(name), *items)
        return (Repeat(tree.joined(items), 0, 1),) if terminal.is_nullable else items

    def _ending(self, number: int) -> Items:
        return (tree.Ending(number),) if number != NO_DEMAND and self._has_endings else ()

    def _gap(self, name: str) -> Items:
        """Return the ignored text before a terminal. Most terminals share one rule for that."""
        if not self._ignored or name not in self._boundaries.variants:
            return ()
        lengths = {end: self._boundaries.gap_length(name, end) for end in self._endings_of_gaps}
        key = tuple(lengths.values())
        if key not in self._gap_rules:
            self._gap_rules[key] = tree.add_rule(self._rules, self._gap_body(lengths))
        return (self._gap_rules[key],)

    def _gap_body(self, lengths: Mapping[int, float]) -> Expression:
        """`lengths` says how much more ignored text each ending needs."""

        def end(number: int) -> Items:
            return (*self._ending(number), tree.Detour(_MAX_BYTES * int(lengths[number])))

        usable = {number for number, length in lengths.items() if length < math.inf}
        options: list[Items] = []
        for name in self._ignored:
            variants = {
                ending: _ending_in(self._boundaries.variant(name, ending), usable)
                for ending in self._endings
            }
            options += self._options(name, variants, end)
        any_number = Repeat(Group(tuple(options)), min_count=0, max_count=None)
        return Group(((tree.Detour(_MAX_BYTES * self._longest_gap + 1), any_number),))

    def _options(
        self, name: str, variants: Mapping[int, Variant | None], end: Callable[[int], Items]
    ) -> list[Items]:
        """Return an option for each variant, which only the endings that it is for lead to."""
        options = []
        for variant in filter(None, dict.fromkeys(variants.values())):
            others = frozenset(ending for ending, other in variants.items() if other != variant)
            guard = (tree.Unless(others),) if others else ()
            options.append((*guard, *self._text(name, variant, end)))
        return options

    def _text(self, name: str, variant: Variant, end: Callable[[int], Items]) -> Items:
        if name == TEXT_END:
            return ()
        if variant.is_whole and not (variant.edges and self._has_endings):
            filled = self._terminals[name].filled
            assert filled is not None, "or else no variant is whole"
            return (*_renamed(filled), *end(min(variant.endings)))
        nodes = [tree.add_rule(self._rules) for _ in variant.edges]
        for node, row in enumerate(variant.edges):
            loops: list[Expression] = []
            options: list[Items] = []
            for label, target in row:
                if isinstance(label, int):
                    options.append(end(label))
                elif target == node:
                    loops.append(Repeat(Characters(label), min_count=0, max_count=None))
                else:
                    options.append((Characters(label), nodes[target]))
            self._rules[nodes[node].name] = Group(((*loops, Group(tuple(options))),))
        return (nodes[START],)


def _ending_in(variant: Variant | None, usable: set[int]) -> Variant | None:
    """Return the texts of the variant that have one of these endings."""
    if variant is None or variant.endings.isdisjoint(usable):
        return None
    if variant.endings <= usable:
        return variant
    graph = variant.graph.restricted(lambda label: not isinstance(label, int) or label in usable)
    return endings.of_graph(graph.trimmed(), is_whole=False)
