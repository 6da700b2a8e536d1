"""Makes `AsyncLLM` wait for a request's compile off the event loop."""

from __future__ import annotations

import copy
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from vllm.sampling_params import SamplingParams

from vllm_structured_plugin.integration.compat import patch_points, patching
from vllm_structured_plugin.integration.frontend import aborts, prompts
from vllm_structured_plugin.integration.frontend.admission import Admission
from vllm_structured_plugin.integration.frontend.reasoning_room import Hints
from vllm_structured_plugin.integration.shared import messages, selection
from vllm_structured_plugin.integration.shared.request_log import RequestLog

if TYPE_CHECKING:
    from vllm.engine.protocol import StreamingInput
    from vllm.inputs import EngineInput, PromptType
    from vllm.pooling_params import PoolingParams
    from vllm.v1.engine import EngineCoreRequest
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.engine.input_processor import InputProcessor
    from vllm.v1.engine.output_processor import RequestOutputCollector

    _Params = SamplingParams | PoolingParams
    _Turns = AsyncGenerator[StreamingInput, None]
    _Prompt = PromptType | EngineInput | EngineCoreRequest | _Turns


@patching.replaces(patch_points.ADD_REQUEST)
async def _add_request(
    stock: Callable[
        [AsyncLLM, str, _Prompt, _Params, bool | None, Mapping[str, object] | None],
        Awaitable[RequestOutputCollector],
    ],
    engine: AsyncLLM,
    request_id: str,
    prompt: _Prompt,
    params: _Params,
    reasoning_ended: bool | None,
    parser_arguments: Mapping[str, object] | None,
) -> RequestOutputCollector:
    """Wait for the compile first, since vLLM calls `process_inputs` on the event loop."""
    processor = engine.input_processor
    hints = Hints(reasoning_ended, parser_arguments)
    if not isinstance(params, SamplingParams) or not selection.is_selected(processor.vllm_config):
        return await stock(engine, request_id, prompt, params, *hints)
    log = RequestLog.of(params, request_id)
    if isinstance(prompt, AsyncGenerator):
        params = _copy_for_session(params)
        prompt = _prepared_turns(processor, prompt, log)
    if params.structured_outputs is not None:
        tokens = prompts.tokens_of(prompt)
        try:
            async with aborts.interrupting(engine, request_id):
                params = await _prepared(processor, params, log)
        except TimeoutError:
            return aborts.outputs(request_id, tokens, params)
        admission = Admission.attached(params)
        if admission and tokens:
            admission.check_reasoning_room(processor, tokens, hints)
    return await stock(engine, request_id, prompt, params, *hints)


async def _prepared(
    processor: InputProcessor, params: SamplingParams, log: RequestLog
) -> SamplingParams:
    """Return the parameters with an admission attached, whose checks will not block."""
    if params.structured_outputs is None:
        return params
    service = selection.front_end_service(processor)
    if service is None:
        return params
    admission = Admission.of(service, processor.vllm_config, params, log)
    carrier = copy.copy(params)  # the caller may use its own for other requests too
    admission.pin(carrier)
    log.attach(carrier)
    admission.attach(carrier)
    await admission.prepare()
    return carrier


async def _prepared_turns(processor: InputProcessor, turns: _Turns, log: RequestLog) -> _Turns:
    """Prepare each turn of streaming input, since it may bring a constraint of its own."""
    async for turn in turns:
        given = getattr(turn, "sampling_params", None)  # only streaming input needs the name
        if isinstance(given, SamplingParams):
            params = await _prepared(processor, _copy_for_session(given), log)
            yield replace(turn, sampling_params=params)
        else:
            yield turn


def _copy_for_session(params: SamplingParams) -> SamplingParams:
    """Copy the parameters in vLLM's stead, since its own copy would lose the attachments."""
    private = params.clone()
    private.skip_clone = True
    messages.set_dropped_by(private, messages.BY_NOBODY)
    return private
