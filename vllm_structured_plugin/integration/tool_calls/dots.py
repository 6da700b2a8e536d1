"""The dots parser reads `null` as None whatever the type, and knows only one type of a union."""

from __future__ import annotations

from collections.abc import Callable

from vllm.tool_parsers.utils import coerce_to_schema_type

from vllm_structured_plugin.integration import seams

_PARSER = "vllm.tool_parsers.dots_tool_parser:DotsToolParser"


def install() -> None:
    seams.wrap(f"{_PARSER}._convert_param_value", _convert, "value", "param_type")


def _convert(
    stock: Callable[[str, object], object], parser: object, value: str, param_type: object
) -> object:
    """vLLM's is a static method, but its wrapper is given the parser."""
    if param_type == "string" or isinstance(param_type, list):
        return coerce_to_schema_type(value, param_type)
    return stock(value, param_type)
