"""The messages between a compile process and its parent, which are pickles on a private socket.

The parent sends a `Setup` and then jobs. The process answers each with a `Reply`, which its length
precedes.
"""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

from vllm_structured_plugin.common.compile_limits import Limits
from vllm_structured_plugin.common.errors import RefusalError
from vllm_structured_plugin.common.vocabulary import Vocabulary
from vllm_structured_plugin.compiler.translate import Translation

HEADER_BYTES = 8


class Setup(NamedTuple):
    limits: Limits
    truncates: bool  # whether problems are cut down to what a server reports
    vocabulary: Vocabulary  # for the constraints that name tokens


class Usage(NamedTuple):
    cpu_s: float
    resident_bytes: int


Reply: TypeAlias = tuple[Translation | RefusalError | None, Usage]
