"""Runs jobs on a few compile processes, so that slow jobs cannot hold up quick ones.

Nobody knows beforehand which jobs are slow. So a job starts in a lane for texts of its length, and
moves on to the slow lane once it has run for `_QUICK_S`, if that has a free place. If not, the job
may stay for as long as an honest text of its length takes. After that its process is killed, and it
waits for a place in the slow lane to start again in.

All times here are a job's own CPU time, so that a busy host makes no job look slow.
"""

from __future__ import annotations

import asyncio
import logging
import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Generic, Protocol

from vllm_structured_plugin.common.errors import host_fault, shutting_down
from vllm_structured_plugin.serving.fleet import Fleet
from vllm_structured_plugin.serving.handle import LostProcessError, ProcessHandle, Result
from vllm_structured_plugin.serving.lanes import Lane
from vllm_structured_plugin.serving.protocol import Setup

logger = logging.getLogger("vllm.structured_plugin")

# docs/operating.md gives these figures to operators.
_QUICK_PLACES = 2  # for short texts, and as many for long ones
_QUICK_PLACES_OF_A_LIBRARY = 1  # for both
_SLOW_PLACES = 3
_LONG_TEXT = 8192  # characters: about a dozen tools
_QUICK_S = 0.15  # a usual schema takes a few milliseconds (docs/benchmarks.md)
_S_PER_CHARACTER = 1e-5  # a list of tools takes about a third of this
_MAX_ALLOWANCE_S = 3.0
# A job that goes on for this much longer than its allowance is very slow. Once as many in a row
# are as the slow lane has places, the lane is congested, and waiting for it would take minutes.
_VERY_SLOW_S = 1.0
_MAX_WAITING = 2048  # for one lane
_MAX_WAITING_IF_CONGESTED = 32


class Job(Protocol):
    @property
    def text(self) -> str: ...


@dataclass
class _Place:
    lane: Lane  # the one that a job is in now


class _TooSlowError(Exception):
    """A job has used up its allowance, and the slow lane is full."""


class Pool(Generic[Result]):
    """The compile processes for our own compiler, or those for one grammar library."""

    def __init__(self, setup: Setup) -> None:
        self.fleet: Fleet[Result] = Fleet(setup)
        if setup.library is None:
            self._short_lane = Lane(_QUICK_PLACES)
            self._long_lane = Lane(_QUICK_PLACES)
        else:
            self._short_lane = self._long_lane = Lane(_QUICK_PLACES_OF_A_LIBRARY)
        self._slow_lane = Lane(_SLOW_PLACES)
        self._very_slow_in_a_row = 0

    async def run(self, job: Job, *, may_shed: bool) -> Result:
        """Raises RefusalError. Only a job that may be shed is refused because too many wait."""
        lane = self._long_lane if len(job.text) >= _LONG_TEXT else self._short_lane
        try:
            return await self._run_in(lane, job, may_shed)
        except _TooSlowError:
            return await self._run_in(self._slow_lane, job, may_shed)

    async def _run_in(self, lane: Lane, job: Job, may_shed: bool) -> Result:
        if not await lane.enter(may_shed=may_shed, max_waiting=self._most_waiting(lane)):
            raise host_fault("has too many constraints to compile")
        place = _Place(lane)
        try:
            with suppress(LostProcessError):
                return await self._attempt(job, place)
            return await self._attempt(job, place)
        except LostProcessError:
            raise host_fault("has lost its compile process") from None
        finally:
            place.lane.leave()

    async def _attempt(self, job: Job, place: _Place) -> Result:
        process = None
        try:
            process = self.fleet.borrow(job.text)
            await process.send(job)
            await self._follow(process, _allowance_s(job), place)
            return process.result()
        except LostProcessError as error:
            if self.fleet.is_closed:
                raise shutting_down() from None
            logger.warning("A compile process was lost: %s.", error)
            raise
        finally:
            # Before the place is left, so that the next job in the lane finds the process idle.
            if process is not None:
                self.fleet.give_back(process)

    async def _follow(
        self, process: ProcessHandle[Result], allowance_s: float, place: _Place
    ) -> None:
        """Until the job has ended. The process ends itself at the deadline."""
        if place.lane is not self._slow_lane:
            if await _is_quick(process):
                return
            if not self._slow_lane.enter_if_free():
                if await process.ends_within(allowance_s):
                    return
                if not self._slow_lane.enter_if_free():
                    raise _TooSlowError
            place.lane.leave()
            place.lane = self._slow_lane
        if await process.ends_within(allowance_s + _VERY_SLOW_S):
            self._very_slow_in_a_row = 0
            return
        self._very_slow_in_a_row += 1
        self._slow_lane.shed(self._most_waiting(self._slow_lane))
        await process.ends_within(math.inf)

    def _most_waiting(self, lane: Lane) -> int:
        is_congested = lane is self._slow_lane and self._very_slow_in_a_row >= _SLOW_PLACES
        return _MAX_WAITING_IF_CONGESTED if is_congested else _MAX_WAITING


async def _is_quick(process: ProcessHandle[Result]) -> bool:
    try:
        return await process.ends_within(_QUICK_S)
    except asyncio.CancelledError:
        # It is about to end, most likely. That is cheaper than a new process with empty caches.
        with suppress(LostProcessError):
            await process.ends_within(_QUICK_S)
        raise


def _allowance_s(job: Job) -> float:
    return min(_QUICK_S + len(job.text) * _S_PER_CHARACTER, _MAX_ALLOWANCE_S)
