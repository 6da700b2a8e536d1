"""Compiles schemas, and remembers them: the same tool appears in many different tool lists."""

from __future__ import annotations

import json
from threading import Lock
from typing import Any, NamedTuple

from cachetools import LRUCache, cached

from vllm_structured_plugin.config import Options
from vllm_structured_plugin.constraint import JsonStyle
from vllm_structured_plugin.errors import Problem
from vllm_structured_plugin.program import json_value
from vllm_structured_plugin.program.instructions import Program
from vllm_structured_plugin.schema import planner


class SchemaProgram(NamedTuple):
    program: Program
    dropped: tuple[Problem, ...]
    source_bytes: int


@cached(
    LRUCache(2**25, getsizeof=lambda entry: len(entry.program.code) + entry.source_bytes),
    key=lambda schema, style, limits: (json.dumps(schema), style, limits),
    lock=Lock(),
)
def for_schema(schema: Any, style: JsonStyle, limits: Options) -> SchemaProgram:
    plan = planner.plan(schema, style, limits)
    return SchemaProgram(json_value.for_plan(plan, style), plan.dropped, len(json.dumps(schema)))
