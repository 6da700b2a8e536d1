"""Lets `AsyncLLM.abort` end a request that waits for its compile, which vLLM does not know yet."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

from vllm.outputs import CompletionOutput, RequestOutput
from vllm.v1.engine.output_processor import RequestOutputCollector

from vllm_structured_plugin.integration.compat import patch_points, patching

if TYPE_CHECKING:
    from vllm.sampling_params import SamplingParams
    from vllm.v1.engine.async_llm import AsyncLLM

# A timeout with no deadline is asyncio's way to interrupt one block of a task from outside.
_waiting: dict[tuple[AsyncLLM, str], set[asyncio.Timeout]] = {}


@asynccontextmanager
async def interrupting(engine: AsyncLLM, request_id: str) -> AsyncIterator[None]:
    """Raise TimeoutError if the request is aborted within the block."""
    async with asyncio.timeout(None) as interruption:
        with_this_id = _waiting.setdefault((engine, request_id), set())
        with_this_id.add(interruption)
        try:
            yield
        finally:
            with_this_id.remove(interruption)
            if not with_this_id:
                del _waiting[engine, request_id]


def outputs(request_id: str, prompt: list[int], params: SamplingParams) -> RequestOutputCollector:
    """Return the outputs that vLLM gives a request that is aborted before its first token."""
    samples = [
        CompletionOutput(index, "", [], None, None, finish_reason="abort")
        for index in range(params.n)
    ]
    collector = RequestOutputCollector(params.output_kind, request_id)
    collector.put(RequestOutput(request_id, None, prompt, None, samples, finished=True))
    return collector


@patching.replaces(patch_points.ABORT)
def _abort(
    stock: Callable[[AsyncLLM, list[str], bool | None], Awaitable[None]],
    engine: AsyncLLM,
    request_id: str | Iterable[str],
    internal: bool | None,
) -> Awaitable[None]:
    request_ids = [request_id] if isinstance(request_id, str) else list(request_id)
    if not internal:  # a request gets its internal id later
        for aborted in request_ids:
            for interruption in _waiting.get((engine, aborted), ()):
                if not interruption.expired():
                    interruption.reschedule(0)
    return stock(engine, request_ids, internal)
