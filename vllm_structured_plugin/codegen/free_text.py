"""Turns triggers and excluded strings into code for the free text of a structural tag.

The text runs until a trigger, never holds an excluded string, and may end anywhere. The code is an
Aho-Corasick automaton: a node is the longest end of the text so far that could begin a pattern.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

from vllm_structured_plugin.meter import spend
from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.program.assembler import Assembler, Range
from vllm_structured_plugin.program.instructions import Address

_LAST_BYTE = 255
# Work that writes no instruction is metered too: this much of it counts as one unit.
_PREFIX_BYTES_PER_UNIT = 64
_COMPARISONS_PER_UNIT = 8


def write(
    asm: Assembler,
    role: int,
    triggers: Mapping[bytes, Address],
    excludes: Collection[bytes],
    then: Address,
) -> Address:
    """`triggers` says where to go on after each. Where the text ends without one, `then` does."""
    patterns = [*triggers, *excludes]
    spend(sum(len(pattern) ** 2 for pattern in patterns) // _PREFIX_BYTES_PER_UNIT)
    prefixes = {pattern[:length] for pattern in patterns for length in range(len(pattern))}
    alphabet = sorted({byte for pattern in patterns for byte in pattern})
    root = asm.label()
    labels = {b"": root}
    nodes = [b""]  # grows as new ones are reached

    def target(text: bytes) -> Address:
        """Where to go on once the output ends with this text."""
        spend(1 + (len(patterns) + len(text)) // _COMPARISONS_PER_UNIT)
        triggered = [entry for trigger, entry in triggers.items() if text.endswith(trigger)]
        if triggered:
            return asm.fork(triggered)
        if any(map(text.endswith, excludes)):
            return asm.fail
        node = text
        while node and node not in prefixes:
            node = node[1:]
        if node not in labels:
            labels[node] = asm.label()
            nodes.append(node)
        return labels[node]

    for node in nodes:
        targets = {byte: target(node + bytes([byte])) for byte in alphabet}
        entry = asm.read(role, _ranges(targets, default=root, fail=asm.fail))
        if node == b"" and all(pattern[0] in op.OPENERS for pattern in patterns):
            entry = asm.shortcut(op.IN_TEXT, entry, margin=0, longest=op.UNLIMITED)
        asm.bind(labels[node], asm.fork((entry, then)))
    return root


def _ranges(targets: Mapping[int, Address], *, default: Address, fail: Address) -> list[Range]:
    """For all bytes but those that fail. `targets` is in order, and the rest go to `default`."""
    ranges = []
    low = 0
    for byte, target in targets.items():
        if target == default:
            continue
        if low < byte:
            ranges.append(Range(low, byte - 1, default))
        if target != fail:
            ranges.append(Range(byte, byte, target))
        low = byte + 1
    if low <= _LAST_BYTE:
        ranges.append(Range(low, _LAST_BYTE, default))
    return ranges
