"""The set of entries that one scope has had so far."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from vllm_structured_plugin.program import entries
from vllm_structured_plugin.program.entries import WHOLE, Label, Lexeme, Position

_BETWEEN_LEXEMES: Lexeme = (b"", WHOLE)
_ALL = -1
_MAX_DEAD_ENDS = 2**14


class Entry(NamedTuple):
    value: bytes
    lexemes: list[bytes]
    labels: frozenset[Label]

    @staticmethod
    def of(notation: int, text: bytes) -> Entry:
        lexemes = entries.whole_lexemes(notation, text)
        labels = []
        position = None
        for lexeme in lexemes:
            label, position = entries.label_of(lexeme, position)
            if label:
                labels.append(label)
        return Entry(entries.value_of(lexemes), lexemes, frozenset(labels))


class _Prefix(NamedTuple):
    """The start of an open entry, which earlier entries share."""

    lexeme_count: int
    position: Position
    alike: int  # a bit for each earlier entry that has all its labels


_EMPTY_PREFIX = _Prefix(0, None, _ALL)


class _Store:
    """Holds entries, each known by its ordinal."""

    def __init__(self) -> None:
        self.ordinals: dict[bytes, int] = {}  # by value
        self.lexemes: list[bytes] = []  # sorted, each once
        self.first_holder: dict[bytes, int] = {}  # of each lexeme
        self.holders: dict[Label, int] = {}  # a bit for each
        # Starts of entries that are used up, each with the entries that it takes to make it so:
        # how many of these, and the values of any that were not stored yet.
        self.dead_ends: dict[Hashable, tuple[int, tuple[bytes, ...]]] = {}
        self.witnesses: dict[Hashable, tuple[bytes, bool]] = {}  # for the uniqueness filter
        self._entries: list[Entry] = []

    def append(self, entry: Entry) -> None:
        ordinal = self.ordinals[entry.value] = len(self._entries)
        self._entries.append(entry)
        for lexeme in entry.lexemes:
            if lexeme not in self.first_holder:
                self.first_holder[lexeme] = ordinal
                insort(self.lexemes, lexeme)
        for label in entry.labels:
            self.holders[label] = self.holders.get(label, 0) | 1 << ordinal

    def cut_to(self, count: int) -> None:
        while len(self._entries) > count:
            self.dead_ends.clear()
            entry = self._entries.pop()
            ordinal = self.ordinals.pop(entry.value)
            for lexeme in entry.lexemes:
                if self.first_holder.get(lexeme) == ordinal:
                    del self.first_holder[lexeme]
                    del self.lexemes[bisect_left(self.lexemes, lexeme)]
            for label in entry.labels:
                self.holders[label] ^= 1 << ordinal


class Seen:
    """A persistent set, so a draft or a search may extend it in any way, and a rollback is free.

    To copy it for each entry would take quadratic time. So all versions share the entries that
    `settled` has stored, and each knows how many of those are its own.
    """

    __slots__ = ("_count", "_prefixes", "_store", "longest", "max_lexemes", "recent")

    def __init__(self, store: _Store, count: int, max_lexemes: int, longest: int) -> None:
        self._store = store
        self._count = count
        self.recent: tuple[Entry, ...] = ()  # not stored yet
        self.max_lexemes = max_lexemes  # in one entry; 0 if there is none
        self.longest = longest  # of the lexemes
        # Ever longer starts of the latest text, so that a long entry is not read anew at each byte.
        self._prefixes: list[tuple[bytes, _Prefix]] = []

    def holds(self, value: bytes) -> bool:
        if self._store.ordinals.get(value, self._count) < self._count:
            return True
        return bool(self.recent) and any(entry.value == value for entry in self.recent)

    @property
    def witnesses(self) -> dict[Hashable, tuple[bytes, bool]]:
        """All versions share these, so each must check one before it relies on it."""
        return self._store.witnesses

    def is_dead_end(self, start: Hashable) -> bool:
        """Return whether that start of an entry is known to be used up, as it then stays."""
        found = self._store.dead_ends.get(start)
        return found is not None and found[0] <= self._count and all(map(self.holds, found[1]))

    def note_dead_end(self, start: Hashable) -> None:
        dead_ends = self._store.dead_ends
        if self._count:  # else the store is the one that all new scopes share
            if len(dead_ends) >= _MAX_DEAD_ENDS:
                dead_ends.clear()
            dead_ends[start] = self._count, tuple(entry.value for entry in self.recent)

    def adding(self, entry: Entry) -> Seen:
        max_lexemes = max(self.max_lexemes, len(entry.lexemes))
        longest = max(self.longest, *map(len, entry.lexemes), 0)
        grown = Seen(self._store, self._count, max_lexemes, longest)
        grown.recent = (*self.recent, entry)
        return grown

    def settled(self) -> Seen:
        """Store all entries. Versions that went another way must not be used again."""
        store = self._store if self._count else _Store()  # every new scope starts from one object
        store.cut_to(self._count)
        for entry in self.recent:
            if entry.value not in store.ordinals:
                store.append(entry)
        return Seen(store, len(store.ordinals), self.max_lexemes, self.longest)

    def collision(self, notation: int, text: bytes) -> Lexeme | None:
        """Return the last lexeme of an open entry, or None if it is new however it goes on."""
        if self.max_lexemes == 0:
            return None
        prefixes = self._prefixes
        while prefixes and not text.startswith(prefixes[-1][0]):
            prefixes.pop()
        start, prefix = prefixes[-1] if prefixes else (b"", _EMPTY_PREFIX)
        length = entries.last_break(notation, text, len(start))
        if length > len(start):
            found = self._read_on(prefix, notation, text[len(start) : length])
            if found is None:
                return None
            prefix, _ = found
            prefixes.append((text[:length], prefix))
        found = self._read_on(prefix, notation, text[length:])
        return found[1] if found else None

    def first_from(self, lowest: bytes) -> bytes | None:
        """Return the first lexeme, in the order of bytes, that is not below this one."""
        lexemes = self._store.lexemes
        index = bisect_left(lexemes, lowest)
        while index < len(lexemes) and self._store.first_holder[lexemes[index]] >= self._count:
            index += 1
        first = lexemes[index] if index < len(lexemes) else None
        for entry in self.recent:
            for lexeme in entry.lexemes:
                if lexeme >= lowest and (first is None or lexeme < first):
                    first = lexeme
        return first

    def bytes_after(self, start: bytes) -> Iterator[int]:
        """Yield the bytes with which some lexeme goes on from this start."""
        byte = 0
        while byte <= 0xFF:
            lexeme = self.first_from(start + bytes([byte]))
            if lexeme is None or not lexeme.startswith(start):
                return
            yield lexeme[len(start)]
            byte = lexeme[len(start)] + 1

    def _read_on(
        self, prefix: _Prefix, notation: int, text: bytes
    ) -> tuple[_Prefix, Lexeme] | None:
        count, position, alike = prefix
        last = _BETWEEN_LEXEMES
        for last in entries.lexemes(notation, text):
            spelling, known = last
            count += 1
            nearest = self.first_from(spelling)
            if count > self.max_lexemes or nearest is None or not nearest.startswith(spelling):
                return None
            if known == WHOLE:
                label, position = entries.label_of(spelling, position)
                if label:
                    alike &= self._holders(label)
                if nearest != spelling or not alike:
                    return None
        return _Prefix(count, position, alike), last

    def _holders(self, label: Label) -> int:
        holders = self._store.holders.get(label, 0) & (1 << self._count) - 1
        for ordinal, entry in enumerate(self.recent, self._count):
            holders |= (label in entry.labels) << ordinal
        return holders


NOTHING_SEEN = Seen(_Store(), count=0, max_lexemes=0, longest=0)
