"""The language of the schema algebra.

A *shape* describes values of one JSON type. A *term* combines shapes with and, or and not. The
children of a shape are terms again, left unexpanded, which is what lets schemas be recursive.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakValueDictionary


class Origin(NamedTuple):
    """A keyword in the user's document, to name in a refusal."""

    node: int  # the id() of the schema object that holds it
    keyword: str


class Term:
    """Equal terms are the same object, so they compare and hash by identity."""


@dataclass(eq=False)
class Shapes(Term):
    shapes: tuple[Shape, ...]


@dataclass(eq=False)
class AllOf(Term):
    parts: tuple[Term, ...]


@dataclass(eq=False)
class AnyOf(Term):
    parts: tuple[Term, ...]


@dataclass(eq=False)
class Not(Term):
    term: Term


@dataclass(eq=False)
class Deferred(Term):
    """A part of the document, read when it is first needed."""

    read: Callable[[], Term]
    origin: Origin | None = None

    @cached_property
    def term(self) -> Term:
        return self.read()


class Intent(NamedTuple):
    """What the schemas that meet in one shape say of it, besides which values are valid."""

    is_typed: bool = False  # one of them names its type
    is_stray: bool = False  # one names no type, and describes only values of another
    lists: bool = False  # one lists keys, or the items of a tuple
    allows_others: bool = False  # one says what else there may be
    names: tuple[str, ...] = ()  # keys that count as listed, though the shape may lack them
    patterns: tuple[Term, ...] = ()  # likewise
    orders: tuple[tuple[str, ...], ...] = ()  # the keys of each `properties`, outermost first
    discriminators: tuple[str, ...] = ()

    def join(self, other: Intent) -> Intent:
        if self in (NO_INTENT, other):
            return other
        if other == NO_INTENT:
            return self
        return Intent(
            self.is_typed or other.is_typed,
            self.is_stray or other.is_stray,
            self.lists or other.lists,
            self.allows_others or other.allows_others,
            tuple(dict.fromkeys(self.names + other.names)),
            tuple(dict.fromkeys(self.patterns + other.patterns)),
            tuple(dict.fromkeys(self.orders + other.orders)),
            tuple(dict.fromkeys(self.discriminators + other.discriminators)),
        )


NO_INTENT = Intent()


@dataclass(eq=False)
class Intended(Term):
    """The same values as `term`, with an intent for each type of them."""

    term: Term
    on_object: Intent
    on_array: Intent
    on_scalar: Intent

    def on(self, shape: Shape) -> Intent:
        if isinstance(shape, Object):
            return self.on_object
        return self.on_array if isinstance(shape, Array) else self.on_scalar


ANYTHING: Term = AllOf(())
NOTHING: Term = AnyOf(())
UNKNOWN = Term()  # stands for a keyword that was dropped: both it and its negation allow anything


@dataclass(frozen=True)
class Null:
    pass


@dataclass(frozen=True)
class Boolean:
    values: tuple[bool, ...] = (True, False)


class Bound(NamedTuple):
    value: Fraction
    exclusive: bool = False


@dataclass(frozen=True)
class Number:
    low: Bound | None = None
    high: Bound | None = None
    step: Fraction | None = None  # a multiple of this
    avoided_steps: tuple[Fraction, ...] = ()  # and of none of these
    whole: bool = False  # written without a decimal point
    origin: Origin | None = field(default=None, compare=False)
    longest: int | None = None  # in characters; set once the algebra is done


class TextTest(NamedTuple):
    kind: str  # "pattern", "format" or "among"
    argument: Any
    wanted: bool = True


@dataclass(frozen=True)
class String:
    shortest: int = 0
    longest: int | None = None
    tests: tuple[TextTest, ...] = ()
    values: tuple[str, ...] | None = None  # if given, the other fields are unused
    origin: Origin | None = field(default=None, compare=False)


class Contains(NamedTuple):
    item: Term
    least: int = 1
    most: int | None = None
    start: int = 0  # items before this index do not count


@dataclass(frozen=True)
class Array:
    prefix: tuple[Term, ...] = ()
    rest: Term = ANYTHING
    shortest: int = 0
    longest: int | None = None
    contains: tuple[Contains, ...] = ()
    unique: Origin | None = None

    def item(self, index: int) -> Term:
        return self.prefix[index] if index < len(self.prefix) else self.rest


class Rule(NamedTuple):
    """Members whose key is in `keys` have a value in `value`."""

    keys: Term
    value: Term


class Witness(NamedTuple):
    """Some member that is not named in `other_than` has a key in `keys` and a value in `value`."""

    keys: Term
    value: Term
    other_than: tuple[str, ...]
    origin: Origin | None = None


@dataclass(frozen=True)
class Object:
    fields: tuple[tuple[str, Term], ...] = ()
    rules: tuple[Rule, ...] = ()  # for the keys that are not among the fields
    required: tuple[str, ...] = ()
    order: tuple[str, ...] = ()  # the keys that the user declared, as declared
    fewest: int = 0
    most: int | None = None
    witnesses: tuple[Witness, ...] = ()
    origin: Origin | None = field(default=None, compare=False)  # of `fewest`

    @cached_property
    def by_name(self) -> dict[str, Term]:
        return dict(self.fields)

    @property
    def names(self) -> tuple[str, ...]:
        """Every key that the shape mentions, in the order in which they are written."""
        avoided = (name for witness in self.witnesses for name in witness.other_than)
        return tuple(dict.fromkeys((*self.order, *self.required, *self.by_name, *avoided)))


Shape = Null | Boolean | Number | String | Array | Object
EVERY_SHAPE: tuple[Shape, ...] = (Object(), Array(), String(), Number(), Boolean(), Null())

_interned: WeakValueDictionary[Hashable, Term] = WeakValueDictionary()


def _intern(kind: Callable[[Any], Term], content: Hashable) -> Term:
    return _interned.setdefault((kind, content), kind(content))


def one_of_shapes(*shapes: Shape) -> Term:
    # Not interned: equal shapes may come from different places, which refusals must tell apart.
    return Shapes(shapes) if shapes else NOTHING


def if_same_type(shape: Shape) -> Term:
    """What most keywords mean: values of other types pass."""
    return Shapes(tuple(shape if type(other) is type(shape) else other for other in EVERY_SHAPE))


def negate(term: Term) -> Term:
    if term is ANYTHING or term is NOTHING:
        return NOTHING if term is ANYTHING else ANYTHING
    return term.term if isinstance(term, Not) else _intern(Not, term)


def all_of(terms: Iterable[Term]) -> Term:
    parts = _flattened(AllOf, terms)
    if NOTHING in parts or any(isinstance(part, Not) and part.term in parts for part in parts):
        return NOTHING
    return _combined(AllOf, tuple(parts), ANYTHING)


def any_of(terms: Iterable[Term]) -> Term:
    parts = _flattened(AnyOf, terms)
    return ANYTHING if ANYTHING in parts else _combined(AnyOf, tuple(parts), NOTHING)


def both(left: Term, right: Term) -> Term:
    if left is ANYTHING or left is right:
        return right
    return left if right is ANYTHING else all_of((left, right))


def _flattened(kind: type[AllOf | AnyOf], terms: Iterable[Term]) -> dict[Term, None]:
    groups = (term.parts if isinstance(term, kind) else (term,) for term in terms)
    return dict.fromkeys(part for group in groups for part in group)


def _combined(kind: type[AllOf | AnyOf], parts: tuple[Term, ...], neutral: Term) -> Term:
    if len(parts) > 1:
        return _intern(kind, parts)
    return parts[0] if parts else neutral


def tighter(left: int | None, right: int | None) -> int | None:
    """The lower of two upper bounds, where None is no bound."""
    return right if left is None else left if right is None else min(left, right)
