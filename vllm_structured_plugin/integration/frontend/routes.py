"""Refuses a request over HTTP before the first byte of its answer.

vLLM's handlers return a stream before the engine has seen the request, and by the time that it
does, status 200 has been sent. So the generations that a handler sets up are noted, and checked
before its stream is passed on. Nothing is read from the stream, which stays as vLLM made it.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.sampling_params import BeamSearchParams, SamplingParams

from vllm_structured_plugin.integration.frontend import beam_search, responses_api
from vllm_structured_plugin.integration.frontend.admission import Admission
from vllm_structured_plugin.integration.frontend.validation import RefusedRequestError
from vllm_structured_plugin.integration.shared import patching, selection
from vllm_structured_plugin.integration.shared.patch_points import FrontEnd
from vllm_structured_plugin.integration.shared.request_log import RequestLog

if TYPE_CHECKING:
    from pydantic import BaseModel
    from vllm.entrypoints.generate.base.serving import GenerateBaseServing
    from vllm.entrypoints.serve.engine.serving import BaseServing
    from vllm.inputs import EngineInput

_Answer = TypeVar("_Answer")


@dataclass(frozen=True)
class _Generation:
    prompt: EngineInput
    params: SamplingParams | BeamSearchParams
    log: RequestLog


# The constrained generations of the request that this task handles: one for each prompt.
_generations: ContextVar[list[_Generation]] = ContextVar("generations")


def install() -> None:
    # Chat, completions, responses, and Anthropic's and Cohere's routes all pass through this.
    patching.wrap(FrontEnd.HANDLER, _handle_with_cleanup)
    patching.wrap(FrontEnd.TOKENS_HANDLER, _handle)
    patching.wrap(FrontEnd.BATCH_HANDLER, _handle)
    patching.wrap(FrontEnd.LOG_INPUTS, _note_inputs)
    # The Responses API logs its inputs only once its stream is read.
    patching.wrap(FrontEnd.RESPONSE_GENERATION, _note_response)


def _handle_with_cleanup(
    stock: Callable[..., Awaitable[_Answer]],
    serving: GenerateBaseServing,
    awaitable: Awaitable[_Answer],
    request: BaseModel,
    *args: object,
    **kwargs: object,
) -> Awaitable[_Answer]:
    """Inside vLLM's clean-up, so that a refused decode leg frees its prefilled blocks."""
    return stock(serving, _answer(serving, request, awaitable), request, *args, **kwargs)


def _handle(
    stock: Callable[..., Awaitable[_Answer]],
    serving: GenerateBaseServing,
    request: BaseModel,
    *args: object,
    **kwargs: object,
) -> Awaitable[_Answer | ErrorResponse]:
    return _answer(serving, request, stock(serving, request, *args, **kwargs))


async def _answer(
    serving: GenerateBaseServing, request: BaseModel, handling: Awaitable[_Answer]
) -> _Answer | ErrorResponse:
    if not selection.is_selected(serving.engine_client.vllm_config):
        return await handling
    generations: list[_Generation] = []
    token = _generations.set(generations)
    try:
        answer = await handling
        if isinstance(answer, ErrorResponse):
            return answer
        if getattr(request, "background", False):
            async with responses_api.withdrawn_on_error(serving, request):
                await _check(serving, generations)
        elif getattr(request, "stream", False):
            await _check(serving, generations)
        return answer
    except RefusedRequestError as error:
        # Returned, since some routes log what is raised, and the message may quote the client.
        return serving.create_error_response(error)
    finally:
        _generations.reset(token)


async def _check(serving: GenerateBaseServing, generations: list[_Generation]) -> None:
    processor = serving.input_processor
    config = processor.vllm_config
    service = selection.front_end_service(processor)
    for generation in tuple(generations):  # a background response is running, and may add to them
        params = generation.params
        if isinstance(params, BeamSearchParams):
            await beam_search.admit(processor, params, generation.log)
            continue
        if service:
            admission = Admission(service, config, params, generation.log)
            await admission.prepare()
            admission.compile()
            admission.check_budget(serving._extract_prompt_len(generation.prompt))
        # What vLLM refuses for any backend, such as a constraint on a server with no tokenizer.
        params._validate_structured_outputs(
            config.model_config, config.structured_outputs_config, processor.tokenizer
        )


def _note_inputs(
    stock: Callable[..., None],
    serving: BaseServing,
    request_id: str,
    inputs: EngineInput,
    params: object,
    *args: object,
    **kwargs: object,
) -> None:
    _note(request_id, inputs, params)
    stock(serving, request_id, inputs, params, *args, **kwargs)


def _note_response(
    stock: Callable[..., _Answer],
    serving: BaseServing,
    request_id: str,
    engine_input: EngineInput,
    sampling_params: SamplingParams,
    *args: object,
    **kwargs: object,
) -> _Answer:
    _note(request_id, engine_input, sampling_params)
    return stock(serving, request_id, engine_input, sampling_params, *args, **kwargs)


def _note(request_id: str, prompt: EngineInput, params: object) -> None:
    generations = _generations.get(None)
    if generations is None or not isinstance(params, SamplingParams | BeamSearchParams):
        return
    if params.structured_outputs is None:
        return
    log = generations[0].log if generations else RequestLog(request_id)
    log.attach(params)
    generations.append(_Generation(prompt, params, log))
