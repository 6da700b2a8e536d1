"""The process that takes requests: what it does before they reach the engine."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cache
from typing import Any

from vllm_structured_plugin.errors import OptionError, RefusalError
from vllm_structured_plugin.integration import (
    beam_search,
    metrics,
    responses_api,
    seams,
    selection,
    streams,
    tool_calls,
    validation,
)
from vllm_structured_plugin.service import Service


def start(processor: Any) -> None:
    selection.note(processor.vllm_config)
    _service(processor)  # so that the first request does not wait for it


@cache
def install() -> None:
    for part in (validation, streams, beam_search, tool_calls, responses_api):
        part.install()
    metrics.install_receiver()
    seams.wrap("vllm.v1.engine.input_processor:InputProcessor.process_inputs", _process, "self")
    seams.wrap(
        "vllm.v1.engine.async_llm:AsyncLLM.add_request",
        _add_request,
        *("self", "request_id", "prompt", "params"),
    )


def _service(processor: Any) -> Service | None:
    if not selection.is_selected(processor.vllm_config) or processor.tokenizer is None:
        return None
    config = processor.structured_outputs_config
    return selection.service(config, processor.model_config, processor.tokenizer)


async def _add_request(
    stock: Callable[..., Awaitable[Any]],
    engine: Any,
    request_id: str,
    prompt: Any,
    params: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """vLLM validates on the event loop, so wait here until that will find all in the cache."""
    processor = engine.input_processor
    if getattr(params, "structured_outputs", None) and (service := _service(processor)):
        with suppress(RefusalError, OptionError):  # validation raises it again, in vLLM's terms
            future = validation.submit(service, params, processor.structured_outputs_config)
            compiled = future.result() if future.done() else await asyncio.wrap_future(future)
            steered = service.options.for_request(params.extra_args).finish_within_budget
            if steered and compiled.tokens_needed is None:
                await asyncio.to_thread(service.tokens_needed, compiled)
    return await stock(engine, request_id, prompt, params, *args, **kwargs)


def _process(stock: Callable[..., Any], processor: Any, *args: Any, **kwargs: Any) -> Any:
    """By now the request has its own copy of the parameters, and `max_tokens` is settled."""
    request = stock(processor, *args, **kwargs)
    params = request.sampling_params
    if params is None or not (service := _service(processor)):
        return request
    if params.structured_outputs is None:
        if service.options.align_all_streams:
            streams.ask_for_alignment(params)
        return request
    with validation.as_validation_error(service):
        compiled = validation.submit(service, params, processor.structured_outputs_config).result()
        if service.options.for_request(params.extra_args).finish_within_budget:
            room = processor.model_config.max_model_len - len(request.prompt_token_ids or ())
            service.check_budget(compiled, min(params.max_tokens, room))
    # A special token may spell markup, or just the end of it, and the text must not lack that.
    if compiled.spells_special or params.structured_outputs.structural_tag is not None:
        streams.show_special_tokens(params, service.vocabulary)
    return request
