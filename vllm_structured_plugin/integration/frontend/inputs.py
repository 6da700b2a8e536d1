"""Starts the front end, and admits each request on its way into an engine."""

from __future__ import annotations

import copy
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Concatenate, ParamSpec

from vllm.sampling_params import SamplingParams
from vllm.utils import length_from_prompt_token_ids_or_embeds

from vllm_structured_plugin.integration.frontend import (
    aborts,
    beam_search,
    overload,
    prompts,
    reasoning_room,
    responses_api,
    routes,
    stop_reasons,
    streams,
    validation,
)
from vllm_structured_plugin.integration.frontend.admission import Admission
from vllm_structured_plugin.integration.shared import (
    messages,
    metrics,
    near_misses,
    patching,
    requirements,
    selection,
)
from vllm_structured_plugin.integration.shared.patch_points import FrontEnd
from vllm_structured_plugin.integration.shared.request_log import RequestLog
from vllm_structured_plugin.service import Service

if TYPE_CHECKING:
    from vllm.engine.protocol import StreamingInput
    from vllm.inputs import EngineInput, PromptType
    from vllm.pooling_params import PoolingParams
    from vllm.v1.engine import EngineCoreRequest
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.engine.input_processor import InputProcessor
    from vllm.v1.engine.output_processor import RequestOutputCollector

    _Params = SamplingParams | PoolingParams
    _Prompt = PromptType | EngineInput
    _Turns = AsyncGenerator[StreamingInput, None]
    _AsyncPrompt = _Prompt | EngineCoreRequest | _Turns

_Rest = ParamSpec("_Rest")


@cache
def install() -> None:
    requirements.check(requirements.FRONT_END)
    validation.install()
    aborts.install()
    overload.install()
    streams.install()
    beam_search.install()
    responses_api.install()
    routes.install()
    stop_reasons.install_routes()
    metrics.install_receiver()
    patching.wrap(FrontEnd.PROCESS_INPUTS, _process_inputs)
    patching.wrap(FrontEnd.ADD_REQUEST, _add_request)
    requirements.check_loaded_classes()  # last, since patching loads them


def start(processor: InputProcessor) -> None:
    selection.register_engine(processor.vllm_config)
    metrics.start_at_zero(processor.vllm_config.parallel_config)
    # So that the first request waits for neither the service nor a compile process.
    if service := selection.front_end_service(processor):
        service.compiler.warm_up()


async def _add_request(
    stock: Callable[
        Concatenate[AsyncLLM, str, _AsyncPrompt, _Params, _Rest], Awaitable[RequestOutputCollector]
    ],
    engine: AsyncLLM,
    request_id: str,
    prompt: _AsyncPrompt,
    params: _Params,
    *args: _Rest.args,
    **kwargs: _Rest.kwargs,
) -> RequestOutputCollector:
    """vLLM calls `process_inputs` on the event loop, so do here the waiting that it would do."""
    processor = engine.input_processor
    if not isinstance(params, SamplingParams) or not selection.is_selected(processor.vllm_config):
        return await stock(engine, request_id, prompt, params, *args, **kwargs)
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
        admission = Admission.handed_on(params)
        if admission and tokens:
            admission.check_reasoning_room(processor, tokens, reasoning_room.Hints.among(kwargs))
    return await stock(engine, request_id, prompt, params, *args, **kwargs)


async def _prepared(
    processor: InputProcessor, params: SamplingParams, log: RequestLog
) -> SamplingParams:
    """The same parameters, carrying an admission whose checks will not block."""
    if params.structured_outputs is None:
        return params
    service = selection.front_end_service(processor)
    if service is None:
        return params
    admission = Admission.of(service, processor.vllm_config, params, log)
    carrier = copy.copy(params)  # the caller may use its own for other requests too
    admission.pin(carrier)
    log.attach(carrier)
    admission.hand_on(carrier)
    await admission.prepare()
    return carrier


async def _prepared_turns(processor: InputProcessor, turns: _Turns, log: RequestLog) -> _Turns:
    """Each turn of streaming input may bring a constraint of its own."""
    async for turn in turns:
        if isinstance(turn.sampling_params, SamplingParams):
            params = await _prepared(processor, _copy_for_session(turn.sampling_params), log)
            yield replace(turn, sampling_params=params)
        else:
            yield turn


def _copy_for_session(params: SamplingParams) -> SamplingParams:
    """The copy that vLLM makes for streaming input. Its own would lose what is attached."""
    private = params.clone()
    private.skip_clone = True
    return private


def _process_inputs(
    stock: Callable[Concatenate[InputProcessor, str, _Prompt, _Params, _Rest], EngineCoreRequest],
    processor: InputProcessor,
    request_id: str,
    prompt: _Prompt,
    params: _Params,
    *args: _Rest.args,
    **kwargs: _Rest.kwargs,
) -> EngineCoreRequest:
    """Every request passes here, online or offline."""
    service = selection.front_end_service(processor)
    admission = None
    if service is not None and isinstance(params, SamplingParams):
        near_misses.check_request(params.extra_args)
        if params.structured_outputs is not None:
            log = RequestLog.of(params, request_id)
            admission = Admission.of(service, processor.vllm_config, params, log)
            admission.compile()  # before vLLM's validation, which is not told the request's id

    with validation.already_compiled(params) if admission else nullcontext():
        request = stock(processor, request_id, prompt, params, *args, **kwargs)
    own_params = request.sampling_params  # vLLM's copy of the caller's, which may be changed
    if own_params is None:
        return request
    messages.drop_private_keys(own_params)
    if service is None:
        return request
    if admission is not None:
        length = length_from_prompt_token_ids_or_embeds(
            request.prompt_token_ids, request.prompt_embeds
        )
        admission.check_budget(length)
        _send_constrained(service, admission, own_params)
    elif service.options.align_all_streams:
        messages.ask_for_alignment(own_params)
    return request


def _send_constrained(service: Service, admission: Admission, params: SamplingParams) -> None:
    assert params.structured_outputs is not None
    admission.accept()
    admission.send_with(params)
    # A special token may spell markup, or just the end of it, and the text must not lack that.
    if admission.compile().spells_special or params.structured_outputs.structural_tag is not None:
        streams.show_special_tokens(params, service.vocabulary)
