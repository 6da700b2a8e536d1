"""What the rest of the package asks of an engine."""

from __future__ import annotations

import importlib
from typing import Any, Literal, Protocol, cast

from vllm_structured_plugin.vocabulary import Vocabulary

EngineName = Literal["llguidance", "xgrammar"]


class Matcher(Protocol):
    """One output's progress. It knows nothing of end tokens.

    `consume` and `fill` raise MatchError when the engine has failed, never a mask that hides it.
    """

    def consume(self, token: int) -> bool:
        """Take a token of the vocabulary. False leaves the matcher as it was."""

    def rollback(self, count: int) -> None:
        """Undo that many tokens, so that they leave no trace in later masks."""

    def fill(self, row: Any) -> None:
        """Write the tokens that may come next into an int32 array."""

    def is_complete(self) -> bool: ...


class Template(Protocol):
    """A compiled grammar, shared by the requests that use it."""

    size_bytes: int

    def matcher(self) -> Matcher: ...


class Engine(Protocol):
    def prepare(self, source: str, syntax: str) -> str:
        """Compile a client's grammar, or raise RefusalError. This may crash the process."""

    def load(self, prepared: str) -> Template:
        """Take up what `prepare` returned, perhaps in another process."""


def create(name: EngineName, vocabulary: Vocabulary) -> Engine:
    """Takes seconds: it imports the library, and indexes the vocabulary for it."""
    module = importlib.import_module(f"{__package__}.{name}_library")
    return cast(Engine, module.create(vocabulary))
