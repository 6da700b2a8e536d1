"""A compiled constraint as plain data, which the front end sends to an engine with each request.

A program is run with no checks, so a parcel must never come from a client.
"""

from __future__ import annotations

from typing import NamedTuple, cast

from vllm_structured_plugin.common.constraint import Constraint, LibraryName
from vllm_structured_plugin.compiler.translate import Source
from vllm_structured_plugin.program import wire
from vllm_structured_plugin.program.program import Program
from vllm_structured_plugin.serving.compiled import Compiled


class SerializedGrammar(NamedTuple):
    constraint_key: bytes  # of what was compiled
    identity: bytes  # of the contents, so that an engine that has them need not unpack
    is_program: bool
    contents: bytes
    tokens_needed: int | None
    drops_repeats: bool  # as in the constraint's style, which only the front end can know


def pack(constraint: Constraint, compiled: Compiled) -> SerializedGrammar:
    target = compiled.target
    if isinstance(target, Program):
        contents = wire.pack(target)
    else:
        contents = f"{target.library} {target.syntax} {target.text}".encode(errors="surrogatepass")
    is_program = isinstance(target, Program)
    return SerializedGrammar(
        constraint.key,
        compiled.identity,
        is_program,
        contents,
        compiled.tokens_needed,
        constraint.style.drops_repeats,
    )


def unpack(serialized: SerializedGrammar) -> Compiled:
    if serialized.is_program:
        return Compiled(wire.unpack(serialized.contents), tokens_needed=serialized.tokens_needed)
    library, syntax, text = serialized.contents.decode(errors="surrogatepass").split(" ", 2)
    return Compiled(Source(cast(LibraryName, library), syntax, text))
