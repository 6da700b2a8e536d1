"""One constraint, however bad, costs only its own request."""

import gc
import json
import subprocess
import sys
import threading
import weakref

import pytest

from harness.text import allowed, record
from tests.support.compiles import SMALL, UNBOUNDED, children, compiler, endless
from tests.support.constraints import for_llguidance
from tests.support.seeds import seeded
from vllm_structured_plugin.common.constraint import Constraint
from vllm_structured_plugin.common.errors import RefusalError
from vllm_structured_plugin.common.stats import Stats


def chain(links):
    steps = {f"d{n}": {"$ref": f"#/$defs/d{n + 1}"} for n in range(links)}
    return {"$ref": "#/$defs/d0", "$defs": {**steps, f"d{links}": {"const": 1}}}


@pytest.mark.parametrize(
    ("constraint", "option"),
    [
        ({"regex": "a" * 5_000_000}, "max_constraint_bytes"),
        ({"json": '{"items":' * 500 + "{}" + "}" * 500}, "max_nesting"),
        ({"json": chain(1000)}, "max_reference_depth"),
        ({"choice": [str(n) for n in range(100_001)]}, "max_choices"),
        ({"json": {"enum": list(range(100_001))}}, "max_choices"),
        ({"json": {"type": "array", "minItems": 10**9}}, "max_expanded_size"),
    ],
)
def test_a_refusal_names_the_limit_and_its_option(core, constraint, option):
    with pytest.raises(core.RefusalError, match=option):
        core.start(constraint)


def test_large_constraints_within_the_limits_work(core):
    assert core.takes({"json": chain(400)}, "1")
    assert core.takes({"choice": [f"item {n}" for n in range(20_000)]}, "item 19999")
    assert core.takes({"json": '{"items":' * 100 + "{}" + "}" * 100}, "[" * 100 + "]" * 100)


def test_many_who_ask_at_once_share_one_compile_and_failures_are_kept():
    stats = Stats()
    with compiler(stats) as shared:
        results = {id(future.result()) for future in [shared.submit(SMALL) for _ in range(20)]}
        errors = [str(shared.submit(Constraint("regex", "(")).exception()) for _ in range(3)]
    assert len(results) == len(set(errors)) == 1
    assert len(stats.drain()["timings"]["compile_seconds"]) == 2


def test_a_compile_process_starts_without_the_heavy_libraries():
    code = (
        "import sys, vllm_structured_plugin.serving.process; "
        "print({'numpy', 'pydantic'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_the_cache_is_bounded_in_bytes():
    stats = Stats()
    with compiler(stats, cache_bytes=2**20) as shared:
        for number in range(100):
            word = seeded(number).randbytes(500).hex()
            shared.submit(Constraint("choice", json.dumps([word]))).result()
    assert 2**17 < stats.drain()["levels"]["compile_cache_bytes"] <= 2**18


@pytest.mark.processes
@pytest.mark.parametrize(
    "limit", [{"compile_timeout_s": 0.5}, {"compile_memory_bytes": 2**24, "compile_timeout_s": 120}]
)
def test_a_compile_is_stopped_at_its_deadline_or_memory_cap(limit):
    with compiler(**UNBOUNDED, **limit) as shared:
        with pytest.raises(RefusalError, match=next(iter(limit))):
            shared.submit(endless()).result()
        assert shared.submit(SMALL).result()


@pytest.mark.processes
def test_slow_compiles_do_not_hold_up_a_small_one_and_closing_leaves_nothing():
    processes, threads = children(), set(threading.enumerate())
    with compiler(**UNBOUNDED, compile_timeout_s=300) as shared:
        slow = [shared.submit(endless(number)) for number in range(8)]
        assert shared.submit(SMALL).result()
        assert not any(future.done() for future in slow)
    assert all(future.exception() for future in slow)
    assert children() <= processes
    assert set(threading.enumerate()) <= threads


def test_a_crash_in_a_grammar_library_is_survived(core):
    grammar = for_llguidance(f"start: %json {json.dumps(chain(20_000))}")
    with pytest.raises(core.RefusalError):
        core.start({"grammar": grammar})
    assert core.takes({"grammar": for_llguidance('start: "a"')}, "a")


def test_a_refusal_in_the_engine_core_fails_that_request_alone(core):
    bad = core.submit({"json": {"$ref": "#"}}, validate=False)
    with pytest.raises(RefusalError):
        core.wait(bad)
    assert core.takes({"regex": "a"}, "a")


@pytest.mark.parametrize(
    "grammar",
    [
        "root ::= part+\npart ::= [a-z ] | [a-z ] root root",
        for_llguidance('start: " the" part+\npart: /[a-z ]/ | /[a-z ]/ part+ part+'),
    ],
)
def test_an_ambiguous_grammar_ends_alone_with_an_error(new_core, grammar):
    with new_core(options={"mask_budget_ms": 1}) as core:
        plain, word = core.start({"regex": "[a-z ]*"}), core.encode(" the")
        expected = core.allowed(plain)
        hostile = core.start({"grammar": grammar})
        both = {request.request_id: request for request in (hostile, plain)}
        while not hostile.is_finished():
            assert allowed(core.batch_rows(both, {})[1]) == expected
            if not core.commit(hostile, word):
                break
        assert "could not go on" in hostile.stop_reason or "mask_budget_ms" in hostile.stop_reason


def test_a_request_that_is_dropped_leaves_nothing(core):
    request = core.start({"json": record(a={})}, '{"a"', stop=["x"])
    core.rows(request)
    matcher = weakref.ref(request.structured_output_request.grammar.matcher)
    del request
    gc.collect()
    assert matcher() is None


def test_a_grammar_that_floods_the_table_fails_and_no_other(core):
    mirror = " | ".join(f'"{letter}" root "{letter}"' for letter in "abcdefghijklmnopqrstuvwxyz T")
    twins = [core.start({"grammar": f'root ::= {mirror} | "0"'}) for _ in range(3)]
    plain = core.start({"regex": "[a-z]+"})
    expected, batch = core.allowed(plain), {r.request_id: r for r in (*twins, plain)}
    for _ in range(20):  # each of its masks is new, and has a state for every word
        assert allowed(core.batch_rows(batch, {})[-4]) == expected
        accepted = [core.commit(twin, core.encode("a")) for twin in twins]
        if not accepted[0]:
            break
    assert not accepted[0]
    assert "mask_budget_ms" in twins[0].stop_reason
    assert core.commit(plain, core.encode("a"))
