"""A notation tells `members` and `items` how objects and arrays are spelled."""

from __future__ import annotations

from typing import Protocol

from vllm_structured_plugin.compiler.schema.terms import String, Term
from vllm_structured_plugin.program.instructions import Address


class Container(Protocol):
    def open(self, then: Address) -> Address: ...

    def close(self) -> Address:
        """Write the end of the object or the array, and so of its rule."""

    def gap(self, then: Address) -> Address:
        """Write any white space."""

    def separator(self, then: Address) -> Address:
        """Write what stands between two members or two items."""

    def marked_separator(self, then: Address) -> Address:
        """Write a separator at which the container could close, and a loose entry may follow."""


class ObjectNotation(Container, Protocol):
    starts_with_key: bool  # False if a member has markup before it

    def member(
        self, key: str | String, value: Term, then: Address, reserve: int | None = None
    ) -> Address:
        """Write a member. `key` is a name, or the shape of the keys that the schema does not name.

        With a `reserve`, the key is an entry of a scope.
        """


class ArrayNotation(Container, Protocol):
    def item(self, value: Term, then: Address, reserve: int | None = None) -> Address:
        """Write an item. With a `reserve`, it is an entry of a scope."""

    def literal_item(
        self, texts: tuple[str, ...], then: Address, reserve: int | None = None
    ) -> Address:
        """Write one of these scalars, each given as JSON."""
