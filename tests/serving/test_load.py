"""A busy or faulty host costs a constraint time, and never its verdict."""

import asyncio
import json
import signal
import threading
from concurrent.futures import wait

import pytest

from harness.text import record
from tests.support.compiles import (
    PATIENT,
    SMALL,
    UNBOUNDED,
    at_work,
    children,
    compiler,
    endless,
    until,
)
from vllm_structured_plugin.common.constraint import Constraint
from vllm_structured_plugin.common.stats import Stats
from vllm_structured_plugin.serving import pool, queue

pytestmark = pytest.mark.processes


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
    """With the real figure, it takes forty slow compiles to fill the queue."""
    monkeypatch.setattr(pool, "_MAX_BACKLOG_S", 1)


def test_overload_sheds_only_slow_compiles_whose_clients_can_try_again(short_queue):
    with compiler(**UNBOUNDED, compile_timeout_s=1.5) as shared:
        patient = [shared.submit(endless(number)) for number in range(4)]
        hasty = [shared.submit(endless(number), may_shed=True) for number in range(4, 14)]
        for future in [shared.submit(tool_list(agent), may_shed=True) for agent in range(6)]:
            assert future.result()

        verdicts = [category(future) for future in hasty]
        assert set(verdicts) == {"busy", "timeout"}
        assert {category(future) for future in patient} == {"timeout"}
        assert not shared.submit(endless(4 + verdicts.index("busy"))).done()


def test_a_burst_of_quick_compiles_is_served_while_every_slow_slot_is_taken():
    with compiler(**PATIENT) as shared:
        slow = [shared.submit(endless(number), may_shed=True) for number in range(6)]
        quick = [Constraint("regex", f"word {number}") for number in range(300)]
        quick += [tool_list(agent) for agent in range(6)]
        for future in [shared.submit(constraint, may_shed=True) for constraint in quick]:
            assert future.result()
        assert not any(future.done() for future in slow)


def test_large_jobs_leave_slots_to_the_others_and_the_newest_goes_first():
    async def order_of_entry():
        slots = queue.Queue(2, slots_for_large=1)
        tickets = {name: queue.Ticket("large" in name, may_shed=False) for name in names}
        entered = []

        async def enter(name):
            await slots.enter(tickets[name])
            entered.append(name)

        tasks = [asyncio.create_task(enter(name)) for name in names]
        for leaving in (None, "small 1", "large 1", "large 3"):
            if leaving:
                queue.leave(tickets[leaving])
            await asyncio.sleep(0.01)
        assert all(task.done() for task in tasks)
        return entered

    names = ["large 1", "large 2", "small 1", "small 2", "large 3"]
    assert asyncio.run(order_of_entry()) == ["large 1", "small 1", "small 2", "large 3", "large 2"]


def test_a_changed_list_goes_to_the_process_that_has_its_tools_cached():
    others = children()
    with compiler() as shared:
        for count in (5, 6, 7):
            shared.submit(tool_list("a", count)).result()
        assert len(children() - others) == 1
