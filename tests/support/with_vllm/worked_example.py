"""The program and the masks that docs/automaton.md shows, from the real compiler and table."""

from functools import cache

from transformers import AutoTokenizer

from harness.text import MODEL, Language, allowed, mask, tokens_needed
from vllm_structured_plugin.integration.shared import tokenizers
from vllm_structured_plugin.program.printer import dump
from vllm_structured_plugin.runtime.runtime import Runtime
from vllm_structured_plugin.runtime.table import Table

SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
OUTPUT = '{"ok":true}'
BUDGET = 6


@cache
def _table():
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    return tokenizer, Table(tokenizers.vocabulary(tokenizer, len(tokenizer)), 2**23, 10)


def _program():
    return Language("json", SCHEMA, max_whitespace=0, intended=True, steerable=True).program


def program():
    return f"```\n{dump(_program())}\n```"


def masks():
    tokenizer, table = _table()
    ends = frozenset({tokenizer.eos_token_id})
    free = Runtime(table).matcher(_program(), ends)
    steered = Runtime(table).matcher(_program(), ends, BUDGET)

    def listed(matcher):
        spellings = sorted(tokenizer.decode([token]) for token in allowed(mask(matcher)))
        return " ".join(f"`{spelling}`".replace("|", r"\|") for spelling in spellings)

    lines = [
        f"| output so far | the mask | tokens needed | steered, with `max_tokens` {BUDGET} |",
        "| --- | --- | --- | --- |",
    ]
    for token in [*tokenizer.encode(OUTPUT), *ends]:
        so_far = f"`{tokenizer.decode(free.tokens)}`" if free.tokens else "nothing"
        lines.append(f"| {so_far} | {listed(free)} | {tokens_needed(free)} | {listed(steered)} |")
        assert free.accept([token])
        assert steered.accept([token])
    return "\n".join(lines)
