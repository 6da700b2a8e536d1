"""Gets tools' schemas to the backend, and keeps clients' schemas away from xgrammar on the way."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING

from vllm_structured_plugin.integration.frontend.tool_calls import cohere, kimi, nulls, templates
from vllm_structured_plugin.integration.frontend.tool_calls.parser import EnforcingParser
from vllm_structured_plugin.integration.shared import patching, requirements
from vllm_structured_plugin.integration.shared.patch_points import ToolCalls

if TYPE_CHECKING:
    from vllm.parser.abstract_parser import Parser


def install() -> None:
    """These get no config, so their patches hold for the whole of the API server's process."""
    requirements.check(requirements.TOOL_CALLS)
    patching.wrap(ToolCalls.GET_PARSER, _extend)
    patching.wrap(ToolCalls.PARSER_PROBE, _skip)
    patching.wrap(ToolCalls.TAG_PROBE, _skip)
    patching.wrap(ToolCalls.DEFINITIONS, _leave_definitions)
    kimi.install()
    nulls.install()


def _extend(
    stock: Callable[..., type[Parser] | None], *args: object, **kwargs: object
) -> type[Parser] | None:
    """A subclass of the parser that vLLM has put together."""
    parser = stock(*args, **kwargs)
    if parser is None:
        return None
    name = inspect.signature(stock).bind(*args, **kwargs).arguments.get("tool_parser_name")
    ours: type[EnforcingParser] = EnforcingParser
    modules = {ancestor.__module__ for ancestor in parser.__mro__}
    if cohere.MODULE in modules:  # which can be imported only with an optional package
        requirements.check(requirements.COHERE_PARSER)
        ours = cohere.CohereParser
    elif templates.BEAM_MODULE in modules:
        templates.install_beam(skip=_skip)
        ours = templates.BeamParser
    elif templates.MODULE in modules:
        ours = templates.TemplateParser
    return type(parser.__name__, (ours, parser), {"tool_parser_name": name})


def _leave_definitions(stock: Callable[..., object], tools: object) -> dict[str, object]:
    """vLLM would move all tools' `$defs` into one table. Here each tool is a document."""
    return {}


def _skip(stock: Callable[..., object], *args: object, **kwargs: object) -> bool:
    """vLLM would try the constraint on xgrammar, unguarded and on the event loop."""
    return True
