"""Writes to a terminal, whatever its encoding and whatever a client has put in the text."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

_Item = TypeVar("_Item")

# The exit statuses, which are public.
PASSED = 0
FAILED = 1
WRONG_ARGUMENTS = 2  # as argparse has it


def printable(text: str) -> str:
    """Escape what could end a line or control a terminal, since a client chooses the names."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def print_lines(lines: Iterable[str]) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    text = "\n".join(map(printable, lines))
    print(text.encode(encoding, errors="backslashreplace").decode(encoding))


def wrong_arguments(command: str, message: str) -> int:
    print(f"vllm-structured {command}: {printable(message)}", file=sys.stderr)
    return WRONG_ARGUMENTS


def with_progress(items: Iterable[_Item], title: str) -> Iterable[_Item]:
    """A bar appears after a second, and only on a terminal."""
    return tqdm(items, title, delay=1, disable=None, leave=False)
