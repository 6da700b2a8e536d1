"""Follows a text through a constraint, to the first character that it forbids."""

from __future__ import annotations

import json
import string
from typing import NamedTuple, Protocol, TypeAlias, TypeVar

from vllm_structured_plugin.compiler.regex import charset
from vllm_structured_plugin.libraries.interface import NativeMatcher
from vllm_structured_plugin.program.instructions import WHITESPACE

State = TypeVar("State")

_MAX_CONTINUATIONS = 12  # more are shown as ranges of characters
_MAX_CONTINUATION_LENGTH = 40
_DIGITS = frozenset(string.digits.encode())
_PRINTABLE = frozenset(range(ord("!"), ord("~") + 1))
_ANY_TEXT = "more text"


class Machine(Protocol[State]):
    """Reads bytes. A program's `Interpreter` is one, and a `LibraryMachine` is another."""

    @property
    def start(self) -> State: ...

    def step(self, state: State, byte: int) -> State:
        """Return a state that is falsy if the byte is forbidden."""

    def next_bytes(self, state: State) -> set[int]: ...

    def is_complete(self, state: State) -> bool: ...


class Mismatch(NamedTuple):
    """The fields are public: they are the keys of "text" in the JSON report."""

    offset: int  # in characters
    line: int
    column: int
    found: str | None  # None at the end of the text
    expected: list[str]


_Path: TypeAlias = tuple[int, ...]


class LibraryMachine:
    """A grammar library's matcher, on a vocabulary whose first tokens are the 256 bytes.

    A matcher is in one place at a time. So a state is the bytes that lead to it, and the matcher
    is moved there when it is asked about.
    """

    start: _Path = (-1,)  # a placeholder, since the empty path is falsy and means "forbidden"

    def __init__(self, matcher: NativeMatcher) -> None:
        self._matcher = matcher
        self._path = self.start

    def step(self, state: _Path, byte: int) -> _Path:
        self._go_to(state)
        if not self._matcher.consume(byte):
            return ()
        self._path = (*state, byte)
        return self._path

    def next_bytes(self, state: _Path) -> set[int]:
        return {byte for byte in range(256) if self.step(state, byte)}

    def is_complete(self, state: _Path) -> bool:
        self._go_to(state)
        return self._matcher.is_complete()

    def _go_to(self, state: _Path) -> None:
        while self._path != state[: len(self._path)]:
            self._matcher.rollback(1)
            self._path = self._path[:-1]
        for byte in state[len(self._path) :]:
            self._matcher.consume(byte)
        self._path = state


def first_mismatch(machine: Machine[State], text: str) -> Mismatch | None:
    """Return None if the text is a whole, valid output."""
    state = machine.start
    for offset, character in enumerate(text):
        next_state = _after(machine, state, character)
        if next_state is None:
            return _mismatch(text[:offset], character, _expected(machine, state))
        state = next_state
    if machine.is_complete(state):
        return None
    return _mismatch(text, None, _expected(machine, state))


def _after(machine: Machine[State], state: State, character: str) -> State | None:
    for byte in character.encode(errors="surrogatepass"):
        state = machine.step(state, byte)
        if not state:
            return None
    return state


def _mismatch(allowed_text: str, found: str | None, expected: list[str]) -> Mismatch:
    lines = allowed_text.split("\n")
    return Mismatch(
        offset=len(allowed_text),
        line=len(lines),
        column=len(lines[-1]) + 1,
        found=found,
        expected=expected,
    )


def _expected(machine: Machine[State], state: State) -> list[str]:
    """Describe what may come next."""
    allowed = {byte for byte in machine.next_bytes(state) if machine.step(state, byte)}
    whitespace = allowed & set(WHITESPACE.encode())
    others = allowed - whitespace
    if len(others) > _MAX_CONTINUATIONS or others.issuperset(_DIGITS):
        expected = _as_ranges(others)
    else:
        expected = [_quoted(_continuation(machine, state, byte)) for byte in sorted(others)]
    if whitespace and _ANY_TEXT not in expected:
        expected.append("white space")
    if machine.is_complete(state):
        expected.append("the end")
    return expected


def _as_ranges(allowed: set[int]) -> list[str]:
    if allowed.issuperset(_PRINTABLE):
        return [_ANY_TEXT]
    ranges = charset.merge((byte, byte) for byte in allowed & _PRINTABLE)
    shown = [chr(low) if low == high else f"{chr(low)}-{chr(high)}" for low, high in ranges]
    expected = [f"one of {' '.join(shown)}"]
    if not bytes(allowed).isascii():
        expected.append("a non-ASCII character")
    return expected


def _continuation(machine: Machine[State], state: State, byte: int) -> bytes:
    """Return the byte, and those that must follow it."""
    text = bytes([byte])
    state = machine.step(state, byte)
    while len(text) < _MAX_CONTINUATION_LENGTH and not machine.is_complete(state):
        next_bytes = machine.next_bytes(state)
        if len(next_bytes) != 1:
            break
        (forced,) = next_bytes
        text += bytes([forced])
        state = machine.step(state, forced)
    return text


def _quoted(text: bytes) -> str:
    shown = text.decode(errors="replace")
    return f"`{shown}`" if shown.isprintable() else json.dumps(shown)
