"""The text that the grammar forces from a state, and then what it makes likely."""

from __future__ import annotations

from typing import NamedTuple

from vllm_structured_plugin.drafts.spacing import BLANKS, Spacing
from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.table.ids import DEAD, StateId
from vllm_structured_plugin.table.kernels.arena import INCOMPLETE
from vllm_structured_plugin.table.table import ByteRange, Table

QUOTE = ord('"')
_COMMA = ord(",")
_CLOSING_BRACE = ord("}")
_LONGEST_TEXT = 96  # in bytes; the place where it is cut gets a forecast of its own
_MOST_GUESSABLE_BYTES = 16  # data with more first bytes than this is not guessed at


class Outlook(NamedTuple):
    byte: int | None  # the likeliest next one that is not white space
    is_syntax: bool
    is_open: bool  # whether the model has data or free text to choose here


class Forecaster:
    """Valid until the table is cleared."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._outlooks: dict[StateId, Outlook] = {}

    def text(self, state: StateId, spacing: Spacing) -> tuple[bytes, bool]:
        """The text up to the next free value, and whether it had to be cut short of it."""
        table = self._table
        text = bytearray()
        while len(text) < _LONGEST_TEXT:
            byte, is_syntax, is_open = self.outlook(state)
            closes_empty_string = is_open and byte == QUOTE and text.endswith(b'"')
            if byte is None or closes_empty_string:
                return bytes(text), False
            for blank in spacing.before(byte):
                spaced = table.step(state, blank)
                if spaced == DEAD or table.step(spaced, byte) == DEAD:
                    break
                state = spaced
                spacing = spacing.after(blank, is_syntax=True)
                text.append(blank)
            state = table.step(state, byte)
            spacing = spacing.after(byte, is_syntax=is_syntax)
            text.append(byte)
        return bytes(text), True

    def outlook(self, state: StateId) -> Outlook:
        if state not in self._outlooks:
            self._outlooks[state] = self._look(state)
        return self._outlooks[state]

    def _look(self, state: StateId) -> Outlook:
        if state == DEAD:
            return Outlook(None, False, False)
        syntax: list[int] = []
        markup: list[int] = []
        data: list[ByteRange] = []
        # A program is written backwards, so the key that is declared first has the last address.
        for byte_range in sorted(self._table.byte_ranges(state), reverse=True):
            if byte_range.role == op.MARKUP:
                markup.append(byte_range.low)
            elif byte_range.role != op.SYNTAX:
                data.append(byte_range)
            elif byte_range.low not in BLANKS:
                syntax.append(byte_range.low)
        data_bytes = sum(byte_range.high - byte_range.low + 1 for byte_range in data)
        is_open = data_bytes > 1 or len(set(markup)) > 1

        if self._table.status(state) != INCOMPLETE:
            return Outlook(None, False, is_open)
        if syntax:
            return Outlook(self._likeliest_syntax(state, syntax), True, is_open)
        if markup:
            return Outlook(markup[0], False, is_open)
        if 0 < data_bytes <= _MOST_GUESSABLE_BYTES:
            return Outlook(max(byte_range.low for byte_range in data), False, is_open)
        return Outlook(None, False, is_open)

    def _likeliest_syntax(self, state: StateId, options: list[int]) -> int:
        if _COMMA in options:
            is_done = _CLOSING_BRACE in options and not self._names_another_key(state)
            return _CLOSING_BRACE if is_done else _COMMA
        return next((byte for byte in options if byte != QUOTE), QUOTE)

    def _names_another_key(self, state: StateId) -> bool:
        in_key = self._table.step(self._table.step(state, _COMMA), QUOTE)
        if in_key == DEAD:
            return False
        return any(
            byte_range.role == op.SYNTAX and byte_range.low != QUOTE
            for byte_range in self._table.byte_ranges(in_key)
        )
