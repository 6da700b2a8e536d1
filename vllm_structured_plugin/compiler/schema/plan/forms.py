"""What the schema compiler hands on: a plan, made of forms.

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
    """One of these texts."""

    texts: tuple[str, ...]  # each is JSON


@dataclass(frozen=True)
class ListForm:
    """An array whose items follow a path of the graph, of at most `shape.longest` edges."""

    items: Graph[Term]
    shape: Array
    reserve: int = 0  # of a set: see `supply`
    is_loose: bool = False  # see `repeats`

    @property
    def is_set(self) -> bool:
        return self.shape.unique is not None and self.shape.may_have_two_items

    def is_owed(self, node: int, target: int) -> bool:
        """Whether an edge is for an item, other than the first, that may have to come."""
        return node != START and self.items.distances[target] < self.items.distances[node]


@dataclass(frozen=True)
class SetForm:
    """An array of different literals, so few that the mask table itself can keep them apart."""

    texts: tuple[str, ...]
    shortest: int
    longest: int
    is_loose: bool = False  # see `repeats`


class Member(NamedTuple):
    """A member that the schema names."""

    name: str
    value: Term
    required: bool


class Extra(NamedTuple):
    """A member that the schema does not name."""

    key: String
    value: Term


@dataclass(frozen=True)
class ObjectForm:
    """The named members in order, then any extras, then one of `last` if there are such."""

    members: tuple[Member, ...]
    required: tuple[str, ...]  # in the order in which the schema requires them
    extras: tuple[Extra, ...]
    last: tuple[Extra, ...]  # the ways to write a witness
    fewest: int
    most: int | None
    is_map: bool = False  # its named members come from `propertyNames`, and so have no order
    reserve: int = 0  # see `supply`
    is_loose: bool = False  # see `repeats`


Form: TypeAlias = Literals | String | Number | ListForm | SetForm | ObjectForm


@dataclass(frozen=True)
class Plan:
    """Every form in it can be written to its end."""

    root: Term
    forms: dict[Term, list[Form]]
    dropped: tuple[Problem, ...] = ()  # the keywords that are not enforced
    changes: frozenset[Change] = frozenset()  # how it differs from the literal reading
    cautions: tuple[Problem, ...] = ()
