"""Refuses a request over HTTP before the first byte of its answer.

vLLM's handlers return a stream before the engine has seen the request, and by the time that it
does, status 200 has been sent. So the generations that a handler sets up are recorded, and checked
before its stream is passed on. Nothing is read from the stream, which stays as vLLM made it.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Concatenate, NamedTuple, ParamSpec, TypeVar

from vllm.entrypoints.openai.chat_completion.protocol import BatchChatCompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.entrypoints.openai.responses.serving import OpenAIServingResponses
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.sampling_params import BeamSearchParams, SamplingParams

from vllm_structured_plugin.integration.frontend import (
    prompts,
    reasoning_room,
    responses_api,
    validation,
)
from vllm_structured_plugin.integration.frontend.admission import Admission
from vllm_structured_plugin.integration.frontend.beam_search import online
from vllm_structured_plugin.integration.shared import patching, selection
from vllm_structured_plugin.integration.shared.messages import Attachment
from vllm_structured_plugin.integration.shared.patch_points import FrontEnd
from vllm_structured_plugin.integration.shared.request_log import RequestLog

if TYPE_CHECKING:
    from vllm.entrypoints.generate.base.serving import GenerateBaseServing
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.entrypoints.openai.completion.protocol import CompletionRequest
    from vllm.entrypoints.scale_out.token_in_token_out.protocol import GenerateRequest
    from vllm.entrypoints.serve.engine.serving import BaseServing
    from vllm.inputs import EngineInput, PromptType
    from vllm.v1.engine.async_llm import AsyncLLM

    _Params = SamplingParams | BeamSearchParams
    _OpenAIRequest = ChatCompletionRequest | CompletionRequest | ResponsesRequest
    _AnyRequest = _OpenAIRequest | GenerateRequest | BatchChatCompletionRequest

_Answer = TypeVar("_Answer")
_Request = TypeVar("_Request", bound="_AnyRequest")
_Serving = TypeVar("_Serving", bound="GenerateBaseServing")
_Rest = ParamSpec("_Rest")


class _Generation(NamedTuple):
    prompt: EngineInput
    params: _Params
    log: RequestLog


# The constrained generations of the request that this task handles: one for each prompt.
_generations: ContextVar[list[_Generation]] = ContextVar("generations")
_HINTS: Attachment[reasoning_room.Hints] = Attachment("reasoning")


def install() -> None:
    # Chat, completions, responses, and Anthropic's and Cohere's routes all pass through this.
    patching.wrap(FrontEnd.HANDLER, _handle_with_cleanup)
    patching.wrap(FrontEnd.TOKENS_HANDLER, _handle)
    patching.wrap(FrontEnd.BATCH_HANDLER, _handle)
    patching.wrap(FrontEnd.LOG_INPUTS, _record_inputs)
    patching.wrap(FrontEnd.GENERATE, _record_hints)
    # The Responses API logs its inputs only once its stream is read.
    patching.wrap(FrontEnd.RESPONSE_GENERATION, _record_response)


def _handle_with_cleanup(
    stock: Callable[
        Concatenate[GenerateBaseServing, Awaitable[_Answer | ErrorResponse], _OpenAIRequest, _Rest],
        Awaitable[_Answer | ErrorResponse],
    ],
    serving: GenerateBaseServing,
    awaitable: Awaitable[_Answer],
    request: _OpenAIRequest,
    *args: _Rest.args,
    **kwargs: _Rest.kwargs,
) -> Awaitable[_Answer | ErrorResponse]:
    """Inside vLLM's clean-up, so that a refused decode leg frees its prefilled blocks."""
    return stock(serving, _checked_answer(serving, request, awaitable), request, *args, **kwargs)


def _handle(
    stock: Callable[Concatenate[_Serving, _Request, _Rest], Awaitable[_Answer]],
    serving: _Serving,
    request: _Request,
    *args: _Rest.args,
    **kwargs: _Rest.kwargs,
) -> Awaitable[_Answer | ErrorResponse]:
    return _checked_answer(serving, request, stock(serving, request, *args, **kwargs))


async def _checked_answer(
    serving: GenerateBaseServing, request: _AnyRequest, handling: Awaitable[_Answer]
) -> _Answer | ErrorResponse:
    if not selection.is_selected(serving.engine_client.vllm_config):
        return await handling
    generations: list[_Generation] = []
    token = _generations.set(generations)
    try:
        answer = await handling
        if not isinstance(answer, ErrorResponse):
            await _check_if_answered_early(serving, request, generations)
        return answer
    except (validation.RefusedRequestError, validation.BusyServerError) as error:
        # Returned, since some routes log what is raised, and the message may quote the client.
        return serving.create_error_response(error)
    finally:
        _generations.reset(token)


async def _check_if_answered_early(
    serving: GenerateBaseServing, request: _AnyRequest, generations: list[_Generation]
) -> None:
    """Any other answer is complete, so its generations have passed the input processor."""
    if isinstance(request, BatchChatCompletionRequest):
        return
    if isinstance(request, ResponsesRequest) and request.background:
        assert isinstance(serving, OpenAIServingResponses)
        async with responses_api.withdrawn_on_error(serving, request):
            await _check_all(serving, generations)
    elif request.stream:
        await _check_all(serving, generations)


async def _check_all(serving: GenerateBaseServing, generations: list[_Generation]) -> None:
    # A copy, since a background response is running, and may add to the list.
    for prompt, params, log in generations.copy():
        if isinstance(params, BeamSearchParams):
            await online.admit_ahead(serving.input_processor, params, log)
        else:
            await _check(serving, prompt, params, log)


async def _check(
    serving: GenerateBaseServing, prompt: EngineInput, params: SamplingParams, log: RequestLog
) -> None:
    processor = serving.input_processor
    config = processor.vllm_config
    if service := selection.front_end_service(processor):
        admission = Admission(service, config, params, log)
        admission.hand_on(params)
        await admission.prepare()
        admission.compile()
        admission.check_budget(serving._extract_prompt_len(prompt))
        if (hints := _HINTS.get(params)) and (tokens := prompts.tokens_of(prompt)):
            admission.check_reasoning_room(processor, tokens, hints)
    # What vLLM refuses for any backend, such as a constraint on a server with no tokenizer.
    with validation.already_compiled(params):
        params._validate_structured_outputs(
            config.model_config, config.structured_outputs_config, processor.tokenizer
        )


def _record_inputs(
    stock: Callable[
        Concatenate[BaseServing, str, PromptType | EngineInput, _Params | None, _Rest], None
    ],
    serving: BaseServing,
    request_id: str,
    inputs: EngineInput,  # a raw prompt comes only without sampling parameters
    params: _Params | None,
    *args: _Rest.args,
    **kwargs: _Rest.kwargs,
) -> None:
    # Routes that generate nothing pass None, or pooling parameters.
    if isinstance(params, SamplingParams | BeamSearchParams):
        _record(request_id, inputs, params)
    stock(serving, request_id, inputs, params, *args, **kwargs)


def _record_hints(
    stock: Callable[Concatenate[AsyncLLM, _Rest], _Answer],
    engine: AsyncLLM,
    *args: _Rest.args,
    **kwargs: _Rest.kwargs,
) -> _Answer:
    """A handler generates right after it has logged the inputs."""
    if generations := _generations.get(None):
        _HINTS.put(generations[-1].params, reasoning_room.Hints.among(kwargs))
    return stock(engine, *args, **kwargs)


def _record_response(
    stock: Callable[
        Concatenate[OpenAIServingResponses, str, EngineInput, SamplingParams, _Rest], _Answer
    ],
    serving: OpenAIServingResponses,
    request_id: str,
    engine_input: EngineInput,
    sampling_params: SamplingParams,
    *args: _Rest.args,
    **kwargs: _Rest.kwargs,
) -> _Answer:
    _record(request_id, engine_input, sampling_params)
    _HINTS.put(sampling_params, reasoning_room.Hints.among(kwargs))
    return stock(serving, request_id, engine_input, sampling_params, *args, **kwargs)


def _record(request_id: str, prompt: EngineInput, params: _Params) -> None:
    generations = _generations.get(None)
    if generations is None or params.structured_outputs is None:
        return
    log = generations[0].log if generations else RequestLog(request_id)
    log.attach(params)
    generations.append(_Generation(prompt, params, log))
