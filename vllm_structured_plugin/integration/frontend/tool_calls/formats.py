"""How models write their calls, for the parsers that vLLM gives no tag or only a loose one.

Each row is read off the parser's source, and tested by a round trip through that parser.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from vllm_structured_plugin.marks import Schema

Format = dict[str, object]  # a part of a structural tag

_GAP = "~"  # in the texts below, a place where the model may write white space
_GAP_FORMAT: Format = {"type": "regex", "pattern": r"[ \n]{0,8}"}
_NUMBER = "#"  # and where it numbers the call
_NUMBER_FORMAT: Format = {"type": "regex", "pattern": "[0-9]{1,4}"}
_PLACEHOLDERS = {_GAP: _GAP_FORMAT, _NUMBER: _NUMBER_FORMAT}


class CallFormat(NamedTuple):
    """A block is a trigger, `opening`, one or more calls, and `closing`."""

    triggers: tuple[str, ...]  # any one of them
    opening: str
    call: str  # with NAME and ARGUMENTS in their places
    closing: str
    separator: str | None = None  # between the calls of a block; None if it has only one
    style: str = "json"
    is_last: bool = False  # whether the parser reads nothing after the first block


_OBJECT = '{~"name":~"NAME",~"arguments":~ARGUMENTS~}'
_FUNCTION = "<function=NAME>~ARGUMENTS</function>"
_INVOKE = '<invoke name="NAME">~ARGUMENTS</invoke>'
_TOOL_CALL = CallFormat(("<tool_call>",), "~", _OBJECT, "~</tool_call>")
_ZAYA = CallFormat(
    ("<zyphra_tool_call>",), "~", _FUNCTION, "~</zyphra_tool_call>", style="qwen_xml"
)

COHERE = CallFormat(
    ("<|START_ACTION|>",),
    "~[~",
    '{~"tool_call_id":~"#",~"tool_name":~"NAME",~"parameters":~ARGUMENTS~}',
    "~]~<|END_ACTION|>",
    separator="~,~",
    is_last=True,
)
BY_PARSER = {
    "apertus": CallFormat(
        ("<|tools_prefix|>",), "[", '{"NAME":~ARGUMENTS}', "]<|tools_suffix|>", ",~", is_last=True
    ),
    "dots": CallFormat(
        ("<dots_function_call>",), "~", _INVOKE, "~</dots_function_call>", "~", "dots_xml"
    ),
    "ernie45": _TOOL_CALL,
    "gigachat3": CallFormat(
        ("<|function_call|>", "function call<|role_sep|>\n"), "", _OBJECT, "", is_last=True
    ),
    "granite": CallFormat(
        ("<|tool_call|>", "<tool_call>"), "~[~", _OBJECT, "~]", ",~", is_last=True
    ),
    "granite-20b-fc": CallFormat(("<function_call>",), "~", _OBJECT, ""),
    "granite4": _TOOL_CALL,
    "hunyuan_a13b": CallFormat(
        ("<tool_calls>",), "~[", _OBJECT, "]~</tool_calls>", ",~", is_last=True
    ),
    "hy_v3": CallFormat(
        ("<tool_calls>",),
        "~",
        "<tool_call>NAME<tool_sep>~ARGUMENTS</tool_call>",
        "~</tool_calls>",
        separator="~",
        style="glm_xml",
        is_last=True,
    ),
    "hy_v4": CallFormat(
        ("<tool_calls>",),
        "",
        "<tool_call>NAMEARGUMENTS</tool_call>",
        "</tool_calls>",
        separator="",
        style="hy_v4_xml",
        is_last=True,
    ),
    "internlm": CallFormat(
        ("<|action_start|><|plugin|>",),
        "~",
        '{"name":~"NAME",~"parameters":~ARGUMENTS}',
        "~<|action_end|>",
        is_last=True,
    ),
    "k2_horizon": CallFormat(
        ("<ifm|tool_calls>",),
        "~",
        "<ifm|tool_call>NAME~ARGUMENTS</ifm|tool_call>",
        "~</ifm|tool_calls>",
        separator="~",
        style="k2_horizon_xml",
        is_last=True,
    ),
    # vLLM's own tag wraps strings in line ends, which this parser keeps.
    "mimo": CallFormat(("<tool_call>",), "~", _FUNCTION, "~</tool_call>", style="mimo_xml"),
    "poolside_v1": CallFormat(
        ("<tool_call>",), "", "NAME~ARGUMENTS", "</tool_call>", style="glm_xml"
    ),
    "seed_oss": CallFormat(
        ("<seed:tool_call>",), "~", _FUNCTION, "~</seed:tool_call>", style="qwen_xml"
    ),
    "zaya": _ZAYA,
    "zaya_xml": _ZAYA,
}

# These parsers also read a call that lacks its wrapper, and so its trigger.
BARE_OPENERS = {
    **dict.fromkeys(("granite_toolcall_parser", "qwen3_coder", "qwen3_xml"), "<function="),
    **dict.fromkeys(("mimo", "seed_oss", "step3p5", "step5", "zaya", "zaya_xml"), "<function="),
    **dict.fromkeys(("deepseek_v3", "deepseek_v31"), "<｜tool▁call▁begin｜>"),
    "deepseek_v32": '<｜DSML｜invoke name="',
    "deepseek_v4": '<｜DSML｜invoke name="',
    "deepseek_v41": '<｜DSML｜ invoke name="',
    "hy_v4": "<tool_call>",
    "minimax_m2": "<invoke name=",
}


def excluding(form: Format, opener: str) -> Format:
    """The format of a parser's tag, with no `opener` in the free text around its calls."""
    match form:
        case {"type": "triggered_tags", "excludes": list(excludes)}:
            return {**form, "excludes": [*dict.fromkeys([*excludes, opener])]}
        case {"type": "triggered_tags"}:
            return {**form, "excludes": [opener]}
        case {"type": "or", "elements": [dict(calls), *answer]}:
            return {**form, "elements": [excluding(calls, opener), *answer]}
    return form


def offered(calls: CallFormat, tools: dict[str, Schema], *, only_one: bool) -> Format:
    """Free text, in which a trigger starts a block of calls."""
    block = _block(calls, tools, only_one)
    return {
        "type": "triggered_tags",
        "triggers": list(calls.triggers),
        "tags": [_tag(trigger, block) for trigger in calls.triggers],
        "stop_after_first": only_one or calls.is_last,
    }


def demanded(calls: CallFormat, tools: dict[str, Schema], *, only_one: bool) -> Format:
    """Blocks of calls, and nothing else."""
    block = _block(calls, tools, only_one)
    trigger: Format = {"type": "or", "elements": [_text(trigger) for trigger in calls.triggers]}
    one = _sequence([_GAP_FORMAT, trigger, block])
    return one if only_one or calls.is_last else {"type": "plus", "content": one}


def _block(calls: CallFormat, tools: dict[str, Schema], only_one: bool) -> Format:
    """What follows the trigger."""
    before, _, rest = calls.call.partition("NAME")
    between, _, after = rest.partition("ARGUMENTS")
    choices = []
    for name, schema in tools.items():
        arguments: Format = {"type": "json_schema", "json_schema": schema, "style": calls.style}
        choices.append(_sequence([_text(name), *_parts(between), arguments]))
    call = _sequence([*_parts(before), {"type": "or", "elements": choices}, *_parts(after)])
    if calls.separator is not None and not only_one:
        more: Format = {"type": "star", "content": _sequence([*_parts(calls.separator), call])}
        call = _sequence([call, more])
    return _sequence([*_parts(calls.opening), call, *_parts(calls.closing)])


def _parts(template: str) -> list[Format]:
    pieces = filter(None, re.split(f"([{_GAP}{_NUMBER}])", template))
    return [_PLACEHOLDERS.get(piece) or _text(piece) for piece in pieces]


def _text(value: str) -> Format:
    return {"type": "const_string", "value": value}


def _sequence(elements: Sequence[Format]) -> Format:
    return {"type": "sequence", "elements": elements}


def _tag(begin: str, content: Format) -> Format:
    return {"type": "tag", "begin": begin, "content": content, "end": ""}
