"""Turn a schema's plan into the program for a value as Gemma writes it.

That is JSON with bare keys, and strings that have no escapes: `{city:<|"|>Oslo<|"|>,days:[1]}`.
"""

from __future__ import annotations

import json
import re
from dataclasses import replace

from vllm_structured_plugin.common.constraint import JsonStyle
from vllm_structured_plugin.common.errors import Problem, RefusalError, excerpt
from vllm_structured_plugin.compiler.emit.arguments import bare_text
from vllm_structured_plugin.compiler.emit.json_value import Writer, Written
from vllm_structured_plugin.compiler.schema.plan.forms import Plan
from vllm_structured_plugin.compiler.schema.terms import String
from vllm_structured_plugin.program import entries
from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.program.instructions import Address

END_OF_KEY = r":(?=\s*(?:[-0-9<\[{]|true|false|null))"  # a key may hold any other colon
_KEY = r'(?! )[^\[\]{}\t\n\r,:<>"]+(?<! )'


def for_plan(plan: Plan, style: JsonStyle, name: str) -> Written:
    writer = STYLES[name]
    style = replace(style, whitespace_pattern=style.whitespace_pattern or writer.blanks)
    return writer(plan, style, writer.markers).write()


class _GemmaWriter(Writer):
    markers: tuple[str, ...] = ('<|"|>',)  # the first is the quote
    blanks = r"[ \t\n]*"  # the parser takes a carriage return for the start of a value
    item_notation = entries.GEMMA
    key_notation = entries.BARE_KEY

    def string(self, shape: String) -> Address:
        asm = self.asm
        if shape == String():
            text = bare_text.without(self.avoided)
        elif large := bare_text.of_large_pattern(shape, self.avoided):
            text = large
        else:
            text = bare_text.matching(self.writable_strings(shape), bare_text.ANY_TEXT)
        return self.quote(asm.call(asm.link(text), self.quote(asm.done)))

    def unnamed_key(self, shape: String) -> Address:
        return self.asm.link(bare_text.matching(self.writable_keys(shape), _KEY))

    def named_key(self, name: str, then: Address) -> Address:
        if not re.fullmatch(r"[^\s}](.*\S)?", name) or re.search(END_OF_KEY, name):
            reason = f'has the key "{excerpt(name)}", which Gemma cannot write. Rename it.'
            raise RefusalError(Problem("unsupported", reason, ""))
        return self.syntax(name.encode(), then)

    def quote(self, then: Address) -> Address:
        return self.asm.literal(op.MARKUP, self.markers[0].encode(), then)

    def contents(self, literal: str) -> bytes:
        text: str = json.loads(literal)
        return text.encode()


class _FunctionGemmaWriter(_GemmaWriter):
    markers = ("<escape>", "<end_function_call>")
    blanks = r"[ \n]*"
    item_notation = entries.FUNCTION_GEMMA


STYLES = {"gemma": _GemmaWriter, "function_gemma": _FunctionGemmaWriter}
