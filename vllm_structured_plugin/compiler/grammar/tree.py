"""A GBNF or Lark grammar has a tree for each rule: a regex's expression with more leaves."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from vllm_structured_plugin.common.meter import spend
from vllm_structured_plugin.compiler.regex import tree as regex_tree
from vllm_structured_plugin.compiler.regex.expressions import Characters, Group, Repeat
from vllm_structured_plugin.program.instructions import Address


@dataclass(frozen=True)
class Reference:
    name: str


@dataclass(frozen=True)
class Embedded:
    """This calls a rule that is already written, and that never matches the empty text."""

    rule: Address


@dataclass(frozen=True)
class Tokens:
    """This reads one whole token: any that is listed, or if `is_negated`, any other."""

    listed: tuple[str | int | range, ...]  # by their texts or ids
    is_negated: bool = False


@dataclass(frozen=True)
class Pattern:
    """This is a regex of a Lark grammar. `lexing` replaces it."""

    items: regex_tree.Items


@dataclass(frozen=True)
class Ending:
    """This says how a terminal has ended, until the next character is read."""

    number: int


@dataclass(frozen=True)
class Unless:
    """This matches nothing after one of these endings."""

    endings: frozenset[int]


@dataclass(frozen=True)
class Detour:
    """This has steering expect so many more bytes, which an ending may make necessary."""

    length: int


# These read nothing. But each stands with a text that is not empty, and so counts as a terminal.
Boundary: TypeAlias = Ending | Unless | Detour
# Bytes are a literal.
Terminal: TypeAlias = bytes | Characters | Embedded | Tokens | Pattern | Boundary
Expression: TypeAlias = Terminal | Reference | Repeat["Expression"] | Group["Expression"]
Items: TypeAlias = tuple[Expression, ...]  # one after the other
Rules: TypeAlias = Mapping[str, Expression]

REPEATS = {"*": (0, None), "+": (1, None), "?": (0, 1)}  # the bounds of each operator
NOTHING: Expression = Group(())  # matches no text, not even the empty one


def add_rule(rules: dict[str, Expression], body: Expression = NOTHING) -> Reference:
    """Add a rule under a name that no client can write."""
    spend(1)
    name = f"#{len(rules)}"
    while name in rules:  # since rules may have been removed
        name += "'"
    rules[name] = body
    return Reference(name)


def references(expression: Expression) -> Iterator[str]:
    """Yield the name of a rule for each time that the expression calls it."""
    pending = [expression]
    while pending:
        match pending.pop():
            case Reference(name):
                yield name
            case Repeat(body):
                pending.append(body)
            case Group(options):
                pending += (item for items in options for item in items)


def replacing(expression: Expression, replace: Callable[[Expression], Items]) -> Items:
    """Return the expression with each leaf replaced by any number of items."""
    spend(1)
    match expression:
        case Repeat(body, min_count, max_count):
            return (Repeat(joined(replacing(body, replace)), min_count, max_count),)
        case Group(options):
            replaced = (
                tuple(new for item in items for new in replacing(item, replace))
                for items in options
            )
            return (Group(tuple(replaced)),)
    return replace(expression)


def joined(items: Items) -> Expression:
    return items[0] if len(items) == 1 else Group((items,))
