"""Serialize a program for another process of the same server.

Kernels run a program with no checks, so these bytes must never come from a client.
"""

from __future__ import annotations

import marshal

from vllm_structured_plugin.program.program import Program, from_compressed


def pack(program: Program) -> bytes:
    rules = program.with_imports()
    indices = {rule: index for index, rule in enumerate(rules)}
    return marshal.dumps(
        [(rule.fields, [indices[other] for other in rule.imports]) for rule in rules]
    )


def unpack(data: bytes) -> Program:
    rules: list[Program] = []
    for (compressed, length, entry, has_scopes, named_tokens), indices in marshal.loads(data):
        imports = tuple(rules[index] for index in indices)
        rules.append(from_compressed(compressed, length, entry, has_scopes, named_tokens, imports))
    return rules[-1]
