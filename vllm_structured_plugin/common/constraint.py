"""What a request asks for: the key under which compiles are shared."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, replace
from enum import Enum, StrEnum, auto
from functools import cached_property
from typing import Literal

Kind = Literal["json", "regex", "choice", "grammar", "structural_tag"]
LibraryName = Literal["llguidance", "xgrammar"]

DEFAULT_MAX_WHITESPACE = 128  # fits 30 levels of four-space indents


class Change(StrEnum):
    """A way in which the intended reading of a schema differs from the literal one.

    The values are public: they stand in the JSON report of `vllm-structured check`.
    """

    CLOSED = "closed"  # only listed keys or tuple items
    KEY_ORDER = "key_order"  # no key before a required one that is declared ahead of it
    IMPLIED_TYPE = "implied_type"  # a type that the other keywords imply
    DISCRIMINATOR = "discriminator"  # the discriminator is required
    NULLABLE = "nullable"  # OpenAPI's `nullable` allows null
    DIGITS = "digits"  # a number's digits are bounded
    REPAIR = "slip"  # a common mistake is read as it was meant
    OVERLAP = "overlap"  # a `oneOf` branch that could never be chosen may overlap the others
    REPEATS = "repeats"  # a repeated item or key is left out of the text, and is not forbidden


class KeyOrder(Enum):
    DECLARED = auto()  # as in `properties`
    OPTIONAL_LATE = auto()  # the same, but an optional key that was skipped may still come
    OPTIONAL_FREE = auto()  # the required keys as in `properties`, and the others anywhere
    FREE = auto()  # the required keys may also come as in `required`
    ANY = auto()


class LoopEnding(Enum):
    """Whether `end_loops` is applied, and what becomes of a constraint that it cannot serve."""

    OFF = auto()
    IF_POSSIBLE = auto()  # it is the server's default, so it is skipped
    REQUIRED = auto()  # the request has asked for it, and is refused


@dataclass(frozen=True)
class JsonStyle:
    """The settings that bear on how a JSON Schema is read and its instances are spelled."""

    # From the request and its options.
    max_whitespace: int = DEFAULT_MAX_WHITESPACE
    whitespace_pattern: str | None = None
    closed_objects: bool = False  # vLLM's `disable_additional_properties`
    relax: bool = False  # keywords that cannot be enforced are dropped, not refused
    key_order: KeyOrder = KeyOrder.FREE
    intended: bool = False  # the intended reading, not the literal one
    best_effort_tools: bool = False  # a tool that is not strict is never refused

    # Set by a front end that will leave repeats out of the text. Else the masks forbid them.
    drops_repeats: bool = False

    # Set for a second compile, after the first was too slow or too large: a tool that is not
    # strict then gets only a part of `max_expanded_size`.
    has_reduced_limits: bool = False

    # Set for one schema within a constraint.
    is_arguments: bool = False  # it describes a tool's arguments
    is_best_effort: bool = False  # that tool is not strict, and `best_effort_tools` is set
    excludes: tuple[str, ...] = ()  # no string or key may hold one of these


@dataclass(frozen=True)
class Constraint:
    kind: Kind
    text: str  # JSON for a schema, a list of choices or a structural tag
    style: JsonStyle = JsonStyle()
    steerable: bool = False  # whether `finish_within_budget` will be applied to it
    loop_ending: LoopEnding = LoopEnding.OFF

    def dropping_repeats(self) -> Constraint:
        """Return this constraint for a front end that leaves repeats out of the text."""
        if not self.style.intended:
            return self
        return replace(self, style=replace(self.style, drops_repeats=True))

    @cached_property
    def key(self) -> bytes:
        """A hash of all the fields, so that a cache need not keep the text."""
        settings = repr((self.kind, self.style, self.steerable, self.loop_ending))
        return hashlib.sha256(self._text_hash + settings.encode()).digest()

    @property
    def digest(self) -> str:
        """A name for logs, which must not hold a client's text."""
        return self._text_hash.hex()[:12]

    @cached_property
    def _text_hash(self) -> bytes:
        return hashlib.sha256(self.text.encode(errors="surrogatepass")).digest()
