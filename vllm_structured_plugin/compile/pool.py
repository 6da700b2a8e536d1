"""Runs jobs on a few compile processes, so that slow jobs cannot hold up quick ones.

Nobody knows beforehand which jobs are slow. So every job starts in the quick lane, and one that
is not done after `_QUICK_S` gives up its place there. If the slow lane has a free place, the job
goes on in that. If not, its process is killed, and it waits for a place to start again in.
"""

from __future__ import annotations

from threading import Lock
from typing import Generic

from vllm_structured_plugin.compile.handle import Job, ProcessHandle, Result, Setup
from vllm_structured_plugin.compile.lanes import Lane
from vllm_structured_plugin.errors import RefusalError, refusal

# docs/operating.md gives these figures to operators.
_QUICK_PLACES = 2
_QUICK_PLACES_OF_A_LIBRARY = 1
_SLOW_PLACES = 3
_MOST_WAITING = 32  # for the slow lane
_QUICK_S = 0.15  # a usual compile takes 4 to 13 ms (docs/benchmarks.md)
# After this much longer, a job gets the lowest priority. That costs its process, and with it the
# patterns and tools that the process has cached, so it is not done at once.
_NORMAL_PRIORITY_S = 1.0


class Pool(Generic[Job, Result]):
    """The compile processes for our own compiler, or those for one grammar library.

    Ours start quickly, so one is always kept ready, and a slow job may cost one. A library's take
    seconds to load: they start only when a job needs one, and keep their priority.
    """

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._starts_quickly = setup.library is None
        quick_places = _QUICK_PLACES if self._starts_quickly else _QUICK_PLACES_OF_A_LIBRARY
        self._quick_lane = Lane(quick_places)
        self._slow_lane = Lane(_SLOW_PLACES)
        self._most_idle = quick_places

        self._lock = Lock()  # guards the three below
        self._processes: set[ProcessHandle[Job, Result]] = set()  # busy or idle
        self._idle: list[ProcessHandle[Job, Result]] = []
        self._is_closed = False
        self._keep_one_ready()

    def run(self, job: Job) -> Result:
        """Blocks until the job is done, or raises RefusalError."""
        self._quick_lane.enter()
        reply = self._attempt(job, self._quick_lane)
        if reply is None:
            if not self._slow_lane.enter(_MOST_WAITING):
                raise refusal("busy", "is slow to compile, and so are too many others. Try later.")
            reply = self._attempt(job, self._slow_lane)
            assert reply is not None, "only a job in the quick lane is stopped to wait"
        if isinstance(reply, RefusalError):
            raise reply
        return reply

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            processes = list(self._processes)
            idle = self._idle
            self._idle = []
        for process in processes:
            process.kill()
        for process in idle:  # a busy one is disconnected by the thread that waits for it
            process.disconnect()

    def _attempt(self, job: Job, lane: Lane) -> Result | RefusalError | None:
        """Run a job that has a place in the lane, and give the place up.

        None if the job was too slow for the quick lane while the slow lane was full.
        """
        process = None
        reply = None
        seconds_left = self._setup.limits.compile_timeout_s
        try:
            process = self._borrow()
            process.send(job)
            if lane is self._quick_lane and not process.replies_within(_QUICK_S):
                if not self._slow_lane.enter(most_waiting=0):
                    return None
                lane.leave()
                lane = self._slow_lane
                seconds_left -= _QUICK_S
            if lane is self._slow_lane and self._starts_quickly:
                at_normal_priority_s = min(_NORMAL_PRIORITY_S, seconds_left)
                if not process.replies_within(at_normal_priority_s):
                    process.lower_priority()
                    seconds_left -= at_normal_priority_s
            reply = process.receive(seconds_left)
            return reply
        except TimeoutError:
            reason = (
                f"took over {self._setup.limits.compile_timeout_s:g} s to compile (server option "
                '"compile_timeout_s"). Make it smaller or simpler.'
            )
            raise refusal("timeout", reason) from None
        except (EOFError, OSError):
            reason = (
                "stopped the compiler, by nesting too deeply or by needing more memory than the "
                'server option "compile_memory_bytes" allows. Make it smaller or simpler.'
            )
            raise refusal("crash", reason) from None
        finally:
            # The process comes back first, so that the next job in the lane finds it idle.
            if process is not None:
                self._give_back(process, has_replied=reply is not None)
            lane.leave()

    def _borrow(self) -> ProcessHandle[Job, Result]:
        with self._lock:
            if self._is_closed:
                raise refusal("busy", "was not compiled, because the server is shutting down.")
            while self._idle:
                process = self._idle.pop()
                if process.is_alive:
                    return process
                self._processes.discard(process)
            return self._start_process()

    def _give_back(self, process: ProcessHandle[Job, Result], *, has_replied: bool) -> None:
        is_reusable = has_replied and not process.has_lowest_priority
        with self._lock:
            if is_reusable and not self._is_closed and len(self._idle) < self._most_idle:
                self._idle.append(process)
                return
            self._processes.discard(process)
            self._keep_one_ready()
        process.kill()
        process.disconnect()

    def _keep_one_ready(self) -> None:
        if self._starts_quickly and not self._idle and not self._is_closed:
            self._idle.append(self._start_process())

    def _start_process(self) -> ProcessHandle[Job, Result]:
        process: ProcessHandle[Job, Result] = ProcessHandle(self._setup)
        self._processes.add(process)
        return process
