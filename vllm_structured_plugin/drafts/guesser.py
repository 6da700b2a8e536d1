"""Gives nodes their first guesses: the text that the grammar forces, and then makes likely."""

from __future__ import annotations

from vllm_structured_plugin.device.drafting.records import NO_GUESS
from vllm_structured_plugin.drafts.automaton import DraftAutomaton, Node
from vllm_structured_plugin.drafts.splitting import Splitter
from vllm_structured_plugin.runtime.table import Table

_MAX_TEXT_LENGTH = 32  # in bytes; the node where it is cut is guessed for later
_FUEL_PER_SPLIT = 8000  # a call of the tokenizer


class Guesser:
    def __init__(self, table: Table, automaton: DraftAutomaton, splitter: Splitter) -> None:
        self._table = table
        self._automaton = automaton
        self._splitter = splitter

    def guess(self, start: Node) -> None:
        """Set the guess of this node, and of those along its likely text that have none."""
        automaton = self._automaton
        text, path = self._likely_text(start)
        if not text:
            table = self._table
            may_stop = table.is_complete(start.state) and not table.is_finished(start.state)
            automaton.set_guess(table.vocabulary.eos if may_stop else NO_GUESS, [start])
            return

        # Offsets are in the text, so those of the prefix are below zero.
        prefix = start.token_prefix
        automaton.walker.spend(_FUEL_PER_SPLIT)
        tokens = self._splitter.tokens_of(prefix + text)
        if len(text) >= _MAX_TEXT_LENGTH and len(tokens) > 1:
            tokens.pop()  # what follows might have been a part of it
        first = -len(prefix)
        for token in tokens:
            piece = self._table.vocabulary.pieces[token]
            end = first + len(piece)
            for offset in range(max(first, 0), end):
                if not path[offset].is_guessed:
                    self._guess_within(token, piece, offset - first, path[offset : end + 1])
            first = end
        if not start.is_guessed:
            self._guess_start_of(text, path)

    def _guess_within(self, token: int, piece: bytes, done: int, path: list[Node]) -> None:
        """The model may split the text otherwise, so a node within a token needs a guess too."""
        path[0].token_prefix = piece[:done]
        if done:
            self._guess_start_of(piece[done:], path)
        else:
            self._automaton.set_guess(token, path)

    def _guess_start_of(self, text: bytes, path: list[Node]) -> None:
        token, length = self._table.trie.longest_token(text) or (NO_GUESS, 0)
        self._automaton.set_guess(token, path[: length + 1])

    def _likely_text(self, start: Node) -> tuple[bytes, list[Node]]:
        """Return the text up to the next free value, and the nodes before and after each byte."""
        text = b""
        path = [start]
        while len(text) < _MAX_TEXT_LENGTH:
            node = path[-1]
            byte = node.first.byte
            if byte is None or (text and enters_value(path[-2], node)):
                break
            more = self._automaton.gap_before(node, byte) + bytes([byte])
            onward = self._automaton.path(node, more)
            if onward is None:
                break
            text += more
            path += onward[1:]
        return text, path


def enters_value(before: Node, node: Node) -> bool:
    """Return whether the model's own bytes are likely to come here, and to end the token."""
    enters_text = node.first.classes.is_text and not before.first.classes.is_text
    return node.is_in_value or (enters_text and not node.first.is_syntax)
