"""The schema algebra works on terms and shapes, each of which stands for a set of values.

A *shape* describes values of one JSON type, such as "strings of at most 5 characters". A *term*
combines shapes with and, or and not; build one with the functions of `logic`. The children of a
shape are terms again, left unexpanded, which is what lets schemas be recursive.

In every shape, an upper bound of None is no bound, and the defaults allow the whole type.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from typing import Literal, NamedTuple, TypeAlias

from vllm_structured_plugin.compiler.schema.diagnostics.blame import Origin


class Term:
    """Terms compare and hash by identity. `logic` gives equal combinations the same object."""


@dataclass(eq=False)
class Shapes(Term):
    """This term has the values of any of the shapes."""

    shapes: tuple[Shape, ...]


@dataclass(eq=False)
class AllOf(Term):
    parts: tuple[Term, ...]


@dataclass(eq=False)
class AnyOf(Term):
    parts: tuple[Term, ...]


@dataclass(eq=False)
class AnyOther(Term):
    """This term has the values of every branch of a `oneOf` but one. All share one `Branches`."""

    branches: Branches
    own: int  # the index of the branch that is left out
    ignored: frozenset[int] = frozenset()  # the indices of any further branches to leave out


@dataclass(eq=False)
class Branches:
    terms: tuple[Term, ...]
    parent: Term | None = None  # the schema that has the `oneOf`, if that is read as it was meant


@dataclass(eq=False)
class Not(Term):
    term: Term


@dataclass(eq=False)
class Approximation(Term):
    """This term has values on which validators disagree, or of which we can spell only some.

    The under-approximation applies where an output must be one of them, and the over-approximation
    where it must not be.
    """

    under: Term  # what every validator takes
    over: Term  # what any validator may take


@dataclass(eq=False)
class Deferred(Term):
    """This term is a part of the document, which is read when it is first needed."""

    read: Callable[[], Term]
    origin: Origin | None = None
    _term: Term | None = None  # a `cached_property` takes a lock, which shows in a profile

    @property
    def term(self) -> Term:
        if self._term is None:
            self._term = self.read()
        return self._term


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
    is_integer: bool = False  # written without a decimal point
    origin: Origin | None = field(default=None, compare=False)  # of `step`
    max_length: int | None = None  # in characters; set by `digits`, once the algebra is done


class TextTest(NamedTuple):
    """A string matches a pattern or has a format; or, if that is not `wanted`, does not."""

    # The last two are for the input of a custom tool, which they describe from end to end.
    kind: Literal["pattern", "format", "regex", "lark"]
    argument: str  # the regex or the grammar, or the format's name
    wanted: bool = True
    over_approximates: bool = False  # see `Approximation`


class Among(NamedTuple):
    """A string is one of the texts; or, if that is not `wanted`, none of them."""

    texts: tuple[str, ...]
    wanted: bool


@dataclass(frozen=True)
class String:
    min_length: int = 0
    max_length: int | None = None
    tests: tuple[TextTest | Among, ...] = ()
    values: tuple[str, ...] | None = None  # if given, the other fields are unused
    origin: Origin | None = field(default=None, compare=False)


class Contains(NamedTuple):
    """From `min_count` to `max_count` of an array's items are in `item`."""

    item: Term
    min_count: int = 1
    max_count: int | None = None
    start: int = 0  # items before this index do not count


@dataclass(frozen=True)
class Array:
    prefix: tuple[Term, ...] = ()  # the first items, as far as the array has them
    rest: Term = ANYTHING
    min_length: int = 0
    max_length: int | None = None
    contains: tuple[Contains, ...] = ()
    unique: Origin | None = None  # the `uniqueItems` that forbids equal items, if there is one

    def item(self, index: int) -> Term:
        return self.prefix[index] if index < len(self.prefix) else self.rest

    @property
    def may_have_two_items(self) -> bool:
        """Return whether uniqueness can matter at all."""
        return self.max_length is None or self.max_length >= 2


class Field(NamedTuple):
    """If an object has this key, its value is in `value`. NOTHING forbids the key."""

    name: str
    value: Term


class Rule(NamedTuple):
    """Members whose key is in `keys` have a value in `value`."""

    keys: Term
    value: Term


class Witness(NamedTuple):
    """Some member that is not named in `other_than` has a key in `keys` and a value in `value`.

    That is what is left of a rule when it is negated: one member breaks it.
    """

    keys: Term
    value: Term
    other_than: tuple[str, ...]
    origin: Origin | None = None


class Condition(NamedTuple):
    """An object fits one of the branches, of which only the fields and `required` count.

    No two conditions of an object have a key in common.
    """

    branches: tuple[Object, ...]
    origin: Origin | None


@dataclass(frozen=True)
class Object:
    fields: tuple[Field, ...] = ()
    rules: tuple[Rule, ...] = ()  # for the keys that are not among the fields
    required: tuple[str, ...] = ()
    order: tuple[str, ...] = ()  # the keys that the user declared, as declared
    min_properties: int = 0
    max_properties: int | None = None
    witnesses: tuple[Witness, ...] = ()
    conditions: tuple[Condition, ...] = ()  # on keys that are among the fields
    origin: Origin | None = field(default=None, compare=False)  # of `min_properties`

    @cached_property
    def by_name(self) -> dict[str, Term]:
        return dict(self.fields)

    @property
    def names(self) -> tuple[str, ...]:
        """Return every key that the shape mentions, in the order in which they are written."""
        avoided = (name for witness in self.witnesses for name in witness.other_than)
        return tuple(dict.fromkeys((*self.order, *self.required, *self.by_name, *avoided)))


Shape: TypeAlias = Null | Boolean | Number | String | Array | Object
EVERY_SHAPE: tuple[Shape, ...] = (Object(), Array(), String(), Number(), Boolean(), Null())


def tighter(left: int | None, right: int | None) -> int | None:
    """Return the lower of two upper bounds."""
    if left is None:
        return right
    if right is None:
        return left
    return min(left, right)
