"""Turn triggers and excluded strings into code for the free text of a structural tag.

The text runs until a trigger, never holds an excluded string, and may end anywhere. The code is an
Aho-Corasick automaton: a node is the longest suffix of the text so far that could begin a pattern.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from vllm_structured_plugin.common.meter import spend
from vllm_structured_plugin.compiler.regex import charset
from vllm_structured_plugin.compiler.regex.automata import Automaton
from vllm_structured_plugin.compiler.regex.charset import CharSet
from vllm_structured_plugin.compiler.regex.graph import explore
from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.program.assembler import Assembler, Range
from vllm_structured_plugin.program.instructions import Address

_Symbol = TypeVar("_Symbol")  # a byte or a character

_LAST_BYTE = 255


@dataclass(eq=False)
class Node(Generic[_Symbol]):
    children: dict[_Symbol, Node[_Symbol]] = field(default_factory=dict)  # in the patterns' trie
    moves: dict[_Symbol, Node[_Symbol]] = field(default_factory=dict)  # the rest lead to the root
    matches: list[Sequence[_Symbol]] = field(default_factory=list)  # the patterns that end here


def write(
    asm: Assembler,
    role: int,
    triggers: Mapping[bytes, Address],
    excludes: Collection[bytes],
    then: Address,
) -> Address:
    """Write free text that goes on at a trigger's address after it, or at `then` if it ends."""
    patterns = [*triggers, *excludes]
    nodes = aho_corasick(patterns)
    addresses = {}
    for node in nodes:
        if node.matches:  # if those are all excluded strings, this fails
            addresses[node] = asm.fork(triggers.get(bytes(text), asm.fail) for text in node.matches)
        else:
            addresses[node] = asm.label()

    root = nodes[0]
    for node in nodes:
        if node.matches:
            continue
        targets = {byte: addresses[node.moves[byte]] for byte in sorted(node.moves)}
        entry = asm.read(role, _ranges(targets, default=addresses[root], fail=asm.fail))
        if node is root and all(pattern[0] in op.OPENERS for pattern in patterns):
            entry = asm.shortcut(op.IN_TEXT, entry, margin=0, max_length=op.UNLIMITED)
        asm.bind(addresses[node], asm.fork((entry, then)))
    return addresses[root]


def without(excludes: Iterable[str]) -> Automaton:
    """Return a DFA over characters for the texts that hold none of the excluded strings."""
    root, *_ = aho_corasick(excludes)

    def successors(node: Node[str]) -> Iterator[tuple[CharSet, Node[str]]]:
        return ((chars, target) for chars, target in edges(node, root) if not target.matches)

    return explore(root, successors, accepts=lambda node: True)


def edges(node: Node[str], root: Node[str]) -> Iterator[tuple[CharSet, Node[str]]]:
    """Yield the node that each character leads to."""
    yield charset.invert(charset.of("".join(node.moves))), root
    for character, target in node.moves.items():
        yield charset.of(character), target


def after(root: Node[str], pattern: str) -> Node[str] | None:
    """Return the node at the end of a pattern, or None if another pattern matches earlier."""
    node = root
    for character in pattern:
        if node.matches:
            return None
        node = node.children[character]
    return node


def aho_corasick(patterns: Iterable[Sequence[_Symbol]]) -> list[Node[_Symbol]]:
    """Return the reachable nodes, with the root first. A node with a match has no moves."""
    root = _trie(patterns)
    nodes = [root]
    fallbacks = {root: Node[_Symbol]()}  # the node of the longest proper suffix of the same text
    for node in nodes:  # breadth first: the list grows as it is read
        fallback = fallbacks[node]
        node.matches += fallback.matches
        if not node.matches:
            node.moves = fallback.moves | node.children
            for symbol, child in node.children.items():
                fallbacks[child] = fallback.moves.get(symbol, root)
                nodes.append(child)
        spend(len(node.moves) + len(node.matches))
    return nodes


def _trie(patterns: Iterable[Sequence[_Symbol]]) -> Node[_Symbol]:
    root = Node[_Symbol]()
    for pattern in dict.fromkeys(patterns):
        spend(len(pattern))
        node = root
        for symbol in pattern:
            if symbol not in node.children:
                node.children[symbol] = Node()
            node = node.children[symbol]
        node.matches.append(pattern)
    return root


def _ranges(targets: Mapping[int, Address], *, default: Address, fail: Address) -> list[Range]:
    """Return ranges for the bytes that do not fail. Those not in sorted `targets` go to default."""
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
