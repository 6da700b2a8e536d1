"""Compiles in other processes, where a crash is survivable and the GIL is not the scheduler's."""

from __future__ import annotations

import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from threading import Lock, Semaphore

from vllm_structured_plugin.compile.protocol import Signal
from vllm_structured_plugin.compile.route import Translation
from vllm_structured_plugin.config import Options
from vllm_structured_plugin.constraint import Constraint
from vllm_structured_plugin.errors import Problem, RefusalError, refusal
from vllm_structured_plugin.vocabulary import Vocabulary

# Every compile starts in the quick lane. One that outstays it moves to the slow lane, or, if that
# is full, is stopped and waits its turn there. So slow compiles never queue ahead of small ones.
_QUICK_LANE, _SLOW_LANE, _QUICK_S = 4, 2, 0.15
_MOST_IDLE = 2
_LOADING_S = 300.0


class _Process:
    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
            "PYTHONHASHSEED": "0",  # every rank must compile the same program
            "CUDA_VISIBLE_DEVICES": "",
            "OMP_NUM_THREADS": "1",
        }
        # Not `multiprocessing`: the engine core is a daemon, and those may not use it.
        with theirs:
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.worker", str(theirs.fileno())],
                env=environment,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        self.connection = Connection(ours.detach())
        self.is_ready = False

    @property
    def is_alive(self) -> bool:
        return self._child.poll() is None

    def kill(self) -> None:
        self._child.kill()
        self._child.wait()


class _Lanes:
    """The place of one compile."""

    def __init__(self, quick: Semaphore, slow: Semaphore) -> None:
        self._slow, self._held = slow, quick
        quick.acquire()

    @property
    def is_quick(self) -> bool:
        return self._held is not self._slow

    def try_slow(self) -> bool:
        if moved := self._slow.acquire(blocking=False):
            self._held.release()
            self._held = self._slow
        return moved

    def await_slow(self) -> None:
        self._held.release()
        self._slow.acquire()
        self._held = self._slow

    def leave(self) -> None:
        self._held.release()


class Sandbox:
    def __init__(self, vocabulary: Vocabulary, limits: Options) -> None:
        self._vocabulary = vocabulary
        self._limits = limits
        self._quick, self._slow = Semaphore(_QUICK_LANE), Semaphore(_SLOW_LANE)
        self._lock = Lock()
        self._idle = [_Process()]
        self._all = set(self._idle)
        self._closed = False

    def translate(self, constraint: Constraint) -> Translation:
        """Blocks until the constraint is compiled, or raises RefusalError."""
        lanes = _Lanes(self._quick, self._slow)
        try:
            while (reply := self._attempt(constraint, lanes)) is None:
                lanes.await_slow()
        finally:
            lanes.leave()
        if isinstance(reply, RefusalError):
            raise reply
        return reply

    def close(self) -> None:
        with self._lock:
            self._closed = True
            running, idle, self._idle = list(self._all), self._idle, []
        for process in running:
            process.kill()
        for process in idle:
            process.connection.close()

    def _attempt(self, constraint: Constraint, lanes: _Lanes) -> Translation | RefusalError | None:
        process, reusable = self._borrow(), False
        try:
            reply = self._converse(process, constraint, lanes)
            reusable = reply is not None
            return reply
        except TimeoutError:
            reason = (
                f"took over {self._limits.compile_timeout_s:g} s to compile (server option "
                '"compile_timeout_s"). Make it smaller or simpler.'
            )
            return RefusalError(Problem("timeout", reason, keyword=constraint.kind))
        except (EOFError, OSError):
            reason = (
                "stopped the compiler, by nesting too deeply or by needing more memory than the "
                'server option "compile_memory_bytes" allows. Make it smaller or simpler.'
            )
            return RefusalError(Problem("crash", reason, keyword=constraint.kind))
        finally:
            self._give_back(process, reusable)

    def _converse(
        self, process: _Process, constraint: Constraint, lanes: _Lanes
    ) -> Translation | RefusalError | None:
        connection = process.connection
        if not process.is_ready:
            self._await(connection, _LOADING_S)
            process.is_ready = True
        connection.send((constraint, self._limits))
        while True:
            deadline = time.monotonic() + self._limits.compile_timeout_s
            outstayed = lanes.is_quick and not connection.poll(_QUICK_S)
            if outstayed and not lanes.try_slow():
                return None
            reply = self._await(connection, deadline - time.monotonic())
            if not isinstance(reply, Signal):
                return reply
            connection.send(self._vocabulary)
            self._await(connection, _LOADING_S)

    @staticmethod
    def _await(connection: Connection, seconds: float) -> Translation | RefusalError | Signal:
        if not connection.poll(min(max(seconds, 0), 1e6)):
            raise TimeoutError
        reply: Translation | RefusalError | Signal = connection.recv()
        return reply

    def _borrow(self) -> _Process:
        with self._lock:
            if self._closed:
                raise refusal("crash", "The server is shutting down.")
            while self._idle:
                if (process := self._idle.pop()).is_alive:
                    return process
                self._all.discard(process)
            process = _Process()
            self._all.add(process)
            return process

    def _give_back(self, process: _Process, reusable: bool) -> None:
        with self._lock:
            if reusable and not self._closed and len(self._idle) < _MOST_IDLE:
                self._idle.append(process)
                return
            self._all.discard(process)
        process.kill()
        with suppress(OSError):
            process.connection.close()
