"""What each of vLLM's reasoning parsers does with a constraint. The docs' table comes from here."""

from typing import NamedTuple


class Parser(NamedTuple):
    closer: str | None  # what the model writes before its answer; None if it is never awaited
    opener: str = "<think>"  # what the model writes first
    prompt: str = "Hi"
    switch: tuple[str, object] | None = None  # the chat template argument that turns thinking on
    needs_opener: bool = False  # without it, an early end is an error
    may_skip: bool = False  # without it, the constraint starts at once
    # "marked" has each marker as a token, and "plain" has none. The others are a model's own class.
    tokenizer: str = "marked"
    marker: str = ""  # the part of the closer that counts, if not all
    remark: str = ""


THINK = Parser("</think>")
OPENED = Parser("</think>", opener="", prompt="Hi<think>")  # by the chat template
AT_ONCE = Parser(None, opener="")
COHERE = Parser("<|END_THINKING|>", "<|START_THINKING|>", needs_opener=True)
TEMPLATE = THINK._replace(
    prompt="<|im_start|>assistant\n",
    needs_opener=True,
    remark="or the marker that the response template names",
)
MUSE = Parser(
    "<|eom|><|start|>assistant to=user<|message|>",
    " to=self<|message|>",
    prompt="<|start|>assistant",
    marker="to=user<|message|>",
)

PARSERS = {
    "beam": TEMPLATE,
    "cohere_command3": COHERE,
    "cohere_command4": COHERE,
    "deepseek_r1": OPENED,
    "deepseek_v3": OPENED._replace(switch=("thinking", True)),
    "deepseek_v4": OPENED,
    "deepseek_v41": OPENED,
    "ergo": Parser("<ctrl2>", "", prompt="Hi<ctrl0><ctrl1>", tokenizer="ergo"),
    "ernie45": OPENED,
    "gemma4": Parser(
        "<channel|>", "<|channel>thought\n", switch=("enable_thinking", True), may_skip=True
    ),
    "glm45": THINK,
    "glm47": THINK,
    "granite": Parser(
        "\nHere is my response:",
        "Here is my thought process:",
        prompt="Write down your thoughts after 'Here is my thought process:'. Hi",
        tokenizer="plain",
        remark="if the prompt asks for `Here is my thought process:`, and otherwise at once",
    ),
    "granite_thinking_parser": OPENED,
    "hf": TEMPLATE,
    "holo2": OPENED,
    "hunyuan_a13b": Parser(
        "\n</think>\n<answer>\n", "<think>\n", needs_opener=True, tokenizer="plain"
    ),
    "hy_v3": OPENED._replace(switch=("reasoning_effort", "high")),
    "hy_v4": OPENED,
    "inkling": Parser(
        "<|end_message|><|message_model|><|content_text|>",
        "<|content_thinking|>",
        prompt="<|message_model|>",
        needs_opener=True,
    ),
    "k2_horizon": Parser("</ifm|think>", "", prompt="Hi<ifm|think>"),
    "kimi_k2": THINK,
    "kimi_k3": Parser("<|close|>think<|sep|>", "", prompt="Hi<|open|>think<|sep|>"),
    "ling3": OPENED,
    "mimo": THINK,
    "minicpmv": OPENED,
    "minimax_m2": OPENED,
    "minimax_m2_append_think": OPENED,
    "minimax_m3": Parser("</mm:think>", "<mm:think>", may_skip=True),
    "mistral": Parser("[/THINK]", "[THINK]", may_skip=True, tokenizer="tekken"),
    "muse": MUSE,
    "muse_glimmer": MUSE,
    "musespark": MUSE,
    "nemotron_v3": OPENED,
    "olmo3": OPENED._replace(tokenizer="plain"),
    "openai_gptoss": AT_ONCE,
    "plamo3": Parser("<|plamo:end_think:plamo|>", "", prompt="Hi<|plamo:begin_think:plamo|>"),
    "poolside_v1": OPENED._replace(switch=("enable_thinking", True)),
    "qwen3": THINK,
    "qwen4": THINK,
    "ripple": AT_ONCE,
    "seed_oss": Parser("</seed:think>", "<seed:think>"),
    "step3": OPENED,
    "step3p5": OPENED,
    "step5": OPENED,
    "zaya": OPENED,
}


def markdown() -> str:
    """The table for the docs, with one row for the parsers that behave alike."""
    rows = {}
    for name, parser in PARSERS.items():
        rows.setdefault((_start(parser), _early_end(parser)), []).append(f"`{name}`")
    lines = [
        "| reasoning parser | the constraint starts | a stop token in reasoning |",
        "| --- | --- | --- |",
    ]
    for (start, early_end), names in rows.items():
        lines.append(f"| {', '.join(names)} | {start} | {early_end} |")
    return "\n".join(lines) + "\n"


def _start(parser):
    if parser.closer is None:
        return "at once"
    marker = (parser.marker or parser.closer).strip().replace("\n", "\\n").replace("|", "\\|")
    parts = [f"after `{marker}`", parser.remark]
    if parser.switch:
        parts.append(f"if `{parser.switch[0]}` turns thinking on")
    if parser.may_skip:
        parts.append("or at once if the model does not open reasoning")
    return ", ".join(filter(None, parts))


def _early_end(parser):
    if parser.closer is None:
        return "does not arise"
    if parser.needs_opener:
        return "starts the answer; an error if reasoning was never opened"
    return "starts the answer"
