"""Reads a caller's arguments: a number may be NumPy's or in a tensor, and a schema Pydantic's."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from contextlib import suppress
from typing import SupportsIndex

from pydantic import BaseModel, TypeAdapter

from vllm_structured_plugin.common.errors import OptionError, excerpt


def read_tokens(name: str, tokens: int | Iterable[int]) -> list[int]:
    """Return one token, or one sequence of them, as a list. Raises OptionError."""
    given = tokens.tolist() if hasattr(tokens, "tolist") else tokens
    if isinstance(given, str | bytes):
        raise OptionError(f"{name} must be token ids, not text. Encode it with the tokenizer.")
    try:
        return list(map(operator.index, given if isinstance(given, Iterable) else [given]))
    except TypeError:
        raise OptionError(
            f"{name} must be a token id or one sequence of them, not {excerpt(repr(given))}."
        ) from None


def read_count(name: str, count: SupportsIndex, *, minimum: int) -> int:
    """Return the count as a plain integer. Raises OptionError."""
    with suppress(TypeError):
        if (number := operator.index(count)) >= minimum:
            return number
    raise OptionError(f"{name} must be an integer of at least {minimum}, not {count!r}.")


def read_schema(name: str, given: object) -> object:
    """Return the schema of a Pydantic model or a TypeAdapter, and anything else as it is."""
    if isinstance(given, type) and issubclass(given, BaseModel):
        return given.model_json_schema()
    if isinstance(given, TypeAdapter):
        return given.json_schema()
    if isinstance(given, BaseModel):
        raise OptionError(f"{name} takes the class {type(given).__name__}, not an instance.")
    return given
