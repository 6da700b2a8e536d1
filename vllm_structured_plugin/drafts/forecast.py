"""Gives nodes their first guesses: the text that the grammar forces, and then makes likely."""

from __future__ import annotations

from vllm_structured_plugin.device.drafting.records import NO_GUESS
from vllm_structured_plugin.drafts.automaton import DraftAutomaton, Node
from vllm_structured_plugin.drafts.splitting import Splitter
from vllm_structured_plugin.runtime.table import token_trie
from vllm_structured_plugin.runtime.table.kernels.data.arena import COMPLETE
from vllm_structured_plugin.runtime.table.table import Table

_MAX_TEXT_LENGTH = 32  # in bytes; the node where it is cut gets a forecast of its own
_FUEL_PER_SPLIT = 8000  # a call of the tokenizer


class Forecaster:
    def __init__(self, table: Table, nodes: DraftAutomaton, splitter: Splitter) -> None:
        self._table = table
        self._nodes = nodes
        self._splitter = splitter
        self._branches = token_trie.of(table.vocabulary)

    def forecast(self, start: Node) -> None:
        """For this node, and for those along its likely text that have no guess."""
        nodes = self._nodes
        text, path = self._likely_text(start)
        if not text:
            is_complete = self._table.status(start.state) == COMPLETE
            nodes.set_guess(self._table.vocabulary.eos if is_complete else NO_GUESS, [start])
            return

        # Offsets are in the text, so those of the lead are below zero.
        lead = start.lead
        nodes.outlooks.fuel_spent += _FUEL_PER_SPLIT
        tokens = self._splitter.tokens_of(lead + text)
        if len(text) >= _MAX_TEXT_LENGTH and len(tokens) > 1:
            tokens.pop()  # what follows might have been a part of it
        first = -len(lead)
        for token in tokens:
            piece = self._table.vocabulary.pieces[token]
            end = first + len(piece)
            for offset in range(max(first, 0), end):
                if not path[offset].is_forecast:
                    self._guess_within(token, piece, offset - first, path[offset : end + 1])
            first = end
        if not start.is_forecast:
            self._guess_start_of(text, path)

    def _guess_within(self, token: int, piece: bytes, done: int, path: list[Node]) -> None:
        """The model may split the text otherwise, so a node within a token needs a guess too."""
        path[0].lead = piece[:done]
        if done:
            self._guess_start_of(piece[done:], path)
        else:
            self._nodes.set_guess(token, path)

    def _guess_start_of(self, text: bytes, path: list[Node]) -> None:
        token, length = self._branches.longest_token(text) or (NO_GUESS, 0)
        self._nodes.set_guess(token, path[: length + 1])

    def _likely_text(self, start: Node) -> tuple[bytes, list[Node]]:
        """Up to the next free value. Also gives the node before each byte, and after the last."""
        text = b""
        path = [start]
        while len(text) < _MAX_TEXT_LENGTH:
            node = path[-1]
            byte = node.outlook.byte
            if byte is None or (text and enters_value(path[-2], node)):
                break
            more = self._nodes.gap_before(node, byte) + bytes([byte])
            onward = self._nodes.path(node, more)
            if onward is None:
                break
            text += more
            path += onward[1:]
        return text, path


def enters_value(before: Node, node: Node) -> bool:
    """Whether the model's own bytes are likely to come here, and so to end any token so far."""
    enters_text = node.outlook.options.is_text and not before.outlook.options.is_text
    return node.is_in_value or (enters_text and not node.outlook.is_syntax)
