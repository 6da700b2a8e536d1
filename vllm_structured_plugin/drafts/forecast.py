"""The text that the grammar forces from a state, and then what it makes likely."""

from __future__ import annotations

from typing import NamedTuple

from vllm_structured_plugin.drafts.spacing import Spacing
from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.table.kernels import arena as at
from vllm_structured_plugin.table.table import Table

_BLANKS = op.WHITESPACE.encode()
_LONGEST = 96  # bytes
QUOTE, _COMMA, _BRACE = b'",}'


class Outlook(NamedTuple):
    byte: int | None  # the likeliest next one that is not white space
    is_syntax: bool
    is_open: bool  # whether the model has data or free text to choose here


class Forecaster:
    """Valid until the table is emptied."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._outlooks: dict[int, Outlook] = {}

    def text(self, state: int, spacing: Spacing) -> tuple[bytes, bool]:
        """The text up to the next free value, and whether it had to be cut short of it."""
        table, text = self._table, bytearray()
        while len(text) < _LONGEST:
            byte, is_syntax, is_open = self.outlook(state)
            if byte is None or (text and is_open and byte == QUOTE and text[-1] == QUOTE):
                return bytes(text), False
            for blank in spacing.before(byte):
                spaced = table.step(state, blank)
                if spaced == at.DEAD or table.step(spaced, byte) == at.DEAD:
                    break
                state, spacing = spaced, spacing.after(blank, is_syntax=True)
                text.append(blank)
            state, spacing = table.step(state, byte), spacing.after(byte, is_syntax=is_syntax)
            text.append(byte)
        return bytes(text), True

    def outlook(self, state: int) -> Outlook:
        if state not in self._outlooks:
            self._outlooks[state] = self._look(state)
        return self._outlooks[state]

    def _look(self, state: int) -> Outlook:
        readers = sorted(self._table.byte_ranges(state), reverse=True)  # as declared: see `members`
        data = [(low, high) for _, role, low, high in readers if role not in (op.SYNTAX, op.MARKUP)]
        syntax = [low for _, role, low, _ in readers if role == op.SYNTAX and low not in _BLANKS]
        markup = [low for _, role, low, _ in readers if role == op.MARKUP]
        is_open = len(data) > 1 or any(low < high for low, high in data) or len({*markup}) > 1
        if self._table.status(state) != at.INCOMPLETE:
            return Outlook(None, False, is_open)
        if _COMMA in syntax and _BRACE in syntax:
            return Outlook(_COMMA if self._names_another_key(state) else _BRACE, True, is_open)
        if syntax:
            named = [byte for byte in syntax if byte != QUOTE]
            return Outlook(_COMMA if _COMMA in syntax else (named or syntax)[0], True, is_open)
        if markup:
            return Outlook(markup[0], False, is_open)
        if data and sum(high - low + 1 for low, high in data) <= 16:
            return Outlook(max(low for low, _ in data), False, is_open)
        return Outlook(None, False, is_open)

    def _names_another_key(self, state: int) -> bool:
        key = self._table.step(self._table.step(state, _COMMA), QUOTE)
        readers = self._table.byte_ranges(key) if key != at.DEAD else ()
        return any(role == op.SYNTAX and low != QUOTE for _, role, low, _ in readers)
