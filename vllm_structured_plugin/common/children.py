"""Starts one of this package's modules as a child process, and limits what it may use."""

from __future__ import annotations

import os
import resource
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

_MAX_TIMER_S = 10**8  # the most that `setitimer` takes everywhere


def start(module: str, descriptor: int, **variables: str) -> subprocess.Popen[bytes]:
    """Start a child that inherits the descriptor, and gets its number. Raises OSError."""
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",  # a library's host forks, which is not safe with threads
        **variables,
    }
    # Not `multiprocessing`: the engine core is a daemon, and those may not use it.
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, str(descriptor)],
        env=environment,
        stdin=subprocess.DEVNULL,
        pass_fds=[descriptor],
    )


def set_up_child() -> None:
    """A child calls this first."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the server, which stops us
    # This signal ends us at a deadline, whatever the server had set for it.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a crash leaves no core file


def set_deadline(cpu_s: float) -> None:
    """End this process with SIGPROF after so much more CPU time, or never if that is 0."""
    signal.setitimer(signal.ITIMER_PROF, min(cpu_s, _MAX_TIMER_S))


@contextmanager
def limited(cpu_s: float, memory_bytes: int) -> Iterator[None]:
    """Cap the CPU time that the block may take, and the memory that it may add."""
    usual_caps = resource.getrlimit(resource.RLIMIT_AS)
    _, hard_cap = usual_caps
    with suppress(OSError, ValueError):  # it is under a lower cap already
        cap = psutil.Process().memory_info().vms + memory_bytes
        resource.setrlimit(resource.RLIMIT_AS, (cap, hard_cap))
    set_deadline(cpu_s)
    try:
        yield
    finally:
        set_deadline(0)
        resource.setrlimit(resource.RLIMIT_AS, usual_caps)
