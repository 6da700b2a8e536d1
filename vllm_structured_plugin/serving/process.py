"""A compile process. It does one job at a time, and may be killed in the middle of any.

`handle.py` is the other end.
"""

from __future__ import annotations

import gc
import io
import mmap
import os
import pickle
import socket
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil

from vllm_structured_plugin.common import children
from vllm_structured_plugin.common.compile_limits import Limits
from vllm_structured_plugin.common.constraint import Constraint
from vllm_structured_plugin.common.errors import (
    RefusalError,
    host_fault,
    over_limit,
    refusal,
)
from vllm_structured_plugin.common.vocabulary import Vocabulary
from vllm_structured_plugin.compiler.translate import Translation, translate
from vllm_structured_plugin.serving.protocol import HEADER_BYTES, Setup, Usage
from vllm_structured_plugin.serving.truncation import truncated

# Our compiler recurses over a schema. The options bound how deeply; Python's defaults must not.
_STACK_BYTES = 512 * 2**20
_RECURSION_LIMIT = 100_000
_ALLOCATIONS_BETWEEN_COLLECTIONS = 50_000  # a compile builds many small objects, and keeps most
# The scheduler thread comes first. At 5 a compile still gets a quarter of a core that is busy.
_NICENESS = 5


def main() -> None:
    children.set_up_child()
    os.nice(_NICENESS)
    channel = socket.socket(fileno=int(sys.argv[1])).makefile("rwb")
    with suppress(EOFError, OSError, pickle.UnpicklingError):  # the parent has gone
        setup: Setup = pickle.load(channel)
        sys.setrecursionlimit(_RECURSION_LIMIT)
        threading.stack_size(_STACK_BYTES)
        gc.freeze()  # what has been loaded so far stays for good, and need not be scanned
        gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
        with ThreadPoolExecutor(1) as thread:  # only a new thread's stack can be given a size
            thread.submit(_serve, channel, setup).result()


def _serve(channel: io.BufferedRWPair, setup: Setup) -> None:
    outcome: Translation | RefusalError | None = None
    while True:
        usage = Usage(time.process_time(), psutil.Process().memory_info().rss)
        reply = pickle.dumps((outcome, usage))
        channel.write(len(reply).to_bytes(HEADER_BYTES) + reply)
        channel.flush()
        outcome = _outcome(pickle.load(channel), setup.limits, setup.vocabulary)
        if setup.truncates:
            outcome = truncated(outcome)


def _outcome(
    constraint: Constraint, limits: Limits, vocabulary: Vocabulary
) -> Translation | RefusalError:
    try:
        with children.limited(limits.compile_timeout_s, limits.compile_memory_bytes):
            return translate(constraint, limits, vocabulary)
    except RefusalError as error:
        # A new error has no traceback, which would hold all that was built.
        return RefusalError(*error.problems)
    except (MemoryError, SystemError):  # CPython raises either when it cannot allocate
        pass
    except Exception as error:
        traceback.print_tb(error.__traceback__)  # without the message, which may quote a client
        return refusal("crash", f"made the compiler fail with {type(error).__name__}.")
    if not _could_map(limits.compile_memory_bytes):
        return host_fault("is short of memory")
    what = "needs too much memory to compile"
    return over_limit(what, "compile_memory_bytes", limits.compile_memory_bytes)


def _could_map(size_bytes: int) -> bool:
    """Tell our own cap from a host that has no memory to give."""
    try:
        mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE).close()
    except OSError:
        return False
    return True


if __name__ == "__main__":
    main()
