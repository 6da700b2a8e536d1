"""Compiles schemas, and remembers them: the same tool appears in many different tool lists."""

from __future__ import annotations

import json
from threading import Lock
from typing import Any, NamedTuple

from cachetools import LRUCache, cached

from vllm_structured_plugin.config import Options
from vllm_structured_plugin.constraint import JsonStyle
from vllm_structured_plugin.errors import Problem
from vllm_structured_plugin.program import json_value, xml_arguments
from vllm_structured_plugin.program.instructions import Program
from vllm_structured_plugin.schema import planner


class SchemaProgram(NamedTuple):
    program: Program
    dropped: tuple[Problem, ...]
    source_bytes: int


@cached(
    LRUCache(2**25, getsizeof=lambda entry: len(entry.program.code) + entry.source_bytes),
    key=lambda schema, *settings: (json.dumps(schema), *settings),
    lock=Lock(),
)
def for_schema(schema: Any, style: JsonStyle, limits: Options, notation: str) -> SchemaProgram:
    plan = planner.plan(schema, style, limits)
    if notation == "json":
        program = json_value.for_plan(plan, style)
    else:
        program = xml_arguments.for_plan(plan, style, notation)
    return SchemaProgram(program, plan.dropped, len(json.dumps(schema)))
