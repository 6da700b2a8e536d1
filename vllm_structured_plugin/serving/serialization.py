"""A compiled grammar as plain data, which the front end sends to an engine with each request.

A program is run with no checks, so these data must never come from a client.
"""

from __future__ import annotations

from typing import NamedTuple, cast

from vllm_structured_plugin.common.constraint import Constraint, LibraryName
from vllm_structured_plugin.compiler.translate import Source
from vllm_structured_plugin.program import wire
from vllm_structured_plugin.program.program import Program
from vllm_structured_plugin.serving.compiled import CompiledGrammar


class SerializedGrammar(NamedTuple):
    constraint_key: bytes
    identity: bytes  # of the contents, so that an engine that has them need not unpack them
    is_program: bool
    contents: bytes
    tokens_needed: int | None  # by the shortest output, if the front end has measured that
    drops_repeats: bool  # as in the constraint's style, which only the front end can know


def pack(
    constraint: Constraint, compiled: CompiledGrammar, tokens_needed: int | None = None
) -> SerializedGrammar:
    target = compiled.target
    if isinstance(target, Program):
        contents = wire.pack(target)
    else:
        contents = f"{target.library} {target.syntax} {target.text}".encode(errors="surrogatepass")
    return SerializedGrammar(
        constraint.key,
        compiled.identity,
        isinstance(target, Program),
        contents,
        tokens_needed,
        constraint.style.drops_repeats,
    )


def unpack(serialized: SerializedGrammar) -> CompiledGrammar:
    if serialized.is_program:
        return CompiledGrammar(wire.unpack(serialized.contents))
    library, syntax, text = serialized.contents.decode(errors="surrogatepass").split(" ", 2)
    return CompiledGrammar(Source(cast(LibraryName, library), syntax, text))
