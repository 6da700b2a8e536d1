"""What the sandbox and its worker say to each other, apart from jobs and their results."""

from __future__ import annotations

from enum import Enum, auto

from vllm_structured_plugin.config import Options
from vllm_structured_plugin.errors import RefusalError, over_limit


class Signal(Enum):
    READY = auto()  # the worker has loaded what it needs; the deadline runs from here
    NEEDS_VOCABULARY = auto()


def out_of_memory(limits: Options) -> RefusalError:
    what = "needs too much memory to compile"
    return over_limit(what, "compile_memory_bytes", limits.compile_memory_bytes)
