"""Picks the format of calls, for the parsers where that depends on the checkpoint or request."""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

from vllm_structured_plugin.integration.frontend.tool_calls import formats
from vllm_structured_plugin.integration.frontend.tool_calls.call_tags import CallFormat
from vllm_structured_plugin.integration.frontend.tool_calls.requests import Request

if TYPE_CHECKING:
    from vllm.tokenizers import TokenizerLike
    from vllm.tool_parsers.abstract_tool_parser import ToolParser
    from vllm.tool_parsers.hy_v3_tool_parser import HYV3ToolParser
    from vllm.tool_parsers.hy_v4_tool_parser import HYV4ToolParser
    from vllm.tool_parsers.k2_horizon_tool_parser import K2HorizonToolParser
    from vllm.tool_parsers.muse_tool_parser import MuseToolParser


def call_format(name: str, tool_parser: ToolParser, request: Request) -> CallFormat | None:
    usual = formats.BY_PARSER.get(name)
    if usual is None:
        return None
    if name == "hy_v3":
        return formats.with_suffix(usual, cast("HYV3ToolParser", tool_parser).suffix)
    if name == "hy_v4":
        extractor = cast("HYV4ToolParser", tool_parser)._extractor
        return formats.with_suffix(usual, extractor.token_suffix)
    if name == "k2_horizon":
        chosen = cast("K2HorizonToolParser", tool_parser)._request_tool_format(request)
        return formats.K2_HORIZON.get(chosen)
    if name == "mistral" and "[ARGS]" not in tool_parser.vocab:
        return formats.MISTRAL_BEFORE_V11
    return usual


def keep_strings(name: str | None, tool_parser: ToolParser | None) -> None:
    """Have Muse Glimmer's parser go by an argument's type, or the string "12" becomes a number."""
    if name == "muse_glimmer" and tool_parser is not None:
        cast("MuseToolParser", tool_parser)._preserve_string_parameters = True


def gets_mistrals_grammar(name: str | None, tokenizer: TokenizerLike, request: Request) -> bool:
    """Return whether Mistral's parser writes a Lark grammar for the request's calls and answer."""
    if name != "mistral" or not isinstance(request, ChatCompletionRequest):
        return False
    if not getattr(tokenizer, "supports_grammar", False):
        return False
    asked = request.extract_structured_outputs()
    if asked is None or request._grammar_from_parser:
        return True
    return (asked.json is not None or bool(asked.json_object)) and not asked.whitespace_pattern
