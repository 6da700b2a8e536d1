"""Follows a text through a constraint, to the first character that it forbids."""

from __future__ import annotations

import json
from typing import Any, NamedTuple, Protocol

from vllm_structured_plugin.engines.matcher import Matcher
from vllm_structured_plugin.program.instructions import WHITESPACE
from vllm_structured_plugin.regular import charset

_MOST_LISTED, _LONGEST_SHOWN = 12, 40


class Machine(Protocol):
    start: Any

    def step(self, state: Any, byte: int) -> Any:
        """Falsy if the byte is forbidden."""

    def next_bytes(self, state: Any) -> set[int]: ...
    def is_complete(self, state: Any) -> bool: ...


class Stop(NamedTuple):
    offset: int  # in characters
    line: int
    column: int
    found: str | None  # None at the end of the text
    expected: list[str]


class EngineMachine:
    """A matcher on a vocabulary that begins with the bytes. A state is the path to it."""

    start: tuple[int, ...] = (-1,)

    def __init__(self, matcher: Matcher) -> None:
        self._matcher = matcher
        self._path = self.start

    def step(self, state: tuple[int, ...], byte: int) -> tuple[int, ...]:
        self._go_to(state)
        if not self._matcher.consume(byte):
            return ()
        self._path = (*state, byte)
        return self._path

    def next_bytes(self, state: tuple[int, ...]) -> set[int]:
        return {byte for byte in range(256) if self.step(state, byte)}

    def is_complete(self, state: tuple[int, ...]) -> bool:
        self._go_to(state)
        return self._matcher.is_complete()

    def _go_to(self, state: tuple[int, ...]) -> None:
        while self._path != state[: len(self._path)]:
            self._matcher.rollback(1)
            self._path = self._path[:-1]
        for byte in state[len(self._path) :]:
            self._matcher.consume(byte)
        self._path = state


def first_stop(machine: Machine, text: str) -> Stop | None:
    state, offset = machine.start, 0
    for character in text:
        onward = state
        for byte in character.encode(errors="surrogatepass"):
            onward = onward and machine.step(onward, byte)
        if not onward:
            break
        state, offset = onward, offset + 1
    if offset == len(text) and machine.is_complete(state):
        return None
    lines = text[:offset].split("\n")
    found = text[offset : offset + 1] or None
    return Stop(offset, len(lines), len(lines[-1]) + 1, found, _expected(machine, state))


def _expected(machine: Machine, state: Any) -> list[str]:
    allowed = machine.next_bytes(state)
    blanks = allowed & set(WHITESPACE.encode())
    visible = sorted(allowed - blanks)
    if len(visible) <= _MOST_LISTED and not set(b"0123456789") <= allowed:
        expected = [_quoted(_forced(machine, state, byte)) for byte in visible]
    else:
        spans = charset.merge((byte, byte) for byte in visible if 32 < byte < 127)
        shown = [chr(low) if low == high else f"{chr(low)}-{chr(high)}" for low, high in spans]
        expected = ["more text"] if spans == ((33, 126),) else [f"one of {' '.join(shown)}"]
        expected += ["a non-ASCII character"] * (visible[-1] > 127 and spans != ((33, 126),))
    expected += ["white space"] * bool(blanks and "more text" not in expected)
    return expected + ["the end"] * machine.is_complete(state)


def _forced(machine: Machine, state: Any, byte: int) -> bytes:
    """The byte, and those that must follow it."""
    text, state = bytes([byte]), machine.step(state, byte)
    while len(text) < _LONGEST_SHOWN and not machine.is_complete(state):
        first, *others = machine.next_bytes(state) or (None,)
        if first is None or others:
            break
        text, state = text + bytes([first]), machine.step(state, first)
    return text


def _quoted(text: bytes) -> str:
    shown = text.decode(errors="replace")
    return f"`{shown}`" if shown.isprintable() else json.dumps(shown)
