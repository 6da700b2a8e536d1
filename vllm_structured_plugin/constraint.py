"""What a request asks for: the key under which compiles are shared."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from typing import Literal

from vllm_structured_plugin.config import Options

Kind = Literal["json", "regex", "choice", "grammar", "structural_tag"]


class Change(StrEnum):
    """A way in which the intended reading of a schema differs from the literal one."""

    CLOSED = "closed"
    KEY_ORDER = "key_order"
    IMPLIED_TYPE = "implied_type"
    DISCRIMINATOR = "discriminator"
    NULLABLE = "nullable"
    DIGITS = "digits"
    SLIP = "slip"


class KeyOrder(Enum):
    DECLARED = auto()  # as in `properties`
    OPTIONAL_FREE = auto()  # the required keys as in `properties`, and the others anywhere
    FREE = auto()  # the required keys may also come as in `required`


@dataclass(frozen=True)
class JsonStyle:
    """The settings that bear on how a JSON Schema is read and its instances are spelled."""

    max_whitespace: int = Options.max_whitespace
    whitespace_pattern: str | None = None
    closed_objects: bool = False
    relax: bool = False
    strict_key_order: bool | None = None
    intended: bool = False
    forgives_tools: bool = False  # whether a tool that is not strict is never refused
    is_hurried: bool = False  # whether such a tool gets only a part of `max_expanded_size`
    # These two are set for one schema within a constraint.
    is_arguments: bool = False
    is_forgiven: bool = False

    @property
    def key_order(self) -> KeyOrder:
        if self.strict_key_order is not None:
            return KeyOrder.DECLARED if self.strict_key_order else KeyOrder.FREE
        if not self.intended:
            return KeyOrder.FREE
        # Models have an order of their own for a tool's optional arguments.
        return KeyOrder.OPTIONAL_FREE if self.is_arguments else KeyOrder.DECLARED


@dataclass(frozen=True)
class Constraint:
    kind: Kind
    text: str  # JSON for a schema, a list of choices or a structural tag
    style: JsonStyle = JsonStyle()
    steerable: bool = False  # whether `finish_within_budget` will be applied to it

    @property
    def digest(self) -> str:
        """Names the constraint in logs, which must not hold a client's text."""
        return hashlib.sha256(self.text.encode(errors="surrogatepass")).hexdigest()[:12]
