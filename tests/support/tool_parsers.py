"""What each of vLLM's tool parsers enforces. The tests prove it, and the docs show it."""

from typing import NamedTuple

TAG = "yes, by a tag"
JSON = "yes, as JSON"
LARK = "yes, by Lark"
REFUSED = "HTTP 400"
OLD_MISTRAL = "mistral (before Tekken v11)"


class Row(NamedTuple):
    required: str
    named: str
    auto: str  # with "strict": true


_NAMES = {
    Row(TAG, TAG, TAG): """
        beam cohere_command3 cohere_command4 deepseek_v3 deepseek_v31 deepseek_v32 deepseek_v4
        deepseek_v41 dots ergo gemma4 glm45 glm47 granite_toolcall_parser hermes hy_v4 inkling
        k2_horizon kimi_k2 kimi_k3 ling3 llama3_json llama4_json longcat mimo minimax_m2
        minimax_m3 muse muse_glimmer musespark openai plamo3 poolside_v1 qwen3_coder qwen3_json
        qwen3_xml qwen4 ripple step3p5 step5""",
    Row(JSON, JSON, TAG): """
        apertus ernie45 functiongemma gigachat3 granite granite-20b-fc granite4 hunyuan_a13b hy_v3
        internlm lfm2 llama4_pythonic minicpm5 olmo3 phi4_mini_json pythonic seed_oss step3 xlam
        zaya zaya_xml""",
    Row(LARK, LARK, LARK): "mistral",
    Row(REFUSED, REFUSED, REFUSED): "hf",
}
ROWS = {name: row for row, names in _NAMES.items() for name in names.split()}
ROWS[OLD_MISTRAL] = Row(TAG, TAG, TAG)


def markdown() -> str:
    lines = [
        '| `--tool-call-parser` | `"required"` | a named tool | `"auto"`, with `strict` |',
        "| --- | --- | --- | --- |",
    ]
    for row in dict.fromkeys(ROWS.values()):
        names = sorted(name for name in ROWS if ROWS[name] == row)
        lines.append(f"| {', '.join(map(_label, names))} | {' | '.join(row)} |")
    return "\n".join(lines)


def _label(key: str) -> str:
    name, space, remark = key.partition(" ")
    return f"`{name}`{space}{remark}"
