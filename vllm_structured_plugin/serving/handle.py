"""The server's end of one compile process. `process.py` is the other end."""

from __future__ import annotations

import asyncio
import pickle
import signal
import socket
import time
from typing import Generic, TypeVar, cast

import psutil

from vllm_structured_plugin.common import children
from vllm_structured_plugin.common.errors import RefusalError, refusal
from vllm_structured_plugin.serving import protocol
from vllm_structured_plugin.serving.affinity import History
from vllm_structured_plugin.serving.protocol import Reply, Setup

Result = TypeVar("Result")

# What a process gets for overflowing its stack or failing to allocate. Others come from outside.
_CRASH_SIGNALS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGILL, signal.SIGTRAP)
_STALLED_S = 120.0  # a process that gets no CPU time for this long is taken for lost
_MIN_WAIT_S = 0.02  # its CPU time is read in ticks of 10 ms
_MAX_WAIT_S = 5.0
_EXIT_POLL_S = 0.005
# Its caches and its heap keep memory from past jobs. 500 tools leave less than half of this.
_MAX_GROWTH_BYTES = 128 * 2**20


class LostProcessError(Exception):
    """The process is gone or stuck, through no fault of its job."""


class ProcessHandle(asyncio.Protocol, Generic[Result]):
    """Once it has been sent a job, it belongs to the compiler's thread."""

    def __init__(self, setup: Setup) -> None:
        """Starts the process, and does not wait for it. Raises OSError."""
        self._socket, theirs = socket.socketpair()
        with theirs:
            # With one seed, every rank compiles the same program.
            module = f"{__package__}.process"
            self._child = children.start(module, theirs.fileno(), PYTHONHASHSEED="0")
        self.history = History()
        self._setup = setup
        self._transport: asyncio.Transport | None = None
        self._received = bytearray()
        self._when_ready: Reply | None = None
        self._latest: Reply | None = None
        self._is_working = False
        self._waiter: asyncio.Future[None] | None = None

    @property
    def is_alive(self) -> bool:
        return self._child.poll() is None

    @property
    def is_reusable(self) -> bool:
        if self._is_working or self._latest is None or self._when_ready is None:
            return False
        return self._latest.resident_bytes - self._when_ready.resident_bytes < _MAX_GROWTH_BYTES

    async def send(self, job: object) -> None:
        self._is_working = True
        if self._transport is None:
            loop = asyncio.get_running_loop()
            self._transport, _ = await loop.connect_accepted_socket(lambda: self, self._socket)
            self._transport.write(protocol.encode(self._setup))
        self._transport.write(protocol.encode(job))

    async def ends_within(self, cpu_s: float) -> bool:
        """Wait until the job has ended, or has taken that much CPU time. Start-up is not counted.

        Raises LostProcessError.
        """
        job_s = 0.0
        process_s = 0.0
        progressed_at = time.monotonic()
        while job_s < cpu_s:
            # A job has one thread, so it cannot use up its time any sooner.
            await self._wait(min(max(cpu_s - job_s, _MIN_WAIT_S), _MAX_WAIT_S))
            if not self._is_working or not self.is_alive:
                return True
            before_s = process_s
            process_s = self._process_cpu_s()
            if process_s > before_s:
                progressed_at = time.monotonic()
            elif time.monotonic() - progressed_at > _STALLED_S:
                raise LostProcessError("it has stalled")
            if self._latest is not None:
                job_s = process_s - self._latest.cpu_s
        return False

    def result(self) -> Result:
        """Of a job that has ended. Raises RefusalError or LostProcessError."""
        if self._is_working or self._latest is None:
            raise self._cause_of_death()
        outcome = self._latest.outcome
        self._latest = self._latest._replace(outcome=None)  # an idle process holds on to nothing
        if isinstance(outcome, RefusalError):
            raise outcome
        return cast("Result", outcome)

    def kill(self) -> None:
        """Does not wait: a large process on a busy host takes a while to go."""
        self._child.kill()
        if self._transport is None:
            self._socket.close()
        else:
            self._transport.abort()

    def wait(self) -> None:
        self._child.wait()

    async def reap(self) -> None:
        """`wait` for a thread that has other work."""
        while self.is_alive:
            await asyncio.sleep(_EXIT_POLL_S)

    def data_received(self, data: bytes) -> None:
        self._received += data
        while (pickled := protocol.take(self._received)) is not None:
            self._latest = pickle.loads(pickled)
            if self._when_ready is None:
                self._when_ready = self._latest
            else:
                self._is_working = False
                self._wake()

    def connection_lost(self, exc: Exception | None) -> None:
        self._wake()

    async def _wait(self, seconds: float) -> None:
        """Until something happens, or for that long."""
        assert self._transport is not None, "a job has been sent"
        if not self._is_working:
            return
        if self._transport.is_closing():  # its exit status follows
            seconds = _EXIT_POLL_S
        loop = asyncio.get_running_loop()
        self._waiter = loop.create_future()
        timer = loop.call_later(seconds, self._wake)
        try:
            await self._waiter
        finally:
            timer.cancel()

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def _process_cpu_s(self) -> float:
        try:
            times = psutil.Process(self._child.pid).cpu_times()
        except psutil.Error:  # it has just gone
            return 0.0
        return float(times.user + times.system)

    def _cause_of_death(self) -> RefusalError | LostProcessError:
        status = self._child.returncode
        if self._when_ready is None:
            return LostProcessError(f"it ended at start-up, with status {status}")
        if status == -signal.SIGPROF:
            reason = (
                f"took over {self._setup.limits.compile_timeout_s:g} s to compile (server option "
                '"compile_timeout_s"). Make it smaller or simpler.'
            )
            return refusal("timeout", reason)
        if status > 0 or -status in _CRASH_SIGNALS:
            reason = (
                "stopped the compiler, by nesting too deeply or by needing more memory than the "
                'server option "compile_memory_bytes" allows. Make it smaller or simpler.'
            )
            return refusal("crash", reason)
        return LostProcessError(f"it ended with status {status}")
