"""Kimi K3's tag, with each tool's whole schema in it."""

from __future__ import annotations

from collections.abc import Callable

from vllm_structured_plugin import marks
from vllm_structured_plugin.integration.frontend.tool_calls.formats import Format
from vllm_structured_plugin.integration.shared import patching
from vllm_structured_plugin.integration.shared.patch_points import ToolCalls


def install() -> None:
    patching.wrap(ToolCalls.KIMI_ARGUMENTS, _arguments)


def _arguments(stock: Callable[[object], Format], parameters: object) -> Format:
    """vLLM's own drops `pattern` and `required`, and takes any argument once one is optional."""
    if marks.tool_of(parameters) is None:
        return stock(parameters)
    return {"type": "json_schema", "json_schema": parameters, "style": "kimi_k3_xml"}
