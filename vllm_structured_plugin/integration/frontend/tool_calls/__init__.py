"""Gets tools' schemas to the backend, and keeps clients' schemas away from xgrammar on the way."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING

from vllm_structured_plugin.integration.frontend.tool_calls import cohere, kimi, nulls, templates
from vllm_structured_plugin.integration.frontend.tool_calls.parser import EnforcingParser
from vllm_structured_plugin.integration.shared import patching

if TYPE_CHECKING:
    from vllm.parser.abstract_parser import Parser


def install() -> None:
    """These seams are given no config, so they hold for the whole of the API server's process."""
    patching.wrap(
        "vllm.parser.parser_manager:ParserManager.get_parser", _extend, "tool_parser_name"
    )
    base = "vllm.parser.abstract_parser"
    patching.require(f"{base}:Parser.__init__", "self", "tokenizer", "tools")
    patching.require(f"{base}:Parser.adjust_request", "self", "request")
    patching.require(f"{base}:Parser.parse", "self", "model_output", "request")
    patching.require(
        f"{base}:Parser.parse_delta", *("self", "delta_text", "delta_token_ids", "request")
    )
    patching.require(f"{base}:DelegatingParser._apply_structural_tag", "self", "request")
    patching.wrap(f"{base}:_xgrammar_supports", _skip, "structured_outputs")
    patching.wrap(
        "vllm.entrypoints.generate.base.protocol:validate_structural_tag_payload", _skip, "payload"
    )
    patching.wrap("vllm.tool_parsers.utils:_get_tool_schema_defs", _leave_definitions, "tools")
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
        cohere.check()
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
