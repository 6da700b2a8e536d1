"""Refuses a request over HTTP before the first byte of its answer.

vLLM's handlers return a stream before the engine has seen the request, and by the time that it
does, status 200 has been sent. So the generations that a handler sets up are recorded, and checked
before its stream is passed on. Nothing is read from the stream, which stays as vLLM made it.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from vllm.entrypoints.openai.chat_completion.protocol import BatchChatCompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.entrypoints.openai.responses.serving import OpenAIServingResponses
from vllm.entrypoints.serve.engine.protocol import ErrorResponse

from vllm_structured_plugin.integration.compat import patch_points, patching
from vllm_structured_plugin.integration.frontend import generations, prompts, repeats, validation
from vllm_structured_plugin.integration.frontend.admission import Admission
from vllm_structured_plugin.integration.frontend.generations import Generation
from vllm_structured_plugin.integration.frontend.reasoning_room import Hints
from vllm_structured_plugin.integration.shared import selection
from vllm_structured_plugin.integration.shared.request_log import RequestLog

if TYPE_CHECKING:
    from vllm.entrypoints.generate.base.serving import GenerateBaseServing
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.entrypoints.openai.completion.protocol import CompletionRequest
    from vllm.entrypoints.scale_out.token_in_token_out.protocol import GenerateRequest
    from vllm.inputs import EngineInput
    from vllm.sampling_params import SamplingParams

    _OpenAIRequest = ChatCompletionRequest | CompletionRequest | ResponsesRequest
    _AnyRequest = _OpenAIRequest | GenerateRequest | BatchChatCompletionRequest

_Answer = TypeVar("_Answer")


@patching.replaces(patch_points.HANDLER)
def _handle_with_cleanup(
    stock: Callable[
        [GenerateBaseServing, Awaitable[_Answer | ErrorResponse], _OpenAIRequest],
        Awaitable[_Answer | ErrorResponse],
    ],
    serving: GenerateBaseServing,
    awaitable: Awaitable[_Answer],
    request: _OpenAIRequest,
) -> Awaitable[_Answer | ErrorResponse]:
    """Check inside vLLM's clean-up, so that a refused decode frees its prefilled blocks."""
    return stock(serving, _checked_answer(serving, request, awaitable), request)


@patching.replaces(patch_points.BATCH_HANDLER)
def _handle(
    stock: Callable[[GenerateBaseServing, _AnyRequest], Awaitable[_Answer]],
    serving: GenerateBaseServing,
    request: _AnyRequest,
) -> Awaitable[_Answer | ErrorResponse]:
    return _checked_answer(serving, request, stock(serving, request))


@patching.replaces(patch_points.TOKENS_HANDLER)
def _handle_tokens(
    stock: Callable[[GenerateBaseServing, _AnyRequest], Awaitable[_Answer]],
    serving: GenerateBaseServing,
    request: GenerateRequest,
) -> Awaitable[_Answer | ErrorResponse]:
    params = request.sampling_params
    if request.output_mode == "tokens" and params.structured_outputs is not None:
        repeats.leave_to_derender(params, is_stream=bool(request.stream))
    return _handle(stock, serving, request)


@patching.replaces(patch_points.GENERATE)
@patching.replaces(patch_points.RESPONSE_GENERATION)
def _record(
    stock: Callable[
        [str, EngineInput, SamplingParams, bool | None, Mapping[str, object] | None], _Answer
    ],
    request_id: str,
    prompt: EngineInput,
    params: SamplingParams,
    reasoning_ended: bool | None,
    parser_arguments: Mapping[str, object] | None,
) -> _Answer:
    hints = Hints(reasoning_ended, parser_arguments)
    generations.record(request_id, params, partial(_check, prompt, params, hints))
    return stock(request_id, prompt, params, *hints)


async def _checked_answer(
    serving: GenerateBaseServing, request: _AnyRequest, handling: Awaitable[_Answer]
) -> _Answer | ErrorResponse:
    if not selection.is_selected(serving.input_processor.vllm_config):
        return await handling
    try:
        with generations.recording() as recorded:
            answer = await handling
            if not isinstance(answer, ErrorResponse):
                await _check_if_answered_early(serving, request, recorded)
        return answer
    except (validation.RefusedRequestError, validation.BusyServerError) as error:
        # Some routes log what is raised, and the message may quote the client. So return it.
        return serving.create_error_response(error)


async def _check_if_answered_early(
    serving: GenerateBaseServing, request: _AnyRequest, recorded: list[Generation]
) -> None:
    """Check a stream or a background response. Any other answer is checked already."""
    if isinstance(request, BatchChatCompletionRequest):
        return
    if isinstance(request, ResponsesRequest) and request.background:
        assert isinstance(serving, OpenAIServingResponses)
        await _check_or_withdraw(serving, request, recorded)
    elif request.stream:
        await _check_all(serving, recorded)


async def _check_all(serving: GenerateBaseServing, recorded: list[Generation]) -> None:
    for check, log in recorded.copy():  # a background response may add to the list meanwhile
        await check(serving, log)


async def _check(
    prompt: EngineInput,
    params: SamplingParams,
    hints: Hints,
    serving: GenerateBaseServing,
    log: RequestLog,
) -> None:
    processor = serving.input_processor
    config = processor.vllm_config
    if service := selection.front_end_service(processor):
        admission = Admission(service, config, params, log)
        admission.attach(params)
        await admission.prepare()
        admission.compile()
        admission.check_budget(serving._extract_prompt_len(prompt))
        if tokens := prompts.tokens_of(prompt):
            admission.check_reasoning_room(processor, tokens, hints)
    # What vLLM refuses for any backend, such as a constraint on a server with no tokenizer.
    with validation.already_compiled(params):
        params._validate_structured_outputs(
            model_config=config.model_config,
            structured_outputs_config=config.structured_outputs_config,
            tokenizer=processor.tokenizer,
        )


async def _check_or_withdraw(
    serving: OpenAIServingResponses, request: ResponsesRequest, recorded: list[Generation]
) -> None:
    """Check a background response, which is stored and started already. On failure, undo that."""
    task = serving.background_tasks.get(request.request_id)
    try:
        await _check_all(serving, recorded)
    except BaseException:  # a refusal, or the client has gone without learning the response's id
        if task:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)
        for store in (serving.response_store, serving.msg_store, serving.event_store):
            store.pop(request.request_id, None)
        raise
