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

_DOTS = "vllm.tool_parsers.dots_tool_parser:DotsToolParser"
_HY_V3 = "vllm.tool_parsers.hy_v3_tool_parser:HYV3ToolParser"
_ARGUMENT = ("function_name", "arg_key", "tools")


def install() -> None:
    _wrap_static(_DOTS, "_convert_param_value", _dots_value, "value", "param_type")
    _wrap_static(_HY_V3, "_parse_value", _hy_v3_value, "value", *_ARGUMENT)
    _wrap_static(_HY_V3, "_is_only_string_type", _hy_v3_streams, *_ARGUMENT)


def _wrap_static(path: str, name: str, replacement: Callable[..., object], *names: str) -> None:
    patching.wrap(f"{path}.{name}", replacement, *names)
    owner = patching.require(path)
    setattr(owner, name, staticmethod(getattr(owner, name)))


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
