"""The schema compiler's result is a plan, which is made of forms.

A shape says which values are valid. A *form* is one way to write them from left to right: which
keys in which order, which item after which. A *plan* gives each term its forms, of which an output
takes any one. Strings and numbers have no parts, so their shapes serve as their forms.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from vllm_structured_plugin.common.constraint import Change
from vllm_structured_plugin.common.errors import Problem
from vllm_structured_plugin.compiler.regex.graph import START, Graph
from vllm_structured_plugin.compiler.schema.terms import Array, Number, String, Term


@dataclass(frozen=True)
class Literals:
    """The value is one of these texts."""

    texts: tuple[str, ...]  # each is JSON


@dataclass(frozen=True)
class ListForm:
    """The array's items follow a path of the graph, of at most `shape.max_length` edges."""

    items: Graph[Term]
    shape: Array
    reserve: int = 0  # of a set: see `cardinality`
    is_loose: bool = False  # see `repeats`

    @property
    def is_set(self) -> bool:
        return self.shape.unique is not None and self.shape.may_have_two_items

    def is_mandatory(self, node: int, target: int) -> bool:
        """Return whether an edge is for an item, other than the first, that may have to come."""
        return node != START and self.items.distances[target] < self.items.distances[node]


@dataclass(frozen=True)
class SetForm:
    """The array has distinct literals, so few that the register can keep them apart."""

    texts: tuple[str, ...]
    min_length: int
    max_length: int
    is_loose: bool = False  # see `repeats`


class Member(NamedTuple):
    name: str
    value: Term
    required: bool


class Extra(NamedTuple):
    """An extra is a member that the schema does not name."""

    key: String
    value: Term


class Branch(NamedTuple):
    """A branch of a condition says which of the condition's keys come, and with what values."""

    members: tuple[Member, ...]  # once it is pruned, a key that it lacks cannot come
    bit: int  # of the register, which is free again after the last of those keys


@dataclass(frozen=True)
class ObjectForm:
    """The named members come in order, then any extras, then one of `last` if there are any."""

    members: tuple[Member, ...]
    required: tuple[str, ...]  # in the order in which the schema requires them
    extras: tuple[Extra, ...]
    last: tuple[Extra, ...]  # the ways to write a witness
    min_properties: int
    max_properties: int | None
    is_map: bool = False  # its named members come from `propertyNames`, and so have no order
    reserve: int = 0  # see `cardinality`
    is_loose: bool = False  # see `repeats`
    # One branch of each must hold. An object that has any has no `last`, and no count of members.
    conditions: tuple[tuple[Branch, ...], ...] = ()


Form: TypeAlias = Literals | String | Number | ListForm | SetForm | ObjectForm


@dataclass(frozen=True)
class Plan:
    """Every form in a plan can be written to its end."""

    root: Term
    forms: dict[Term, list[Form]]
    dropped: tuple[Problem, ...] = ()  # the keywords that are not enforced
    changes: frozenset[Change] = frozenset()  # how it differs from the literal reading
    cautions: tuple[Problem, ...] = ()
