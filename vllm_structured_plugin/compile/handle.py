"""The server's end of one compile process. `process.py` is the other end.

They exchange pickles over a socket. The server sends a `Setup`, and gets a thread id back when the
process is ready. From then on each job gets one reply: its result, or a RefusalError.
"""

from __future__ import annotations

import os
import socket
import subprocess
import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Generic, NamedTuple, TypeVar

from vllm_structured_plugin.compile_limits import Limits
from vllm_structured_plugin.engines.matcher import LibraryName
from vllm_structured_plugin.errors import RefusalError
from vllm_structured_plugin.vocabulary import Vocabulary

Job = TypeVar("Job")
Result = TypeVar("Result")

_START_UP_TIMEOUT_S = 300.0  # start-up does not count towards a compile's deadline
_LONGEST_POLL_S = 1e6  # poll(2) takes milliseconds in a C int, and `compile_timeout_s` is unbounded
_LOWEST_PRIORITY = 19  # the highest nice value


class LibrarySetup(NamedTuple):
    name: LibraryName
    vocabulary: Vocabulary


class Setup(NamedTuple):
    limits: Limits
    library: LibrarySetup | None  # None for a process that runs our own compiler


class ProcessHandle(Generic[Job, Result]):
    """Talking to a process that has died raises EOFError or OSError."""

    def __init__(self, setup: Setup) -> None:
        """Starts the process, and does not wait for it."""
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
        self._connection = Connection(ours.detach())
        self._setup = setup
        self._thread_id: int | None = None  # of the thread that compiles, once it is ready
        self.has_lowest_priority = False

    @property
    def is_alive(self) -> bool:
        return self._child.poll() is None

    def send(self, job: Job) -> None:
        """The first job waits for the process to be ready, and may raise TimeoutError."""
        if self._thread_id is None:
            self._connection.send(self._setup)
            if not self.replies_within(_START_UP_TIMEOUT_S):
                raise TimeoutError
            self._thread_id = self._connection.recv()
        self._connection.send(job)

    def replies_within(self, seconds: float) -> bool:
        """Waits for the reply, and leaves it unread."""
        return self._connection.poll(min(max(seconds, 0), _LONGEST_POLL_S))

    def receive(self, seconds: float) -> Result | RefusalError:
        if not self.replies_within(seconds):
            raise TimeoutError
        reply: Result | RefusalError = self._connection.recv()
        return reply

    def lower_priority(self) -> None:
        """For good: without privileges, a priority cannot be raised again."""
        self.has_lowest_priority = True
        with suppress(OSError):  # on Linux, each thread has its own priority
            os.setpriority(os.PRIO_PROCESS, self._thread_id or self._child.pid, _LOWEST_PRIORITY)

    def kill(self) -> None:
        """Any thread may call this. One that is waiting for a reply wakes up with an error."""
        self._child.kill()
        self._child.wait()

    def disconnect(self) -> None:
        """Only when no other thread is using the process."""
        with suppress(OSError):
            self._connection.close()
