"""What a way to spell objects and arrays must tell `members` and `items`."""

from __future__ import annotations

from typing import Protocol

from vllm_structured_plugin.compiler.schema.terms import String, Term
from vllm_structured_plugin.program.instructions import Address


class Container(Protocol):
    def open(self, then: Address) -> Address: ...

    def close(self) -> Address:
        """The end of the object or the array, and so of its rule."""

    def gap(self, then: Address) -> Address:
        """Any white space."""

    def separator(self, then: Address) -> Address:
        """What stands between two members or two items."""

    def marked_separator(self, then: Address) -> Address:
        """The same, where the container could also close and a loose entry may follow."""


class ObjectNotation(Container, Protocol):
    starts_with_key: bool  # False if a member has markup before it

    def member(
        self, key: str | String, value: Term, then: Address, reserve: int | None = None
    ) -> Address:
        """`key` is a name, or the shape of the keys that the schema does not name.

        With a `reserve`, the key is an entry of a scope.
        """


class ArrayNotation(Container, Protocol):
    def item(self, value: Term, then: Address, reserve: int | None = None) -> Address:
        """With a `reserve`, it is an entry of a scope."""

    def literal_item(
        self, texts: tuple[str, ...], then: Address, reserve: int | None = None
    ) -> Address:
        """One of these scalars, each given as JSON."""
