"""Two parsers misread `null`: dots as None whatever the type, and hy_v3 as text beside strings."""

from __future__ import annotations

from collections.abc import Callable

from vllm.tool_parsers.utils import (
    Tool,
    coerce_to_schema_type,
    extract_types_from_schema,
    find_tool_properties,
)

from vllm_structured_plugin.json_types import Json


def dots_value(stock: Callable[[str, Json], Json], value: str, param_type: Json) -> Json:
    """Of a list of types, it would also try only the first."""
    if param_type == "string" or isinstance(param_type, list):
        return coerce_to_schema_type(value, param_type)
    return stock(value, param_type)


def hy_v3_value(
    stock: Callable[[str, str, str, list[Tool] | None], Json],
    value: str,
    function_name: str,
    arg_key: str,
    tools: list[Tool] | None,
) -> Json:
    if value == "null" and _takes_null(function_name, arg_key, tools):
        return None
    return stock(value, function_name, arg_key, tools)


def hy_v3_streams(
    stock: Callable[[str, str, list[Tool] | None], bool],
    function_name: str,
    arg_key: str,
    tools: list[Tool] | None,
) -> bool:
    """A value that may be null cannot be sent as a string before its end is known."""
    return stock(function_name, arg_key, tools) and not _takes_null(function_name, arg_key, tools)


def _takes_null(function_name: str, key: str, tools: list[Tool] | None) -> bool:
    schema = find_tool_properties(tools, function_name).get(key)
    return "null" in extract_types_from_schema(schema)
