"""Gets tools' schemas to the backend, and keeps clients' schemas away from xgrammar on the way."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from vllm_structured_plugin.integration import seams

_REGISTRY = "vllm.tool_parsers.structural_tag_registry"


def install() -> None:
    """These seams are given no config, so they hold for the whole of the API server's process."""
    seams.require(f"{_REGISTRY}:_with_tool_strict", "tool", "strict")
    parameters = ("tools", "tool_choice", "strict_level")
    seams.wrap(f"{_REGISTRY}:resolve_tool_strictness", _resolve_strictness, *parameters)
    seams.wrap("vllm.parser.abstract_parser:_xgrammar_supports", _skip, "structured_outputs")
    seams.wrap(
        "vllm.entrypoints.generate.base.protocol:validate_structural_tag_payload", _skip, "payload"
    )


def _resolve_strictness(
    stock: Callable[..., Any], tools: Sequence[Any], tool_choice: Any, strict_level: Any
) -> Any:
    """vLLM drops the schema of a tool that does not say `strict`, even if a call is demanded."""
    if getattr(tool_choice, "mode", tool_choice) not in (None, "auto", "none"):
        with_strict = seams.require(f"{_REGISTRY}:_with_tool_strict")
        tools = [tool if _opts_out(tool) else with_strict(tool, True) for tool in tools]
    return stock(tools, tool_choice, strict_level)


def _opts_out(tool: Any) -> bool:
    return getattr(getattr(tool, "function", tool), "strict", None) is False


def _skip(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> bool:
    """vLLM would try the constraint on xgrammar, unguarded and on the event loop."""
    return True
