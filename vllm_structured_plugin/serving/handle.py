"""The parent's end of one compile process. `process.py` is the other end."""

from __future__ import annotations

import asyncio
import pickle
import signal
import socket
import time
from contextlib import suppress

import psutil

from vllm_structured_plugin.common import children
from vllm_structured_plugin.common.compile_limits import Limits
from vllm_structured_plugin.common.constraint import Constraint
from vllm_structured_plugin.common.errors import RefusalError, crashed, timed_out
from vllm_structured_plugin.compiler.translate import Translation
from vllm_structured_plugin.serving.protocol import HEADER_BYTES, Reply, Usage

# A process gets these for overflowing its stack or failing to allocate. Others come from outside.
_CRASH_SIGNALS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGILL, signal.SIGTRAP)
_STALLED_S = 120.0  # a process that gets no CPU time for this long is taken for lost
_EXIT_POLL_S = 0.005
# Its caches and its heap keep memory from past jobs. 500 tools leave less than half of this.
_MAX_GROWTH_BYTES = 128 * 2**20


class LostProcessError(Exception):
    """The process is gone or stuck, through no fault of its job."""


class ProcessHandle:
    """It belongs to the compiler's thread once it has been given a job."""

    def __init__(self, pickled_setup: bytes, limits: Limits) -> None:
        """Start the process without waiting for it. Raises LostProcessError."""
        try:
            self._socket, theirs = socket.socketpair()
            with theirs:
                # With one seed, every rank compiles the same program.
                module = f"{__package__}.process"
                self.child = children.start(module, theirs.fileno(), PYTHONHASHSEED="0")
        except OSError as error:
            raise LostProcessError(f"it could not be started: {error}") from None
        self._pickled_setup = pickled_setup
        self._limits = limits
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None
        self._job: asyncio.Task[Translation | RefusalError | None] | None = None
        self._when_ready: Usage | None = None
        self._when_idle: Usage | None = None
        self._progress = (0.0, 0.0)  # its latest CPU time, and when that was first seen

    @property
    def is_alive(self) -> bool:
        return self.child.poll() is None

    @property
    def is_reusable(self) -> bool:
        is_working = self._job is not None and not self._job.done()
        if is_working or not (self._when_ready and self._when_idle and self.is_alive):
            return False
        return self._when_idle.resident_bytes - self._when_ready.resident_bytes < _MAX_GROWTH_BYTES

    def submit(self, job: Constraint) -> None:
        self._job = asyncio.create_task(self._exchange(job))
        self._progress = (0.0, time.monotonic())

    async def is_done_within(self, seconds: float) -> bool:
        assert self._job is not None, "a job has been submitted"
        done, _ = await asyncio.wait([self._job], timeout=seconds)
        return bool(done)

    def job_cpu_s(self) -> float:
        """Return the job's CPU time so far, without start-up. Raises LostProcessError."""
        with suppress(psutil.Error):  # it has just exited
            times = psutil.Process(self.child.pid).cpu_times()
            if times.user + times.system > self._progress[0]:
                self._progress = (times.user + times.system, time.monotonic())
        cpu_s, seen_at = self._progress
        if time.monotonic() - seen_at > _STALLED_S:
            raise LostProcessError("it has stalled")
        return cpu_s - self._when_idle.cpu_s if self._when_idle else 0.0

    def result(self) -> Translation:
        """Return the result of the finished job. Raises RefusalError or LostProcessError."""
        assert self._job is not None, "a job has been submitted"
        outcome = self._job.result() or self._cause_of_death()
        self._job = None  # an idle process holds on to nothing
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def kill(self) -> None:
        self.child.kill()
        if self._streams:
            self._streams[1].transport.abort()
        elif self._job is None:  # otherwise the job is connecting, and will find the process gone
            self._socket.close()

    async def has_exited(self) -> None:
        while self.is_alive:
            await asyncio.sleep(_EXIT_POLL_S)

    async def _exchange(self, job: Constraint) -> Translation | RefusalError | None:
        """Send a job and wait for its outcome. Return None if the process dies first."""
        try:
            if self._streams is None:
                self._streams = await asyncio.open_connection(sock=self._socket)
                await self._ask(self._pickled_setup)
                self._when_ready = self._when_idle
            return await self._ask(pickle.dumps(job))
        except (EOFError, OSError):
            await self.has_exited()
            self.kill()
            return None

    async def _ask(self, message: bytes) -> Translation | RefusalError | None:
        assert self._streams is not None, "`_exchange` has connected"
        reader, writer = self._streams
        writer.write(message)
        length = int.from_bytes(await reader.readexactly(HEADER_BYTES))
        reply: Reply = pickle.loads(await reader.readexactly(length))
        outcome, self._when_idle = reply
        return outcome

    def _cause_of_death(self) -> RefusalError | LostProcessError:
        status = self.child.returncode
        if self._when_ready is None:
            return LostProcessError(f"it ended at start-up, with status {status}")
        if status == -signal.SIGPROF:
            return timed_out(self._limits.compile_timeout_s)
        if status > 0 or -status in _CRASH_SIGNALS:
            return crashed()
        return LostProcessError(f"it ended with status {status}")
