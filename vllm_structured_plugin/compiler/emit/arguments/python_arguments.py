"""Turn a schema's plan into the program for the keyword arguments of a call in Python.

That is `city='Oslo', days=[1], exact=True`. Models mix both quotes, and JSON's words with Python's.
"""

from __future__ import annotations

import json
import re
from dataclasses import replace

from vllm_structured_plugin.common.constraint import JsonStyle
from vllm_structured_plugin.common.errors import Problem, RefusalError, excerpt
from vllm_structured_plugin.compiler.emit import json_value
from vllm_structured_plugin.compiler.emit.arguments import bare_text
from vllm_structured_plugin.compiler.emit.json_value import Writer, Written
from vllm_structured_plugin.compiler.emit.spelling import Quoting
from vllm_structured_plugin.compiler.schema.plan.forms import Plan
from vllm_structured_plugin.compiler.schema.terms import String, Term
from vllm_structured_plugin.program import entries
from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.program.instructions import Address

# Python would refuse `from=` and `file-path=`, but the front end reads these calls itself.
KEY = r"""[^\s=,:()\[\]{}"']+"""

_QUOTES = "\"'"
_WORDS = {"true": "True", "false": "False", "null": "None"}


def for_plan(plan: Plan, style: JsonStyle, name: str) -> Written:
    # Olmo writes each call on a line of its own.
    style = replace(style, whitespace_pattern=style.whitespace_pattern or " *")
    writer = STYLES[name](plan, style)
    notation = _Keywords(writer)
    options = [writer.members(form, notation) for form in json_value.arguments_of(plan, name)]
    return writer.finish(writer.asm.fork(options))


def _between(quote: str, text: str) -> bytes:
    """Return the text as it stands between these quotes."""
    characters = (
        f"\\{char}" if char == quote else char if char in _QUOTES else _escaped(char)
        for char in text
    )
    return json_value.encode("".join(characters))


def _escaped(char: str) -> str:
    return json.dumps(char, ensure_ascii=char in op.NOT_PLAIN)[1:-1]


class _PythonWriter(Writer):
    item_notation = entries.PYTHON
    key_notation = entries.PYTHON
    raw_controls = ""

    def string(self, shape: String) -> Address:
        shape = self.writable_strings(shape)
        quotings = (Quoting(quote, True, self.raw_controls) for quote in _QUOTES)
        return self.asm.fork(self.asm.link(json_value.scalar(shape, way)) for way in quotings)

    def named_key(self, name: str, then: Address) -> Address:
        texts = (quote.encode() + _between(quote, name) + quote.encode() for quote in _QUOTES)
        return self.asm.one_of(op.SYNTAX, texts, then)

    def literals(self, texts: tuple[str, ...], then: Address) -> Address:
        asm = self.asm
        others = [text for text in texts if not json_value.is_string(text)]
        others += [_WORDS[text] for text in others if text in _WORDS]
        options = [asm.one_of(op.VALUE, map(str.encode, others), then)]
        values = [json.loads(text) for text in texts if json_value.is_string(text)]
        for quote in _QUOTES if values else ():
            contents = (_between(quote, value) for value in values)
            inside = asm.one_of(op.VALUE, contents, self.syntax(quote.encode(), then))
            options.append(self.syntax(quote.encode(), inside))
        return asm.fork(options)


class _Lfm2Writer(_PythonWriter):
    """The model writes line ends within a string as they are."""

    raw_controls = "\n\t"


STYLES = {"python": _PythonWriter, "lfm2_python": _Lfm2Writer}


class _Keywords:
    """This is the `ObjectNotation` of the arguments. Parsers take blanks only after a comma."""

    starts_with_key = True

    def __init__(self, writer: _PythonWriter) -> None:
        self._writer = writer

    def open(self, then: Address) -> Address:
        return then

    def close(self) -> Address:
        return self._writer.asm.done

    def gap(self, then: Address) -> Address:
        return then

    def separator(self, then: Address) -> Address:
        return self._writer.syntax(b",", self._writer.gap(then))

    def marked_separator(self, then: Address) -> Address:
        return self._writer.asm.marked_separator(op.SYNTAX, ord(","), self.separator(then))

    def member(
        self, key: str | String, value: Term, then: Address, reserve: int | None = None
    ) -> Address:
        writer = self._writer
        asm = writer.asm
        after_key = writer.syntax(b"=", writer.value(value, then))
        if isinstance(key, String):
            rule = asm.link(bare_text.matching(writer.writable_keys(key), KEY))
        elif not re.fullmatch(KEY, key):
            reason = f'has the key "{excerpt(key)}", which a call in Python cannot have. Rename it.'
            raise RefusalError(Problem("unsupported", reason, ""))
        elif reserve is None:
            return writer.syntax(key.encode(), after_key)
        else:
            rule = writer.syntax(key.encode(), asm.done)
        return asm.entry(entries.BARE_KEY, rule, after_key, reserve or 0)
