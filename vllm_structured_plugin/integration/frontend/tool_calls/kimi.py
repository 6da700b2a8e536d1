"""Puts each tool's whole schema into Kimi K3's tag."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from vllm_structured_plugin.common import marks
from vllm_structured_plugin.common.marks import Schema
from vllm_structured_plugin.integration.compat import patch_points, patching
from vllm_structured_plugin.integration.frontend.tool_calls import call_tags
from vllm_structured_plugin.integration.frontend.tool_calls.call_tags import FormatJson

_StockFormat = TypeVar("_StockFormat")  # one of xgrammar's models, which vLLM leaves untyped


@patching.replaces(patch_points.KIMI_ARGUMENTS)
def _arguments_format(
    stock: Callable[[Schema | bool], _StockFormat], parameters: Schema | bool
) -> _StockFormat | FormatJson:
    """Return a format that enforces a marked schema.

    vLLM's own drops `pattern` and `required`, and takes any argument once one is optional.
    """
    if isinstance(parameters, bool) or marks.tool_of(parameters) is None:
        return stock(parameters)
    return call_tags.arguments(parameters, "kimi_k3_xml")
