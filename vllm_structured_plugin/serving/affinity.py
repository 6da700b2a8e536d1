"""Finds the compile process that has seen most of a job's tools, and so has them cached.

Parsing a constraint here would cost the server too much. Its text is cut wherever a schema lists
properties instead, and a tool that has not changed gives the same pieces as before.
"""

from __future__ import annotations

from itertools import islice

_CUT_AT = "properties"
_PIECES_OF_A_JOB = 32
_MAX_SAMPLE_LENGTH = 2**16
_PIECES_REMEMBERED = 256 * _PIECES_OF_A_JOB


def pieces_of(text: str) -> frozenset[int]:
    pieces = text[:_MAX_SAMPLE_LENGTH].split(_CUT_AT, _PIECES_OF_A_JOB)
    return frozenset(map(hash, pieces[:_PIECES_OF_A_JOB]))


class History:
    """The pieces of one process's recent jobs."""

    def __init__(self) -> None:
        self._pieces: dict[int, None] = {}  # the oldest first

    def overlap(self, pieces: frozenset[int]) -> int:
        return len(self._pieces.keys() & pieces)

    def add(self, pieces: frozenset[int]) -> None:
        self._pieces.update(dict.fromkeys(pieces))
        if len(self._pieces) > 2 * _PIECES_REMEMBERED:
            self._pieces = dict.fromkeys(islice(self._pieces, _PIECES_REMEMBERED, None))
