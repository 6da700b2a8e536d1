"""Patches vLLM's tool calling, and picks the class that is added to each of its parsers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Concatenate, ParamSpec

from vllm.parser.abstract_parser import DelegatingParser, Parser
from vllm.tool_parsers.utils import Tool

from vllm_structured_plugin.integration.frontend.tool_calls import kimi, nulls, templates
from vllm_structured_plugin.integration.frontend.tool_calls.parser import (
    EnforcingParser,
    TaggingParser,
)
from vllm_structured_plugin.integration.shared import patching, requirements
from vllm_structured_plugin.integration.shared.patch_points import ToolCalls
from vllm_structured_plugin.marks import Schema

_Parameters = ParamSpec("_Parameters")


def install() -> None:
    """These get no config, so their patches hold for the whole of the API server's process."""
    requirements.check(requirements.TOOL_CALLS)
    patching.wrap(ToolCalls.GET_PARSER, _get_parser)
    patching.wrap(ToolCalls.PARSER_PROBE, _skip_probe)
    patching.wrap(ToolCalls.TAG_PROBE, _skip_probe)
    patching.wrap(ToolCalls.DEFINITIONS, _leave_definitions)
    patching.wrap(ToolCalls.KIMI_ARGUMENTS, kimi.arguments_format)
    patching.wrap(ToolCalls.DOTS_VALUE, nulls.dots_value)
    patching.wrap(ToolCalls.HY_V3_VALUE, nulls.hy_v3_value)
    patching.wrap(ToolCalls.HY_V3_STREAMING, nulls.hy_v3_streams)
    requirements.check_loaded_classes()  # the render server checks nowhere else


def _install_beam() -> None:
    patching.wrap(ToolCalls.BEAM_PROBE, _skip_probe)
    patching.wrap(ToolCalls.BEAM_SCHEMA_PROBE, _skip_probe)
    patching.wrap(ToolCalls.BEAM_REGEX_PROBE, _skip_probe)
    patching.wrap(ToolCalls.BEAM_ARGUMENTS, templates.beam_arguments_format)


def _get_parser(
    stock: Callable[Concatenate[str | None, _Parameters], type[Parser] | None],
    tool_parser_name: str | None = None,
    *args: _Parameters.args,
    **kwargs: _Parameters.kwargs,
) -> type[Parser] | None:
    """A subclass of the parser that vLLM has put together."""
    parser = stock(tool_parser_name, *args, **kwargs)
    if parser is None:
        return None
    bases = (_base_for(parser), parser)
    return type(parser.__name__, bases, {"tool_parser_name": tool_parser_name})


def _base_for(parser: type[Parser]) -> type[EnforcingParser]:
    """Parsers are told by their modules, so that one that is not in use is not imported."""
    modules = {ancestor.__module__ for ancestor in parser.__mro__}
    if "vllm.parser.cohere_command" in modules:
        requirements.check(requirements.COHERE_PARSER)
        # Imported late, since vLLM's module needs an optional package.
        from vllm_structured_plugin.integration.frontend.tool_calls.cohere import CohereParser

        return CohereParser
    if "vllm.parser.beam" in modules:
        _install_beam()
        return templates.BeamParser
    if "vllm.parser.response_template" in modules:
        return templates.TemplateParser
    if issubclass(parser, DelegatingParser):
        return TaggingParser
    return EnforcingParser


def _leave_definitions(
    stock: Callable[[list[Tool]], dict[str, Schema]], tools: list[Tool]
) -> dict[str, Schema]:
    """vLLM would move all tools' `$defs` into one table. Here each tool is a document."""
    return {}


def _skip_probe(
    stock: Callable[_Parameters, bool | None],
    *args: _Parameters.args,
    **kwargs: _Parameters.kwargs,
) -> bool:
    """vLLM would try the constraint on xgrammar, unguarded and on the event loop."""
    return True
