"""A schema's normal form: for each term, the ways to write one of its instances."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from vllm_structured_plugin.constraint import Change
from vllm_structured_plugin.errors import Problem
from vllm_structured_plugin.regular.graph import Graph
from vllm_structured_plugin.schema.terms import Array, Number, String, Term


@dataclass(frozen=True)
class Literals:
    texts: tuple[str, ...]  # each is JSON


@dataclass(frozen=True)
class ListForm:
    items: Graph[Term]
    shape: Array


@dataclass(frozen=True)
class SetForm:
    """An array of different literals."""

    texts: tuple[str, ...]
    shortest: int
    longest: int


class Member(NamedTuple):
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
    last: tuple[Extra, ...]
    fewest: int
    most: int | None


Form = Literals | String | Number | ListForm | SetForm | ObjectForm


@dataclass(frozen=True)
class Plan:
    """Every form in it can be written to its end."""

    root: Term
    forms: dict[Term, list[Form]]
    dropped: tuple[Problem, ...] = ()
    changes: frozenset[Change] = frozenset()
    cautions: tuple[Problem, ...] = ()
