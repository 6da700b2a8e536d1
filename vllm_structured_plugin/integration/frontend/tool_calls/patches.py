"""Patches vLLM's tool calling, and picks the class that is added to each of its parsers.

These patches get no config, so they hold for the whole of the API server's process.
"""

from __future__ import annotations

from collections.abc import Callable

from vllm.parser.abstract_parser import DelegatingParser, Parser

from vllm_structured_plugin.common.marks import Schema
from vllm_structured_plugin.integration.compat import (
    features,
    installation,
    patch_points,
    patching,
    source,
)
from vllm_structured_plugin.integration.compat.features import Feature
from vllm_structured_plugin.integration.frontend.tag_validation import skip_probe
from vllm_structured_plugin.integration.frontend.tool_calls.parser import (
    EnforcingParser,
    TemplateParser,
)
from vllm_structured_plugin.integration.frontend.tool_calls.tagging import TaggingParser

# The parsers that need more of vLLM than the others, by a part of their modules' names.
_FEATURES = {
    "beam": features.BEAM_PARSER,
    "cohere_command": features.COHERE_PARSER,
    "dots": features.DOTS_PARSER,
    "hy_v3": features.HY_V3_PARSER,
    "hy_v4": features.HY_V4_PARSER,
    "k2_horizon": features.K2_HORIZON_PARSER,
    "kimi_k3": features.KIMI_K3_PARSER,
    "muse_glimmer": features.MUSE_GLIMMER_PARSER,
}


@patching.replaces(patch_points.GET_PARSER)
def _get_parser(
    stock: Callable[[str | None], type[Parser] | None], tool_parser_name: str | None
) -> type[Parser] | None:
    """Return a subclass of the parser that vLLM has put together."""
    parser = stock(tool_parser_name)
    if parser is None:
        return None
    if feature := _feature_of(parser):
        installation.install([feature], "frontend")
        installation.report([feature])
        if installation.loss_of(feature):
            return parser  # it gets no request with tools
    patching.wrap(patch_points.PARSER_PROBE, skip_probe)
    patching.wrap(patch_points.DEFINITIONS, _leave_definitions)
    bases = (_base_for(parser, feature), parser)
    settings = {
        "tool_parser_name": tool_parser_name,
        "is_always_adjusted_by_vllm": parser.always_adjust_request,
    }
    return type(parser.__name__, bases, settings)


def _feature_of(parser: type[Parser]) -> Feature | None:
    """Tell a parser's feature by its modules' names, so that no other parser is imported."""
    ancestors = [*parser.__mro__, *(parser.tool_parser_cls or object).__mro__]
    modules = " ".join(base.__module__ for base in ancestors if source.is_vllms(base.__module__))
    return next((feature for part, feature in _FEATURES.items() if part in modules), None)


def _base_for(parser: type[Parser], feature: Feature | None) -> type[EnforcingParser]:
    if feature is features.COHERE_PARSER:
        from vllm_structured_plugin.integration.frontend.tool_calls.cohere import CohereParser

        return CohereParser
    if feature is features.BEAM_PARSER:
        from vllm_structured_plugin.integration.frontend.tool_calls.beam import BeamParser

        return BeamParser
    if any(base.__module__ == "vllm.parser.response_template" for base in parser.__mro__):
        return TemplateParser
    if issubclass(parser, DelegatingParser):
        return TaggingParser
    return EnforcingParser


def _leave_definitions(stock: Callable[[], dict[str, Schema]]) -> dict[str, Schema]:
    """Leave each tool its own `$defs`, which vLLM would move into one table."""
    return {}
