"""Free text, which runs until a trigger and never holds an excluded string."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from vllm_structured_plugin.meter import spend
from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.program.assembler import Assembler, Range


def write(
    assembler: Assembler,
    role: int,
    triggers: Mapping[bytes, int],
    excludes: Collection[bytes],
    then: int,
) -> int:
    """Aho-Corasick: a node is the longest end of the text that could begin a pattern."""
    patterns = [*triggers, *excludes]
    spend(sum(len(pattern) ** 2 for pattern in patterns) // 64)
    prefixes = {pattern[:length] for pattern in patterns for length in range(len(pattern))}
    alphabet = sorted({byte for pattern in patterns for byte in pattern})
    labels = {b"": assembler.label()}
    nodes = [b""]

    def target(text: bytes) -> int:
        spend(1 + (len(patterns) + len(text)) // 8)
        if fired := [entry for trigger, entry in triggers.items() if text.endswith(trigger)]:
            return assembler.fork(fired)
        if any(map(text.endswith, excludes)):
            return assembler.fail
        node = next((text[i:] for i in range(len(text)) if text[i:] in prefixes), b"")
        if node not in labels:
            labels[node] = assembler.label()
            nodes.append(node)
        return labels[node]

    for node in nodes:
        ranges: list[Range] = []
        low = 0
        for byte in alphabet:
            if (entry := target(node + bytes([byte]))) != labels[b""]:
                ranges += [(low, byte - 1, labels[b""]), (byte, byte, entry)]
                low = byte + 1
        ranges.append((low, 255, labels[b""]))
        entry = assembler.read(role, [r for r in ranges if r[0] <= r[1] and r[2] != assembler.fail])
        if not node and all(pattern[0] in op.OPENERS for pattern in patterns):
            entry = assembler.emit(op.SHORTCUT, op.IN_TEXT, op.UNLIMITED, entry)
        assembler.bind(labels[node], assembler.fork((entry, then)))
    return labels[b""]
