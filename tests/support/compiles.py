"""A compiler with real compile processes, and constraints that keep those busy."""

import json
import time
from contextlib import closing, suppress

import psutil

from vllm_structured_plugin.common.constraint import Constraint
from vllm_structured_plugin.common.options import Options
from vllm_structured_plugin.common.request import JsonSettings, read_constraint
from vllm_structured_plugin.common.stats import Stats
from vllm_structured_plugin.common.vocabulary import Vocabulary
from vllm_structured_plugin.serving.compiler import SharedCompiler

UNBOUNDED = {"max_expanded_size": 2**31 - 1}
PATIENT = {**UNBOUNDED, "compile_timeout_s": 300}
SMALL = Constraint("regex", "ok")
_PATIENCE_S = 120


def endless_schema(number=0):
    return {"not": {"pattern": f"a[ab]{{{40 + number}}}$"}}


def endless(number=0):
    return Constraint("json", json.dumps(endless_schema(number)))


def compiler(stats=None, **options):
    unchecked = Options.model_construct(**options)  # limits below a user's least are met sooner
    return closing(SharedCompiler(Vocabulary.of_bytes(), unchecked, stats or Stats()))


def children():
    found = set()
    for child in psutil.Process().children():
        with suppress(psutil.NoSuchProcess):
            if child.status() != "zombie":
                found.add(child)
    return found


def until(condition):
    """Waits for the condition's first true value."""
    deadline = time.monotonic() + _PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return value


def at_work(others):
    """Waits for a compile process, not one of the others, to be in the middle of a job."""

    def working():
        for child in children() - others:
            # The first thread only starts the one that compiles.
            with suppress(psutil.NoSuchProcess):
                if any(thread.user_time > 0.05 for thread in child.threads()[1:]):
                    return child
        return None

    return until(working)


def is_forgotten(service, schema, *, drops_repeats=False):
    """Whether the schema is neither being compiled nor cached."""
    constraint = read_constraint("json", schema, service.options, JsonSettings())
    if drops_repeats:  # as the front end asks for it
        constraint = constraint.dropping_repeats()
    service.stats.drain()
    service.compiler.submit(constraint).cancel()
    return service.stats.drain()["counts"] == {"compile_cache_lookups/miss": 1}
