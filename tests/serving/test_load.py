"""A busy or faulty host costs a constraint time, and never its verdict."""

import asyncio
import json
import math
import signal
import threading
from concurrent.futures import wait

import pytest

from harness.text import record
from tests.support.compiles import (
    PATIENT,
    SMALL,
    at_work,
    children,
    compiler,
    endless,
    until,
)
from vllm_structured_plugin.common.constraint import Constraint
from vllm_structured_plugin.common.options import Options
from vllm_structured_plugin.common.stats import Stats
from vllm_structured_plugin.serving import pool
from vllm_structured_plugin.serving.fleet import Fleet
from vllm_structured_plugin.serving.protocol import Setup


def category(future):
    return future.exception().problems[0].category


def tool_list(agent, count=40):
    tools = [record(**{f"key {agent} {n}": {"description": "x" * 200}}) for n in range(count)]
    return Constraint("json", json.dumps({"anyOf": tools}))


def test_time_in_which_a_compile_does_not_run_is_not_counted():
    others = children()
    with compiler(compile_timeout_s=0.2) as shared:
        shared.submit(SMALL).result()
        (process,) = children() - others
        process.suspend()
        starved = shared.submit(Constraint("regex", r"[0-9]{5}"))
        assert not wait([starved], timeout=0.5).done
        process.resume()
        assert starved.result()
        assert children() - others == {process}


def test_a_killed_compile_is_tried_again_and_then_blamed_on_the_host_and_not_cached():
    others = children()
    with compiler(**PATIENT) as shared:
        doomed = shared.submit(endless())
        for _ in range(2):
            process = at_work(others)
            assert not doomed.done()
            process.kill()
            others.add(process)
        assert category(doomed) == "busy"
        assert "json" not in str(doomed.exception())
        assert not shared.submit(endless()).done()
        assert shared.submit(SMALL).result()


def test_a_crash_is_blamed_on_its_constraint_alone_and_cached():
    others = children()
    with compiler(**PATIENT) as shared:
        doomed = shared.submit(endless())
        at_work(others).send_signal(signal.SIGSEGV)
        assert category(doomed) == "crash"
        assert shared.submit(endless()).done()
        assert shared.submit(SMALL).result()


def test_a_compile_runs_until_the_last_who_waits_for_it_has_gone():
    others = children()
    with compiler(**PATIENT) as shared:
        first, second = shared.submit(endless()), shared.submit(endless())
        process = at_work(others)
        assert first.cancel()
        assert shared.submit(SMALL).result()
        assert process.is_running()
        assert not second.done()
        assert second.cancel()
        until(lambda: not process.is_running())
        assert not shared.submit(endless()).done()


def test_queued_compiles_take_no_thread_and_go_with_their_requests():
    stats = Stats()
    ended = []

    def have_all_ended():
        report = stats.drain()
        ended.extend(report["timings"].get("compile_seconds", ()) if report else ())
        return len(ended) == len(left) + 1

    threads = threading.active_count()
    with compiler(stats, **PATIENT) as shared:
        left = [shared.submit(endless(number)) for number in range(150)]
        assert shared.submit(SMALL).result()
        assert threading.active_count() <= threads + 1
        for future in left:
            future.cancel()
        until(have_all_ended)


@pytest.fixture
def short_queue(monkeypatch):
    """With the real figures, it takes a quarter of a minute to congest the slow lane."""
    monkeypatch.setattr(pool, "_VERY_SLOW_S", 0)
    monkeypatch.setattr(pool, "_MAX_WAITING_IF_CONGESTED", 1)


def test_overload_sheds_only_slow_compiles_whose_clients_can_try_again(short_queue):
    with compiler(**PATIENT) as shared:
        patient = [shared.submit(endless(number)) for number in range(4)]
        hasty = [shared.submit(endless(number), may_shed=True) for number in (4, 5, 6, 7, 8)]
        quick = [Constraint("regex", f"word {number}") for number in range(200)]
        quick += [tool_list(agent) for agent in range(6)]
        for future in [shared.submit(constraint, may_shed=True) for constraint in quick]:
            assert future.result()
        (shed, *_) = until(lambda: [future for future in hasty if future.done()])
        assert category(shed) == "busy"
        assert not any(future.done() for future in patient)
        assert not shared.submit(endless(4 + hasty.index(shed))).done()


def test_a_changed_list_goes_to_the_process_that_compiled_it():
    async def lend_twice():
        fleet = Fleet(Setup(Options().compile_limits, is_brief=True, library=None))
        first = {agent: fleet.borrow(tool_list(agent).text) for agent in "ab"}
        for process in first.values():
            await process.send(SMALL)
            assert await process.ends_within(math.inf)
            fleet.give_back(process)
        second = {agent: fleet.borrow(tool_list(agent, count=41).text) for agent in "ab"}
        fleet.close()
        return first, second

    first, second = asyncio.run(lend_twice())
    assert first == second
