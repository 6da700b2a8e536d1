"""What a request asks for: the key under which compiles are shared."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from typing import Literal

from vllm_structured_plugin.config import Options

Kind = Literal["json", "regex", "choice", "grammar", "structural_tag"]


@dataclass(frozen=True)
class JsonStyle:
    """The settings that bear on how a JSON Schema is read and its instances are spelled."""

    max_whitespace: int = Options.max_whitespace
    whitespace_pattern: str | None = None
    closed_objects: bool = False
    relax: bool = False
    strict_key_order: bool = False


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
