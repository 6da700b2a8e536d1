"""Turn the usual ways to write expressions in a grammar into loops.

    sum    ::= number | binary | "-" sum | sum "!"
    binary ::= sum "+" sum

A text with many operators has many parses here, and would take a thread for each. These rules have
the same texts, and one parse for each:

    sum     ::= operand ("!" | "+" operand)*
    operand ::= "-"* number
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from vllm_structured_plugin.compiler.grammar import tree
from vllm_structured_plugin.compiler.grammar.tree import Expression, Items, Reference, Rules
from vllm_structured_plugin.compiler.regex.expressions import Group, Repeat


def as_loops(given: Rules) -> Rules:
    """Return equivalent rules with operators as loops. The given ones must be pruned."""
    uses = Counter(name for body in given.values() for name in tree.references(body))
    uses["root"] += 1
    rules = dict(given)
    pending = ["root"]
    reached = {"root"}
    while pending:
        name = pending.pop()
        options = _options(given[name], given, uses)
        rules[name] = _looped(Reference(name), options, rules)
        for called in tree.references(Group(options)):
            if called not in reached:
                reached.add(called)
                pending.append(called)
    unreached = given.keys() - reached
    return {name: body for name, body in rules.items() if name not in unreached}


def _options(body: Expression, rules: Rules, uses: Mapping[str, int]) -> tuple[Items, ...]:
    """Return the options, with each that is only a group or a rule's one use inlined."""
    found = []
    pending: list[Items] = [(body,)]
    while pending:
        items = tuple(item for item in pending.pop() if item != b"")
        match items:
            case (Group(options),):
                pending += reversed(options)
            case (Reference(name),) if uses[name] == 1:
                pending.append((rules[name],))
            case _:
                found.append(items)
    return tuple(found)


def _looped(
    itself: Reference, options: tuple[Items, ...], rules: dict[str, Expression]
) -> Expression:
    """Rewrite one rule's options as a loop over an operand, which is added to the rules."""
    if not any(items[:1] == (itself,) for items in options):
        return Group(options)
    atoms: list[Items] = []
    prefixes: list[Items] = []
    infixes: list[Items] = []
    suffixes: list[Items] = []
    for items in options:
        is_first = items[:1] == (itself,)
        is_last = items[-1:] == (itself,)
        if is_first and is_last and len(items) > 1:
            infixes.append(items[1:-1])
        elif is_first:
            suffixes.append(items[1:])
        elif is_last:
            prefixes.append(items[:-1])
        else:
            atoms.append(items)
    operand = tree.add_rule(rules, Group(((_any_number(prefixes), Group(tuple(atoms))),)))
    if infixes:
        suffixes.append((Group(tuple(infixes)), operand))
    return Group(((operand, _any_number(suffixes)),))


def _any_number(options: list[Items]) -> Expression:
    return Repeat(Group(tuple(options)), min_count=0, max_count=None) if options else b""
