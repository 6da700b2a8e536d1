"""Two parsers misread `null`: dots as None whatever the type, and hy_v3 as text beside strings."""

from __future__ import annotations

from collections.abc import Callable

from vllm.tool_parsers.utils import (
    Tool,
    coerce_to_schema_type,
    extract_types_from_schema,
    find_tool_properties,
)

from vllm_structured_plugin.integration.shared import patching
from vllm_structured_plugin.integration.shared.patch_points import ToolCalls


def install() -> None:
    patching.wrap(ToolCalls.DOTS_VALUE, _dots_value)
    patching.wrap(ToolCalls.HY_V3_VALUE, _hy_v3_value)
    patching.wrap(ToolCalls.HY_V3_STREAMING, _hy_v3_streams)


def _dots_value(stock: Callable[..., object], value: str, param_type: object) -> object:
    """Of a list of types, it would also try only the first."""
    if param_type == "string" or isinstance(param_type, list):
        return coerce_to_schema_type(value, param_type)
    return stock(value, param_type)


def _hy_v3_value(
    stock: Callable[..., object],
    value: str,
    function_name: str,
    arg_key: str,
    tools: list[Tool] | None,
) -> object:
    if value == "null" and _takes_null(function_name, arg_key, tools):
        return None
    return stock(value, function_name, arg_key, tools)


def _hy_v3_streams(
    stock: Callable[..., bool], function_name: str, arg_key: str, tools: list[Tool] | None
) -> bool:
    """A value that may be null cannot be sent as a string before its end is known."""
    return stock(function_name, arg_key, tools) and not _takes_null(function_name, arg_key, tools)


def _takes_null(function_name: str, key: str, tools: list[Tool] | None) -> bool:
    return "null" in extract_types_from_schema(find_tool_properties(tools, function_name).get(key))
