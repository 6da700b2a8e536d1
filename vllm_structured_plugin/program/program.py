"""A compiled program is its code, and the other programs that it imports as rules.

Whatever many constraints have in common is a program of its own: a tool's arguments, the strings
of a format, white space. A process holds each once, however it got there, and the mask table loads
one only when an output first comes to it.
"""

from __future__ import annotations

import hashlib
import zlib
from array import array
from collections.abc import Callable
from dataclasses import dataclass
from threading import Lock
from weakref import WeakValueDictionary

from vllm_structured_plugin.program import instructions as op

_INSTRUCTION_BYTES = op.WIDTH * array("i").itemsize
_RAW = -zlib.MAX_WBITS  # with no checksum, which would take as long as decompressing does
_OVERHEAD_BYTES = 768  # an allowance for the objects around one program's code

_alive: WeakValueDictionary[bytes, Program] = WeakValueDictionary()
_alive_lock = Lock()


@dataclass(frozen=True, eq=False, repr=False, slots=True, weakref_slot=True)
class Program:
    """Make one with `of`, so that equal programs are one object."""

    compressed: bytes  # its code, which is mostly waiting to be needed
    length: int  # in instructions
    entry: int
    imports: tuple[Program, ...]  # by the A of an IMPORT
    identity: bytes  # a hash of all the above
    has_scopes: bool  # whether it or an import has a set or a map whose repeats are forbidden
    named_tokens: frozenset[int]  # those of the TOKEN instructions in it and its imports

    @staticmethod
    def of(code: bytes, entry: int, imports: tuple[Program, ...] = ()) -> Program:
        compressed = zlib.compress(code, zlib.Z_BEST_SPEED, _RAW)
        words = array("i", code)
        opcodes = words[op.OP :: op.WIDTH]
        present = set(opcodes)
        has_scopes = op.END_SCOPE in present or any(rule.has_scopes for rule in imports)
        named = frozenset(token for rule in imports for token in rule.named_tokens)
        if op.TOKEN in present:
            operands = zip(opcodes, words[op.A :: op.WIDTH], strict=True)
            named |= {token for opcode, token in operands if opcode == op.TOKEN}
        return from_compressed(compressed, len(opcodes), entry, has_scopes, named, imports)

    @property
    def code(self) -> bytes:
        """Decompress the instructions, as 32-bit integers. The result is not cached."""
        return zlib.decompress(self.compressed, _RAW, self.length * _INSTRUCTION_BYTES)

    @property
    def fields(self) -> tuple[bytes, int, int, bool, frozenset[int]]:
        """The arguments of `from_compressed`, but for the imports."""
        return self.compressed, self.length, self.entry, self.has_scopes, self.named_tokens

    @property
    def own_bytes(self) -> int:
        return _OVERHEAD_BYTES + len(self.compressed)

    @property
    def size_bytes(self) -> int:
        """Return the memory that it keeps alive, including what other programs share."""
        return sum(rule.own_bytes for rule in self.with_imports())

    def with_imports(self) -> list[Program]:
        """Return this program and all that it imports, each once and after its own imports."""
        found: dict[Program, None] = {}

        def add(program: Program) -> None:
            for rule in program.imports:
                if rule not in found:
                    add(rule)
            found[program] = None

        add(self)
        return list(found)

    def __reduce__(self) -> tuple[Callable[..., Program], tuple[object, ...]]:
        return from_compressed, (*self.fields, self.imports)


def from_compressed(
    compressed: bytes,
    length: int,
    entry: int,
    has_scopes: bool,
    named_tokens: frozenset[int],
    imports: tuple[Program, ...],
) -> Program:
    digest = hashlib.sha256(entry.to_bytes(4) + len(imports).to_bytes(4))
    for rule in imports:
        digest.update(rule.identity)
    digest.update(compressed)
    program = Program(compressed, length, entry, imports, digest.digest(), has_scopes, named_tokens)
    with _alive_lock:
        return _alive.setdefault(program.identity, program)


def with_identity(identity: bytes) -> Program:
    """Look a program up. The caller must hold that program, or one that imports it."""
    return _alive[identity]


def flattened(program: Program) -> array[int]:
    """Return the program's code and that of its imports, with every IMPORT turned into a JUMP."""
    code = array("i")
    origins: dict[Program, int] = {}
    for rule in reversed(program.with_imports()):
        origins[rule] = len(code)
        code.frombytes(rule.code)
    for rule, origin in origins.items():
        for address in range(origin, origin + rule.length * op.WIDTH, op.WIDTH):
            if code[address + op.OP] == op.IMPORT:
                imported = rule.imports[code[address + op.A]]
                code[address + op.OP] = op.JUMP
                code[address + op.NEXT] = origins[imported] + imported.entry - address
    return code
