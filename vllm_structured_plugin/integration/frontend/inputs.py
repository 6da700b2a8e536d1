"""The process that takes requests: what it does before they reach the engine."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING

from vllm.sampling_params import SamplingParams
from vllm.utils import length_from_prompt_token_ids_or_embeds

from vllm_structured_plugin.integration.frontend import (
    beam_search,
    responses_api,
    routes,
    streams,
    validation,
)
from vllm_structured_plugin.integration.frontend.admission import Admission
from vllm_structured_plugin.integration.shared import (
    metrics,
    near_misses,
    patching,
    requirements,
    selection,
)
from vllm_structured_plugin.integration.shared.patch_points import FrontEnd
from vllm_structured_plugin.integration.shared.request_log import RequestLog

if TYPE_CHECKING:
    from vllm.engine.protocol import StreamingInput
    from vllm.pooling_params import PoolingParams
    from vllm.v1.engine import EngineCoreRequest
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.engine.input_processor import InputProcessor
    from vllm.v1.engine.output_processor import RequestOutputCollector


@cache
def install() -> None:
    requirements.check(requirements.FRONT_END)
    for part in (validation, streams, beam_search, responses_api, routes):
        part.install()
    metrics.install_receiver()
    patching.wrap(FrontEnd.PROCESS_INPUTS, _process)
    patching.wrap(FrontEnd.ADD_REQUEST, _add_request)


def start(processor: InputProcessor) -> None:
    selection.note(processor.vllm_config)
    metrics.start_at_zero(processor.vllm_config.parallel_config)
    selection.front_end_service(processor)  # so that the first request does not wait for it


async def _add_request(
    stock: Callable[..., Awaitable[RequestOutputCollector]],
    engine: AsyncLLM,
    request_id: str,
    prompt: object,
    params: SamplingParams | PoolingParams,
    *args: object,
    **kwargs: object,
) -> RequestOutputCollector:
    """vLLM validates on the event loop, so wait here until that will find all in the cache."""
    processor = engine.input_processor
    if isinstance(params, SamplingParams) and selection.is_selected(processor.vllm_config):
        log = RequestLog.of(params, request_id)
        if isinstance(prompt, AsyncGenerator):
            params = _private_copy(params, log)
            prompt = _prepared_turns(processor, prompt, log)
        await _prepare(processor, params, log)
    return await stock(engine, request_id, prompt, params, *args, **kwargs)


async def _prepare(processor: InputProcessor, params: SamplingParams, log: RequestLog) -> None:
    if params.structured_outputs and (service := selection.front_end_service(processor)):
        await Admission(service, processor.vllm_config, params, log).prepare()


async def _prepared_turns(
    processor: InputProcessor, turns: AsyncGenerator[StreamingInput, None], log: RequestLog
) -> AsyncGenerator[StreamingInput, None]:
    """Each turn of streaming input may bring a constraint of its own."""
    async for turn in turns:
        if isinstance(turn.sampling_params, SamplingParams):
            turn = replace(turn, sampling_params=_private_copy(turn.sampling_params, log))
            await _prepare(processor, turn.sampling_params, log)
        yield turn


def _private_copy(params: SamplingParams, log: RequestLog) -> SamplingParams:
    """The caller may use its parameters for other requests too."""
    private = params.clone()
    private.skip_clone = True  # or vLLM would make another copy, without the log
    log.attach(private)
    return private


def _process(
    stock: Callable[..., EngineCoreRequest],
    processor: InputProcessor,
    request_id: str,
    prompt: object,
    params: SamplingParams | PoolingParams,
    *args: object,
    **kwargs: object,
) -> EngineCoreRequest:
    service = selection.front_end_service(processor)
    if not (service and isinstance(params, SamplingParams)):
        return stock(processor, request_id, prompt, params, *args, **kwargs)
    near_misses.check_request(params.extra_args)
    if params.structured_outputs is None:
        request = stock(processor, request_id, prompt, params, *args, **kwargs)
        if service.options.align_all_streams:
            streams.ask_for_alignment(request.sampling_params)
        return request

    admission = Admission(service, processor.vllm_config, params, RequestLog.of(params, request_id))
    compiled = admission.compile()  # before vLLM's validation, which is not told the request's id
    request = stock(processor, request_id, prompt, params, *args, **kwargs)
    admission.check_budget(
        length_from_prompt_token_ids_or_embeds(request.prompt_token_ids, request.prompt_embeds)
    )
    admission.accept()
    # A special token may spell markup, or just the end of it, and the text must not lack that.
    if compiled.spells_special or params.structured_outputs.structural_tag is not None:
        streams.show_special_tokens(request.sampling_params, service.vocabulary)
    return request
