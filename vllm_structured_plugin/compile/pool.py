"""Compiles in other processes, where a crash is survivable and the GIL is not the scheduler's."""

from __future__ import annotations

import os
import socket
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from threading import Lock
from typing import Any, get_args

from vllm_structured_plugin.compile.lanes import Lane
from vllm_structured_plugin.compile.route import Source, Translation
from vllm_structured_plugin.config import Options
from vllm_structured_plugin.constraint import Constraint
from vllm_structured_plugin.engines.matcher import EngineName
from vllm_structured_plugin.errors import RefusalError, refusal
from vllm_structured_plugin.vocabulary import Vocabulary

# Every job starts in the quick lane. One that outstays it moves to the slow lane or, if that
# lane is full, is stopped and waits its turn there.
_QUICK_LANE, _SLOW_LANE, _MOST_WAITING, _QUICK_S = 2, 3, 32, 0.15
_LOADING_S = 300.0
# Only a job this slow is demoted: priority cannot be raised again, so its worker is then lost,
# and with it the patterns and tools that it had cached.
_PATIENCE_S, _LOWEST_PRIORITY = 1.0, 19
_STOPPED = object()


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
                [sys.executable, "-P", "-m", f"{__package__}.process", str(theirs.fileno())],
                env=environment,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        self.connection = Connection(ours.detach())
        self.thread_id: int | None = None  # of the thread that compiles, once it is ready
        self.is_demoted = False

    @property
    def is_alive(self) -> bool:
        return self._child.poll() is None

    def receive(self, seconds: float) -> Any:
        if not self.connection.poll(min(max(seconds, 0), 1e6)):
            raise TimeoutError
        return self.connection.recv()

    def demote(self) -> None:
        self.is_demoted = True
        with suppress(OSError):  # on Linux, each thread has its own priority
            os.setpriority(os.PRIO_PROCESS, self.thread_id or self._child.pid, _LOWEST_PRIORITY)

    def kill(self) -> None:
        self._child.kill()
        self._child.wait()


class _Pool:
    """The workers for our own compiler, or for one engine, which takes seconds to load."""

    def __init__(self, limits: Options, engine: tuple[EngineName, Vocabulary] | None) -> None:
        self._limits = limits
        self._engine = engine
        self._quick, self._slow = Lane(1 if engine else _QUICK_LANE), Lane(_SLOW_LANE)
        self._lock = Lock()
        self._idle = [] if engine else [_Process()]
        self._all = set(self._idle)
        self._closed = False

    def run(self, job: Constraint | Source) -> Any:
        self._quick.enter()
        reply = self._attempt(job, self._quick)
        if reply is _STOPPED:
            if not self._slow.enter(_MOST_WAITING):
                raise refusal("busy", "is slow to compile, and so are too many others. Try later.")
            reply = self._attempt(job, self._slow)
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

    def _attempt(self, job: Constraint | Source, lane: Lane) -> Any:
        """Leaves the lane that it is given."""
        process, reply, seconds = None, _STOPPED, self._limits.compile_timeout_s
        try:
            process = self._borrow()
            if process.thread_id is None:
                process.connection.send((self._limits, self._engine))
                process.thread_id = process.receive(_LOADING_S)
            process.connection.send(job)
            if lane is self._quick and not process.connection.poll(_QUICK_S):
                if not self._slow.enter(most_waiting=0):
                    return _STOPPED
                lane.leave()
                lane, seconds = self._slow, seconds - _QUICK_S
            patience = min(_PATIENCE_S, max(seconds, 0))
            if lane is self._slow and not self._engine and not process.connection.poll(patience):
                process.demote()
                seconds -= patience
            reply = process.receive(seconds)
            return reply
        except TimeoutError:
            reason = (
                f"took over {self._limits.compile_timeout_s:g} s to compile (server option "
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
            if process:
                self._give_back(process, reusable=reply is not _STOPPED and not process.is_demoted)
            lane.leave()

    def _borrow(self) -> _Process:
        with self._lock:
            if self._closed:
                raise refusal("busy", "was not compiled, because the server is shutting down.")
            while self._idle:
                if (process := self._idle.pop()).is_alive:
                    return process
                self._all.discard(process)
            process = _Process()
            self._all.add(process)
            return process

    def _give_back(self, process: _Process, *, reusable: bool) -> None:
        with self._lock:
            if reusable and not self._closed and len(self._idle) < (1 if self._engine else 2):
                self._idle.append(process)
                return
            self._all.discard(process)
            if not (self._closed or self._engine or self._idle):  # start the next one early
                self._idle.append(_Process())
                self._all.update(self._idle)
        process.kill()
        with suppress(OSError):
            process.connection.close()


class Sandbox:
    def __init__(self, vocabulary: Vocabulary, limits: Options) -> None:
        self._own = _Pool(limits, None)
        self._engines = {name: _Pool(limits, (name, vocabulary)) for name in get_args(EngineName)}

    def translate(self, constraint: Constraint) -> Translation:
        """Blocks until the constraint is compiled, or raises RefusalError."""
        found: Translation = self._own.run(constraint)
        while isinstance(found.target, Source):
            try:
                prepared = self._engines[found.target.engine].run(found.target)
            except RefusalError as error:
                if found.fallback is None or error.problems[0].category == "busy":
                    raise
                if isinstance(found.fallback, RefusalError):
                    raise found.fallback from None
                found = found.fallback
            else:
                return replace(found, target=prepared, fallback=None)
        return found

    def close(self) -> None:
        for pool in (self._own, *self._engines.values()):
            pool.close()
