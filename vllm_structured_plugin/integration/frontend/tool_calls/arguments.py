"""Turns a call's arguments into JSON as they come, from JSON or the notation of Python or Gemma.

The tag has checked the syntax already, so there is nothing to guess or repair here.
"""

from __future__ import annotations

import json
import re

from vllm_structured_plugin.compiler.emit.arguments import gemma_arguments, python_arguments

# A word is only known to be whole once what follows it has come.
_WORD = r"(?P<word>[-+.\w]++)(?=\s*[],})])"
_PYTHON = re.compile(
    rf"""\s*+(?:(?P<quote>["'])|(?P<key>{python_arguments.KEY})=|{_WORD}|[][{{}},:)])"""
)
_GEMMA_KEY = re.compile(rf"\s*+(?:}}|(?P<key>.+?)\s*{gemma_arguments.END_OF_KEY})")
_ESCAPED_TEXT = {quote: re.compile(rf"(?:[^{quote}\\]++|\\.)*+") for quote in "\"'"}
_NOT_AS_IN_JSON = re.compile(r'\\.|["\n\t]')  # with every escape, so that none is split
_IN_JSON = {
    "True": "true",
    "False": "false",
    "None": "null",
    ")": "}",
    ",": ", ",
    ":": ": ",
    "\\'": "'",
    '"': '\\"',
    "\n": "\\n",
    "\t": "\\t",
}


class Arguments:
    def __init__(self, style: str, position: int) -> None:
        """The arguments start at this position of the output."""
        self.position = position
        self.json = ""
        self._brackets: list[str] = []  # those that are open
        self._quote = ""  # of the string that is open
        self._is_before_key = False
        self._is_gemma = style in gemma_arguments.STYLES
        self._lexeme = _PYTHON
        if self._is_gemma:
            quote = re.escape(gemma_arguments.STYLES[style].markers[0])
            self._lexeme = re.compile(rf"\s*+(?:(?P<quote>{quote})|{_WORD}|[][{{}},])")
        elif style in python_arguments.STYLES:
            self._add_syntax("{")

    @property
    def is_whole(self) -> bool:
        return bool(self.json) and not self._brackets

    def read(self, output: str) -> None:
        """Add to `json` as much of the output as is certain."""
        while not self.is_whole:
            start = self.position
            if self._quote:
                self._read_string(output)
            else:
                self._read_lexeme(output)
            if self.position == start:
                return

    def _read_lexeme(self, output: str) -> None:
        pattern = _GEMMA_KEY if self._is_gemma and self._is_before_key else self._lexeme
        found = pattern.match(output, self.position)
        if found is None:
            return
        self.position = found.end()
        self._is_before_key = False
        if found.lastgroup == "quote":
            self._quote = found["quote"]
            self.json += '"'
        elif found.lastgroup == "key":
            self.json += json.dumps(found["key"], ensure_ascii=False) + ": "
        else:
            self._add_syntax(found[0].strip())

    def _add_syntax(self, text: str) -> None:
        self.json += _IN_JSON.get(text, text)
        if text in ("{", "["):
            self._brackets.append(text)
        elif text in ("}", "]", ")"):
            self._brackets.pop()
        self._is_before_key = text in ("{", ",") and self._brackets[-1] == "{"

    def _read_string(self, output: str) -> None:
        start = self.position
        if self._is_gemma:
            end = output.find(self._quote, start)
            if end < 0:  # the last characters may be the start of the quote
                end = max(start, len(output) - len(self._quote))
            self.json += json.dumps(output[start:end], ensure_ascii=False)[1:-1]
        else:
            found = _ESCAPED_TEXT[self._quote].match(output, start)
            assert found is not None, "it matches the empty text"
            end = found.end()
            self.json += _NOT_AS_IN_JSON.sub(lambda part: _IN_JSON.get(part[0], part[0]), found[0])
        self.position = end
        if output.startswith(self._quote, end):
            self.position += len(self._quote)
            self._quote = ""
            self.json += '"'
