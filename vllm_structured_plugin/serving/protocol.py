"""What the server and a compile process say to each other, as pickles on a private socket.

The server sends a `Setup`, and then jobs. The process sends one `Reply` when it is ready, and one
for each job.
"""

from __future__ import annotations

import pickle
import struct
from typing import NamedTuple

from vllm_structured_plugin.common.compile_limits import Limits
from vllm_structured_plugin.common.constraint import LibraryName
from vllm_structured_plugin.common.vocabulary import Vocabulary

HEADER = struct.Struct("Q")  # the length of the pickle that follows


class LibrarySetup(NamedTuple):
    name: LibraryName
    vocabulary: Vocabulary


class Setup(NamedTuple):
    limits: Limits
    is_brief: bool  # whether problems are cut down to what a server tells
    library: LibrarySetup | None  # None for a process that runs our own compiler


class Reply(NamedTuple):
    outcome: object  # a job's result, or its RefusalError
    cpu_s: float  # since the process started
    resident_bytes: int


def encode(message: object) -> bytes:
    pickled = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return HEADER.pack(len(pickled)) + pickled


def take(received: bytearray) -> bytearray | None:
    """Remove the first message's pickle from what has been received, if it is all there."""
    if len(received) < HEADER.size:
        return None
    (length,) = HEADER.unpack_from(received)
    end = HEADER.size + length
    if len(received) < end:
        return None
    pickled = received[HEADER.size : end]
    del received[:end]
    return pickled
