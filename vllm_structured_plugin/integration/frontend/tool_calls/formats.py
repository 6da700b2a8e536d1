"""Says how models write their calls. `check` reads this too, so it imports nothing of vLLM.

To add a format, add a row to `BY_PARSER`; `CallFormat` explains its fields. Each row is read off
the parser's source, and tested by a round trip through that parser.
"""

from __future__ import annotations

from vllm_structured_plugin.integration.frontend.tool_calls.call_tags import CallFormat, Turn

_JSON_CALL = '{~"name":~"NAME",~"arguments":~ARGUMENTS~}'
_JSON_CALL_WITH_EITHER_KEY = '"name"~:~"NAME"~,~"((arguments OR parameters))"~:~ARGUMENTS~}'
_FUNCTION_CALL = "<function=NAME>~ARGUMENTS</function>"

_FUNCTION_MARKERS = ("<function=", "</function>")
_JSON_IN_TOOL_CALL = CallFormat(
    triggers=("<tool_call>",),
    opening="~",
    call=_JSON_CALL,
    closing="~</tool_call>",
    read_by="plugin",
)
_ZAYA = CallFormat(
    triggers=("<zyphra_tool_call>",),
    opening="~",
    call=_FUNCTION_CALL,
    closing="~</zyphra_tool_call>",
    style="qwen_xml",
    bare_openers=("<function=",),
    markers=_FUNCTION_MARKERS,
)
_LLAMA_JSON = CallFormat(
    triggers=("<|python_tag|>",),
    untriggered=r'^\s*\{\s*(?:"type":\s*"function",\s*)?(?:"name"\s*:\s*"NAME|"parameters")',
    opening="~",
    call='{~(("type":~"function",~))?' + _JSON_CALL_WITH_EITHER_KEY,
    separator="~;~",
    is_last=True,
    read_by="plugin",
)
_PYTHONIC = CallFormat(
    untriggered=r"^\s*\[\s*NAME\(",
    opening="~[~",
    call="NAME(ARGUMENTS)",
    closing="~]",
    separator=",~",
    style="python",
    is_last=True,
    read_by="plugin",
)
_MUSE = CallFormat(
    triggers=("<atem:function_calls>",),
    opening="~",
    call='<atem:invoke name="NAME">~ARGUMENTS</atem:invoke>',
    closing="~</atem:function_calls>",
    separator="~",
    style="muse_xml",
    bare_openers=("<atem:invoke",),
    turn=Turn(
        aside="((<|start|>assistant))?~((to=self OR to=commentary))?<|message|>",
        after_aside="<|eom|>",
        before_trigger="((<|eom|>))?((<|start|>assistant))?~to=NAME<|message|>~",
        before_answer="((<|start|>assistant))?~to=user<|message|>",
    ),
    markers=("<|message|>", "<|eom|>", "<|start|>"),
)
_DEEPSEEK_V31 = CallFormat(
    triggers=("<｜tool▁calls▁begin｜>",),
    call="<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>ARGUMENTS<｜tool▁call▁end｜>",
    closing="<｜tool▁calls▁end｜>",
    separator="",
    is_last=True,
    bare_openers=("<｜tool▁call▁begin｜>",),
    read_by="plugin",
)
# vLLM writes the tags for these.
_HERMES = _JSON_IN_TOOL_CALL._replace(has_vllms_tag=True)
_GLM = CallFormat(
    ("<tool_call>",),
    style="glm_xml",
    markers=("</tool_call>",),
)
_QWEN = CallFormat(
    ("<tool_call>",),
    style="qwen_xml",
    bare_openers=("<function=",),
    markers=_FUNCTION_MARKERS,
)


# This is not in `BY_PARSER`, since `cohere.CohereParser` writes its tag at another step.
COHERE = CallFormat(
    triggers=("<|START_ACTION|>",),
    opening="~[~",
    call='{~"tool_call_id":~"#",~"tool_name":~"NAME",~"parameters":~ARGUMENTS~}',
    closing="~]~<|END_ACTION|>",
    separator="~,~",
    is_last=True,
    markers=("<|START_ACTION|>", "<|END_ACTION|>"),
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
        read_by="plugin",
    ),
    "deepseek_v3": _DEEPSEEK_V31._replace(
        call="<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\nARGUMENTS\n```"
        "<｜tool▁call▁end｜>",
        separator="\n",
    ),
    "deepseek_v31": _DEEPSEEK_V31,
    "deepseek_v32": CallFormat(
        triggers=("<｜DSML｜function_calls>",),
        style="deepseek_xml",
        bare_openers=('<｜DSML｜invoke name="',),
        markers=("</｜DSML｜",),
    ),
    "deepseek_v4": CallFormat(
        triggers=("<｜DSML｜tool_calls>",),
        style="deepseek_xml",
        bare_openers=('<｜DSML｜invoke name="',),
        markers=("</｜DSML｜",),
    ),
    "deepseek_v41": CallFormat(
        triggers=("<｜DSML｜ calls>",),
        style="deepseek_v4_1_xml",
        bare_openers=('<｜DSML｜ invoke name="',),
        markers=("</｜DSML｜",),
    ),
    "dots": CallFormat(
        triggers=("<dots_function_call>",),
        opening="~",
        call='<invoke name="NAME">~ARGUMENTS</invoke>',
        closing="~</dots_function_call>",
        separator="~",
        style="dots_xml",
        markers=("</invoke>", "</dots_function_call>"),
    ),
    "ergo": CallFormat(("<ctrl3>",)),
    "ernie45": _JSON_IN_TOOL_CALL,
    "functiongemma": CallFormat(
        triggers=("<start_function_call>",),
        call="call:NAMEARGUMENTS",
        closing="<end_function_call>",
        separator="<end_function_call>~<start_function_call>",
        style="function_gemma",
        is_last=True,
        read_by="plugin",
    ),
    "gemma4": CallFormat(
        triggers=("<|tool_call>",),
        call="call:NAMEARGUMENTS",
        closing="<tool_call|>",
        style="gemma",
        has_channels=True,
        read_by="plugin",
    ),
    "gigachat3": CallFormat(
        triggers=("<|function_call|>", "function call<|role_sep|>\n"),
        call=_JSON_CALL,
        is_last=True,
    ),
    "glm45": _GLM,
    "glm47": _GLM,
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
        read_by="plugin",
    ),
    "granite4": _JSON_IN_TOOL_CALL,
    "granite_toolcall_parser": _QWEN,
    "hermes": _HERMES,
    "hunyuan_a13b": CallFormat(
        triggers=("<tool_calls>",),
        opening="~[",
        call=_JSON_CALL,
        closing="]~</tool_calls>",
        separator=",~",
        is_last=True,
        read_by="plugin",
    ),
    "hy_v3": CallFormat(
        triggers=("<tool_calls>",),
        opening="~",
        call="<tool_call>NAME<tool_sep>~ARGUMENTS</tool_call>",
        closing="~</tool_calls>",
        separator="~",
        style="glm_xml",
        is_last=True,
        read_by="whole",
        markers=("</tool_call>",),
    ),
    "hy_v4": CallFormat(
        triggers=("<tool_calls>",),
        call="<tool_call>NAMEARGUMENTS</tool_call>",
        closing="</tool_calls>",
        separator="",
        style="hy_v4_xml",
        is_last=True,
        bare_openers=("<tool_call>",),
        markers=("<tool_call>", "</arg_key>", "<arg_value>", "</tool_call>", "</tool_calls>"),
    ),
    "inkling": CallFormat(
        triggers=("<|content_invoke_tool_json|>",),
        call='{"name":~"NAME",~"args":~ARGUMENTS}',
        closing="<|end_message|>",
        turn=Turn(
            aside="((<|message_model|>))?((<|content_thinking|> OR <|content_text|>))",
            after_aside="<|end_message|>",
            before_trigger="((<|message_model|>))?((NAME))?",
            before_answer="((<|message_model|>))?<|content_text|>",
            after_answer="((<|end_message|>))?",
        ),
        markers=("<|end_message|>",),
    ),
    "internlm": CallFormat(
        triggers=("<|action_start|><|plugin|>",),
        opening="~",
        call='{"name":~"NAME",~"parameters":~ARGUMENTS}',
        closing="~<|action_end|>",
        is_last=True,
        read_by="plugin",
    ),
    "k2_horizon": CallFormat(
        triggers=("<ifm|tool_calls>",),
        opening="~",
        call="<ifm|tool_call>NAME~ARGUMENTS</ifm|tool_call>",
        closing="~</ifm|tool_calls>",
        separator="~",
        style="k2_horizon_xml",
        is_last=True,
        markers=("</ifm|tool_call>", "</ifm|tool_calls>"),
    ),
    "kimi_k2": CallFormat(
        ("<|tool_calls_section_begin|>",),
        bare_openers=("<|tool_call_begin|>",),
        markers=("<|tool_call_end|>", "<|tool_calls_section_end|>"),
    ),
    "kimi_k3": CallFormat(("<|open|>tools",), style="kimi_k3_xml"),
    "lfm2": _PYTHONIC._replace(
        triggers=("<|tool_call_start|>",),
        untriggered="",
        closing="~]~<|tool_call_end|>",
        style="lfm2_python",
        is_last=False,
    ),
    "ling3": _GLM,
    "llama3_json": _LLAMA_JSON,
    "llama4_json": _LLAMA_JSON,
    "llama4_pythonic": _PYTHONIC._replace(
        triggers=("<|python_start|>",), closing="~]((<|python_end|>))?"
    ),
    "longcat": _HERMES._replace(triggers=("<longcat_tool_call>",), closing="~</longcat_tool_call>"),
    # vLLM's own tag wraps strings in line ends, which this parser keeps.
    "mimo": CallFormat(
        triggers=("<tool_call>",),
        opening="~",
        call=_FUNCTION_CALL,
        closing="~</tool_call>",
        style="mimo_xml",
        bare_openers=("<function=",),
        markers=_FUNCTION_MARKERS,
    ),
    "minicpm5": CallFormat(
        triggers=("<function name=",),
        call='"NAME">~ARGUMENTS</function>',
        style="minicpm_xml",
        bare_openers=(
            "<functionname=",
            "<function  ",
            "<function \n",
            "<function\n",
            "<function\t",
        ),
    ),
    "minimax_m2": CallFormat(
        ("<minimax:tool_call>",),
        style="minimax_xml",
        bare_openers=("<invoke name=",),
        markers=("</invoke>",),
    ),
    "minimax_m3": CallFormat(
        triggers=("]<]minimax[>[<tool_call>",),
        opening="~",
        call=']<]minimax[>[<invoke name="NAME">~ARGUMENTS]<]minimax[>[</invoke>',
        closing="~]<]minimax[>[</tool_call>",
        separator="~",
        style="minimax_m3_xml",
        is_last=True,
    ),
    # This is for the requests that the parser writes no grammar for.
    "mistral": CallFormat(
        triggers=("[TOOL_CALLS]",),
        call="NAME[ARGS]~ARGUMENTS",
        separator="[TOOL_CALLS]",
        is_last=True,
    ),
    "muse": _MUSE,
    "muse_glimmer": _MUSE,
    "musespark": _MUSE,
    "olmo3": _PYTHONIC._replace(
        triggers=("<function_calls>",),
        untriggered="",
        opening="~",
        closing="~</function_calls>",
        separator="\n",
    ),
    "openai": CallFormat(("to=functions.",)),
    "phi4_mini_json": CallFormat(
        triggers=("functools[",),
        opening="~",
        call="{~" + _JSON_CALL_WITH_EITHER_KEY,
        closing="~]",
        separator=",~",
        is_last=True,
        read_by="plugin",
    ),
    "plamo3": CallFormat(
        ("<|plamo:begin_tool_requests:plamo|>",),
        markers=("<|plamo:end_tool_arguments:plamo|>",),
    ),
    "poolside_v1": CallFormat(
        triggers=("<tool_call>",),
        call="NAME~ARGUMENTS",
        closing="</tool_call>",
        style="glm_xml",
        markers=("</tool_call>",),
    ),
    "pythonic": _PYTHONIC,
    "qwen3_coder": _QWEN,
    "qwen3_json": _HERMES,
    "qwen3_xml": _QWEN,
    "qwen4": _QWEN._replace(bare_openers=()),
    "ripple": _HERMES,
    "seed_oss": CallFormat(
        triggers=("<seed:tool_call>",),
        opening="~",
        call=_FUNCTION_CALL,
        closing="~</seed:tool_call>",
        style="qwen_xml",
        bare_openers=("<function=",),
        markers=_FUNCTION_MARKERS,
    ),
    "step3": CallFormat(
        triggers=("<｜tool_calls_begin｜>",),
        opening="~",
        call='<｜tool_call_begin｜>function<｜tool_sep｜>~<steptml:invoke name="NAME">~'
        "ARGUMENTS</steptml:invoke>~<｜tool_call_end｜>",
        closing="~<｜tool_calls_end｜>",
        separator="~",
        style="step3_xml",
        is_last=True,
        read_by="whole",
        markers=("<｜tool_call",),
    ),
    "step3p5": _QWEN,
    "step5": _QWEN,
    "xlam": CallFormat(
        untriggered=r"(?:```(?:json)?\s?|<tool_call>\s?|\[TOOL_CALLS\]\s?)?"
        r'\[\s*\{\s*"name":\s*"NAME",\s*"arguments"',
        opening="[~",
        call=_JSON_CALL,
        closing="~]((~``` OR ~</tool_call>))?",
        separator=",~",
        is_last=True,
        read_by="plugin",
    ),
    "zaya": _ZAYA,
    "zaya_xml": _ZAYA,
}

MISTRAL_BEFORE_V11 = CallFormat(
    triggers=("[TOOL_CALLS]",),
    opening="~[",
    call='{"name":~"NAME",~"arguments":~ARGUMENTS}',
    closing="]",
    separator=",~",
    is_last=True,
    read_by="plugin",
    id_length=9,
)
# Each key is a `tool_call_format` that a request may choose.
K2_HORIZON = {
    "xml": BY_PARSER["k2_horizon"],
    "xml_typed": BY_PARSER["k2_horizon"]._replace(style="k2_horizon_typed_xml"),
    "json": BY_PARSER["k2_horizon"]._replace(
        call=f"<ifm|tool_call>~{_JSON_CALL}~</ifm|tool_call>", style="json"
    ),
}

# With these parsers vLLM has a demanded call written as plain JSON, and reads that itself.
DEMANDED_AS_JSON = frozenset(
    """apertus ernie45 functiongemma gigachat3 granite granite-20b-fc granite4 hunyuan_a13b hy_v3
    internlm lfm2 llama4_pythonic minicpm5 olmo3 phi4_mini_json pythonic seed_oss step3 xlam zaya
    zaya_xml""".split()
)


COHERE_PARSERS = ("cohere_command3", "cohere_command4")
# The last two take their format from the checkpoint's `response_template`.
PARSERS = (*BY_PARSER, *COHERE_PARSERS, "beam", "hf")


def with_suffix(call_format: CallFormat, suffix: str) -> CallFormat:
    """Return the format of a checkpoint whose markers have a suffix, as in `<tool_call:a1>`."""

    def marked(template: str) -> str:
        return template.replace(">", f"{suffix}>")

    return call_format._replace(
        triggers=tuple(map(marked, call_format.triggers)),
        call=marked(call_format.call),
        closing=marked(call_format.closing),
        style=f"{call_format.style}+{suffix}" if suffix else call_format.style,
        bare_openers=tuple(map(marked, call_format.bare_openers)),
        markers=tuple(map(marked, call_format.markers)),
    )
