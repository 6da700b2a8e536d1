"""Starts one of this package's modules as a child process."""

from __future__ import annotations

import os
import subprocess
import sys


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
