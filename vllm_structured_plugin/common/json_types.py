"""Parsed JSON. Clients choose its shape, so the code that reads it checks it, and mypy cannot."""

from typing import Any, TypeAlias  # noqa: TID251

Json: TypeAlias = Any
JsonObject: TypeAlias = dict[str, Json]
