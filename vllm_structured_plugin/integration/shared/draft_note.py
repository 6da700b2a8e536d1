"""Sends a request's program to the worker, so that every rank drafts from the same one."""

from __future__ import annotations

import zlib
from functools import lru_cache
from typing import Any, NamedTuple

from vllm_structured_plugin.compile.route import Source
from vllm_structured_plugin.config import BACKEND
from vllm_structured_plugin.program.instructions import Program

_KEY = f"_{BACKEND}_drafts"


class Note(NamedTuple):
    program: Program
    ends: frozenset[int]
    is_reasoning: bool
    parser_arguments: dict[str, Any] | None


def attach(
    request: Any, target: Program | Source, ends: frozenset[int], is_reasoning: bool
) -> None:
    """Always overwrites: the worker runs this program unchecked, so no client may supply it."""
    note = None
    if isinstance(target, Program):
        arguments = request.structured_output_request.reasoning_parser_kwargs
        note = (_packed(target), target.entry, sorted(ends), is_reasoning, arguments)
    params = request.sampling_params
    params.extra_args = {**(params.extra_args or {}), _KEY: note}


def read(params: Any) -> Note | None:
    if params is None or params.structured_outputs is None:
        return None
    if not (note := (params.extra_args or {}).get(_KEY)):
        return None
    packed, entry, ends, is_reasoning, arguments = note
    return Note(_unpacked(packed, entry), frozenset(ends), is_reasoning, arguments)


@lru_cache(maxsize=32)
def _packed(program: Program) -> bytes:
    return zlib.compress(program.code, 1)


@lru_cache(maxsize=32)
def _unpacked(packed: bytes, entry: int) -> Program:
    return Program(zlib.decompress(packed), entry)
