"""Patches the parser `hy_v3`, which would read `null` as text where a string is allowed too."""

from __future__ import annotations

from collections.abc import Callable

from vllm.tool_parsers.utils import Tool, extract_types_from_schema, find_tool_properties

from vllm_structured_plugin.common.json_types import Json
from vllm_structured_plugin.integration.compat import patch_points, patching


@patching.replaces(patch_points.HY_V3_VALUE)
def _value(
    stock: Callable[[str, str, str, list[Tool] | None], Json],
    value: str,
    function_name: str,
    arg_key: str,
    tools: list[Tool] | None,
) -> Json:
    if value == "null" and _takes_null(function_name, arg_key, tools):
        return None
    return stock(value, function_name, arg_key, tools)


def _takes_null(function_name: str, key: str, tools: list[Tool] | None) -> bool:
    schema = find_tool_properties(tools, function_name).get(key)
    return "null" in extract_types_from_schema(schema)
