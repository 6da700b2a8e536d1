"""Says how models write their calls, for the parsers that vLLM gives no tag or a loose one.

To add a format, add a row to `BY_PARSER`; `CallFormat` explains its fields. Each row is read off
the parser's source, and tested by a round trip through that parser.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

from vllm_structured_plugin.integration.frontend.tool_calls.call_tags import CallFormat
from vllm_structured_plugin.integration.frontend.tool_calls.requests import Request

if TYPE_CHECKING:
    from vllm.tool_parsers.abstract_tool_parser import ToolParser
    from vllm.tool_parsers.hy_v3_tool_parser import HYV3ToolParser
    from vllm.tool_parsers.hy_v4_tool_parser import HYV4ToolParser
    from vllm.tool_parsers.k2_horizon_tool_parser import K2HorizonToolParser

_JSON_CALL = '{~"name":~"NAME",~"arguments":~ARGUMENTS~}'
_FUNCTION_CALL = "<function=NAME>~ARGUMENTS</function>"

_JSON_IN_TOOL_CALL = CallFormat(
    triggers=("<tool_call>",),
    opening="~",
    call=_JSON_CALL,
    closing="~</tool_call>",
)
_ZAYA = CallFormat(
    triggers=("<zyphra_tool_call>",),
    opening="~",
    call=_FUNCTION_CALL,
    closing="~</zyphra_tool_call>",
    style="qwen_xml",
)

# This is not in `BY_PARSER`, since `cohere.CohereParser` writes its tag at another step.
COHERE = CallFormat(
    triggers=("<|START_ACTION|>",),
    opening="~[~",
    call='{~"tool_call_id":~"#",~"tool_name":~"NAME",~"parameters":~ARGUMENTS~}',
    closing="~]~<|END_ACTION|>",
    separator="~,~",
    is_last=True,
)

# Each key is a name that --tool-call-parser takes.
BY_PARSER = {
    "apertus": CallFormat(
        triggers=("<|tools_prefix|>",),
        opening="[",
        call='{"NAME":~ARGUMENTS}',
        closing="]<|tools_suffix|>",
        separator=",~",
        is_last=True,
    ),
    "dots": CallFormat(
        triggers=("<dots_function_call>",),
        opening="~",
        call='<invoke name="NAME">~ARGUMENTS</invoke>',
        closing="~</dots_function_call>",
        separator="~",
        style="dots_xml",
    ),
    "ernie45": _JSON_IN_TOOL_CALL,
    "gemma4": CallFormat(
        triggers=("<|tool_call>",),
        call="call:NAMEARGUMENTS",
        closing="<tool_call|>",
        style="gemma",
    ),
    "gigachat3": CallFormat(
        triggers=("<|function_call|>", "function call<|role_sep|>\n"),
        call=_JSON_CALL,
        is_last=True,
    ),
    "granite": CallFormat(
        triggers=("<|tool_call|>", "<tool_call>"),
        opening="~[~",
        call=_JSON_CALL,
        closing="~]",
        separator=",~",
        is_last=True,
    ),
    "granite-20b-fc": CallFormat(
        triggers=("<function_call>",),
        opening="~",
        call=_JSON_CALL,
    ),
    "granite4": _JSON_IN_TOOL_CALL,
    "hunyuan_a13b": CallFormat(
        triggers=("<tool_calls>",),
        opening="~[",
        call=_JSON_CALL,
        closing="]~</tool_calls>",
        separator=",~",
        is_last=True,
    ),
    "hy_v3": CallFormat(
        triggers=("<tool_calls>",),
        opening="~",
        call="<tool_call>NAME<tool_sep>~ARGUMENTS</tool_call>",
        closing="~</tool_calls>",
        separator="~",
        style="glm_xml",
        is_last=True,
    ),
    "hy_v4": CallFormat(
        triggers=("<tool_calls>",),
        call="<tool_call>NAMEARGUMENTS</tool_call>",
        closing="</tool_calls>",
        separator="",
        style="hy_v4_xml",
        is_last=True,
    ),
    "internlm": CallFormat(
        triggers=("<|action_start|><|plugin|>",),
        opening="~",
        call='{"name":~"NAME",~"parameters":~ARGUMENTS}',
        closing="~<|action_end|>",
        is_last=True,
    ),
    "k2_horizon": CallFormat(
        triggers=("<ifm|tool_calls>",),
        opening="~",
        call="<ifm|tool_call>NAME~ARGUMENTS</ifm|tool_call>",
        closing="~</ifm|tool_calls>",
        separator="~",
        style="k2_horizon_xml",
        is_last=True,
    ),
    # vLLM's own tag wraps strings in line ends, which this parser keeps.
    "mimo": CallFormat(
        triggers=("<tool_call>",),
        opening="~",
        call=_FUNCTION_CALL,
        closing="~</tool_call>",
        style="mimo_xml",
    ),
    "poolside_v1": CallFormat(
        triggers=("<tool_call>",),
        call="NAME~ARGUMENTS",
        closing="</tool_call>",
        style="glm_xml",
    ),
    "seed_oss": CallFormat(
        triggers=("<seed:tool_call>",),
        opening="~",
        call=_FUNCTION_CALL,
        closing="~</seed:tool_call>",
        style="qwen_xml",
    ),
    "zaya": _ZAYA,
    "zaya_xml": _ZAYA,
}

# These parsers also read a call that lacks its wrapper, and so its trigger. Such a call would
# escape the schema, so free text may not hold the string that opens it.
BARE_OPENERS = {
    "deepseek_v3": "<｜tool▁call▁begin｜>",
    "deepseek_v31": "<｜tool▁call▁begin｜>",
    "deepseek_v32": '<｜DSML｜invoke name="',
    "deepseek_v4": '<｜DSML｜invoke name="',
    "deepseek_v41": '<｜DSML｜ invoke name="',
    "granite_toolcall_parser": "<function=",
    "hy_v4": "<tool_call>",
    "mimo": "<function=",
    "minimax_m2": "<invoke name=",
    "qwen3_coder": "<function=",
    "qwen3_xml": "<function=",
    "seed_oss": "<function=",
    "step3p5": "<function=",
    "step5": "<function=",
    "zaya": "<function=",
    "zaya_xml": "<function=",
}


def for_parser(name: str, tool_parser: ToolParser, request: Request) -> CallFormat | None:
    if name not in BY_PARSER or _has_other_markers(name, tool_parser, request):
        return None
    return BY_PARSER[name]


def _has_other_markers(name: str, tool_parser: ToolParser, request: Request) -> bool:
    """Return whether this checkpoint or request has other markers than the parser's row."""
    if name == "hy_v3":
        return bool(cast("HYV3ToolParser", tool_parser).suffix)
    if name == "hy_v4":
        return bool(cast("HYV4ToolParser", tool_parser)._extractor.token_suffix)
    if name == "k2_horizon":
        return cast("K2HorizonToolParser", tool_parser)._request_tool_format(request) != "xml"
    return False
