"""Reads the requests that have a constraint, and picks a sample of them."""

from __future__ import annotations

import json
import random
from collections import defaultdict
from collections.abc import Iterable
from itertools import chain, groupby, islice, zip_longest
from typing import NamedTuple

from vllm_structured_plugin.cli.audit import bodies
from vllm_structured_plugin.cli.audit.findings import Findings, Schema
from vllm_structured_plugin.cli.files import InputError
from vllm_structured_plugin.cli.found import CONSTRAINT_FIELDS, Found
from vllm_structured_plugin.cli.sources import Entry
from vllm_structured_plugin.common.json_types import JsonObject


class Job(NamedTuple):
    order: int  # in the sources
    source: str
    body: JsonObject  # as it is replayed
    schemas: dict[str | None, Schema]  # by tool, and under None that of the content


def read(entries: Iterable[Entry], findings: Findings) -> list[Job]:
    """Return the requests that can be replayed, and note the rest in the findings."""
    jobs: list[Job] = []
    for request, of_request in groupby(entries, lambda entry: entry.request):
        constraints = []
        for name, content, *_ in of_request:
            if content is None:
                findings.unconstrained_requests += 1
            elif isinstance(content, InputError):
                findings.add_problem(name, str(content))
            elif request is None:
                findings.add_problem(name, "holds a constraint, but no request to replay")
            else:
                constraints.append(content)
        if request is None:
            continue
        try:
            body = bodies.for_replay(request.body, constraints)
        except InputError as error:
            findings.add_problem(request.name, str(error))
            continue
        schemas = [_schema(found, request.body) for found in constraints]
        jobs.append(Job(len(jobs), request.name, body, {each.tool: each for each in schemas}))
    return jobs


def sample(jobs: list[Job], size: int) -> list[Job]:
    """Take from each schema in turn, so that rare ones are seen too. The choice is repeatable."""
    by_schemas: dict[tuple[Schema, ...], list[Job]] = defaultdict(list)
    for job in random.Random(0).sample(jobs, len(jobs)):
        by_schemas[tuple(job.schemas.values())].append(job)
    in_turn = chain.from_iterable(zip_longest(*sorted(by_schemas.values(), key=len, reverse=True)))
    return list(islice(filter(None, in_turn), size))


def _schema(found: Found, request: JsonObject) -> Schema:
    if found.tool is not None:
        return Schema("tool", found.tool.name, json.dumps(found.tool.parameters))
    kind = next(name for name in CONSTRAINT_FIELDS if getattr(found.params, name) is not None)
    return Schema(kind, _name(request), json.dumps(getattr(found.params, kind)))


def _name(request: JsonObject) -> str | None:
    match request:
        case (
            {"response_format": {"json_schema": {"name": str(name)}}}
            | {"text": {"format": {"name": str(name)}}}
            | {"structured_outputs": {"json": {"title": str(name)}}}
            | {"output_config": {"format": {"schema": {"title": str(name)}}}}
        ):
            return name
    return None
