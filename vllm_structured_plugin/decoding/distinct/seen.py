"""The entries that one scope has had."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator
from typing import NamedTuple

from vllm_structured_plugin.program import entries
from vllm_structured_plugin.program.entries import WHOLE, Lexeme

_BETWEEN_LEXEMES: Lexeme = (b"", WHOLE)


class Entry(NamedTuple):
    value: bytes
    lexemes: list[bytes]

    @staticmethod
    def of(notation: int, text: bytes) -> Entry:
        lexemes = entries.whole_lexemes(notation, text)
        return Entry(entries.value_of(lexemes), lexemes)


class Seen:
    """It never changes, so a draft or a search may take it any way, and a rollback is free.

    To copy it for each entry would take quadratic time. So all versions share the entries that
    `settled` has stored, and each knows how many of those are its own. A rollback leaves lexemes
    behind, which only makes an entry seem at risk for longer.
    """

    __slots__ = ("_count", "_lexemes", "_ordinals", "longest", "most_lexemes", "recent")

    def __init__(self) -> None:
        self._ordinals: dict[bytes, int] = {}  # of the stored values
        self._lexemes: list[bytes] = []  # of those, sorted, each once
        self._count = 0
        self.recent: tuple[Entry, ...] = ()  # not stored yet
        self.most_lexemes = 0  # in one entry; 0 if there is none
        self.longest = 0  # of the lexemes

    def holds(self, value: bytes) -> bool:
        if self._ordinals.get(value, self._count) < self._count:
            return True
        return bool(self.recent) and any(entry.value == value for entry in self.recent)

    def adding(self, entry: Entry) -> Seen:
        grown = self._copy()
        grown.recent = (*self.recent, entry)
        grown.most_lexemes = max(self.most_lexemes, len(entry.lexemes))
        grown.longest = max(self.longest, *map(len, entry.lexemes), 0)
        return grown

    def settled(self) -> Seen:
        """The same entries, all stored. Versions that went another way must not be used again."""
        stored = self._copy()
        if self._count == 0:  # every new scope starts from one object
            stored._ordinals = {}
            stored._lexemes = []
        ordinals = stored._ordinals
        known = stored._lexemes
        while len(ordinals) > self._count:
            ordinals.popitem()
        for value, lexemes in self.recent:
            ordinals.setdefault(value, len(ordinals))
            for lexeme in lexemes:
                index = bisect_left(known, lexeme)
                if index == len(known) or known[index] != lexeme:
                    known.insert(index, lexeme)
        stored._count = len(ordinals)
        return stored

    def risk(self, notation: int, text: bytes) -> Lexeme | None:
        """The last lexeme of an open entry. None if the entry differs from these, come what may."""
        left = self.most_lexemes
        if left == 0:
            return None
        last = _BETWEEN_LEXEMES
        for last in entries.lexemes(notation, text):
            spelling, known = last
            nearest = self.first_from(spelling)
            if left == 0 or nearest is None or not nearest.startswith(spelling):
                return None
            if known == WHOLE and nearest != spelling:
                return None
            left -= 1
        return last

    def first_from(self, lowest: bytes) -> bytes | None:
        """The first lexeme, in the order of bytes, that is not below this one."""
        index = bisect_left(self._lexemes, lowest)
        first = self._lexemes[index] if index < len(self._lexemes) else None
        for entry in self.recent:
            for lexeme in entry.lexemes:
                if lexeme >= lowest and (first is None or lexeme < first):
                    first = lexeme
        return first

    def bytes_after(self, start: bytes) -> Iterator[int]:
        """Those with which some lexeme goes on."""
        byte = 0
        while byte <= 0xFF:
            lexeme = self.first_from(start + bytes([byte]))
            if lexeme is None or not lexeme.startswith(start):
                return
            yield lexeme[len(start)]
            byte = lexeme[len(start)] + 1

    def _copy(self) -> Seen:
        """Without the recent entries."""
        copy = Seen()
        copy._ordinals = self._ordinals
        copy._lexemes = self._lexemes
        copy._count = self._count
        copy.most_lexemes = self.most_lexemes
        copy.longest = self.longest
        return copy


NOTHING_SEEN = Seen()
