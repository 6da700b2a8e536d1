"""Patches the parser `dots`, which would read `null` as None whatever the type."""

from __future__ import annotations

from collections.abc import Callable

from vllm.tool_parsers.utils import coerce_to_schema_type

from vllm_structured_plugin.common.json_types import Json
from vllm_structured_plugin.integration.compat import patch_points, patching


@patching.replaces(patch_points.DOTS_VALUE)
def _value(stock: Callable[[str, Json], Json], value: str, param_type: Json) -> Json:
    """Convert a value by its schema's types. The parser would try only the first of a list."""
    if param_type == "string" or isinstance(param_type, list):
        return coerce_to_schema_type(value, param_type)
    return stock(value, param_type)
