"""Constrains the server's beam search, which would silently drop a request's constraint."""

from __future__ import annotations

import asyncio
import copy
from collections.abc import AsyncGenerator, Callable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Concatenate, ParamSpec, TypeVar, cast

from vllm_structured_plugin.common.json_types import JsonObject
from vllm_structured_plugin.integration.compat import patch_points, patching
from vllm_structured_plugin.integration.frontend import generations
from vllm_structured_plugin.integration.frontend.beam_search.constraint import (
    MAX_ALLOWED_IDS,
    BeamConstraint,
    admit,
)
from vllm_structured_plugin.integration.frontend.prompts import tokens_of
from vllm_structured_plugin.integration.shared import selection
from vllm_structured_plugin.integration.shared.messages import Attachment
from vllm_structured_plugin.integration.shared.request_log import RequestLog
from vllm_structured_plugin.runtime.table.bits import Bitmask, allowed_tokens, allows

if TYPE_CHECKING:
    from vllm.engine.protocol import EngineClient
    from vllm.entrypoints.generate.base.serving import GenerateBaseServing
    from vllm.entrypoints.generate.beam_search.online import BeamSearchOnlineMixin
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.entrypoints.openai.completion.protocol import CompletionRequest
    from vllm.inputs import EngineInput
    from vllm.outputs import CompletionOutput, RequestOutput
    from vllm.sampling_params import BeamSearchParams, SamplingParams
    from vllm.v1.engine.input_processor import InputProcessor

    _Outputs = AsyncGenerator[RequestOutput, None]
    _Search = Callable[[BeamSearchOnlineMixin, EngineInput, str, BeamSearchParams], _Outputs]

_Request = TypeVar("_Request", bound="ChatCompletionRequest | CompletionRequest")
_Rest = ParamSpec("_Rest")

# BeamSearchParams has no field for a request's options.
_EXTRA_ARGS: Attachment[JsonObject | None] = Attachment("extra_args")


async def _admit(
    processor: InputProcessor, params: BeamSearchParams, log: RequestLog
) -> BeamConstraint:
    structured = params.structured_outputs
    assert structured is not None
    admission = admit(processor, structured, _EXTRA_ARGS.get(params), log)
    await admission.prepare()
    return await asyncio.to_thread(BeamConstraint, processor, admission)


@patching.replaces(patch_points.CHAT_BEAM_PARAMS)
@patching.replaces(patch_points.COMPLETION_BEAM_PARAMS)
def _keep_constraint(
    stock: Callable[[_Request], BeamSearchParams], request: _Request
) -> BeamSearchParams:
    params = stock(request)
    params.structured_outputs = request.extract_structured_outputs()
    _EXTRA_ARGS.put(params, request.vllm_xargs)
    return params


@patching.replaces(patch_points.ONLINE_BEAM_SEARCH)
def _search(
    stock: _Search,
    serving: BeamSearchOnlineMixin,
    prompt: EngineInput,
    request_id: str,
    params: BeamSearchParams,
) -> _Outputs:
    """Run vLLM's own search, on a copy of the handler whose engine client obeys the constraint."""
    client = serving.engine_client
    processor = client.input_processor
    if params.structured_outputs is None or not selection.is_selected(processor.vllm_config):
        return stock(serving, prompt, request_id, params)
    admitted: BeamConstraint | None = None

    async def admit_early(_: GenerateBaseServing, log: RequestLog) -> None:
        nonlocal admitted
        admitted = await _admit(processor, params, log)

    async def search() -> _Outputs:
        constraint = admitted or await _admit(processor, params, RequestLog.of(params, request_id))
        generate = _constrained_steps(client.generate, constraint, len(tokens_of(prompt)))
        stand_in = SimpleNamespace(generate=generate, input_processor=processor)
        constrained = copy.copy(serving)
        constrained.engine_client = cast("EngineClient", stand_in)  # the search uses no more of it
        async for output in stock(constrained, prompt, request_id, params):
            yield output

    generations.record(request_id, params, admit_early)
    return search()


def _constrained_steps(
    generate: Callable[Concatenate[EngineInput, SamplingParams, _Rest], _Outputs],
    constraint: BeamConstraint,
    prompt_length: int,
) -> Callable[Concatenate[EngineInput, SamplingParams, _Rest], _Outputs]:
    async def step(
        beam: EngineInput, params: SamplingParams, /, *args: _Rest.args, **kwargs: _Rest.kwargs
    ) -> _Outputs:
        """Run one step of one beam, with only the candidates that the constraint allows."""
        bitmask = await asyncio.to_thread(constraint.mask_after, tokens_of(beam)[prompt_length:])
        allowed = allowed_tokens(bitmask)
        if allowed:
            params = params.clone()  # all beams share it
            params.allowed_token_ids = allowed[:MAX_ALLOWED_IDS]
        async for result in generate(beam, params, *args, **kwargs):
            _drop_forbidden_candidates(result.outputs[0], bitmask)
            yield result

    return step


def _drop_forbidden_candidates(output: CompletionOutput, bitmask: Bitmask) -> None:
    """Filter the logprobs, which list the model's top tokens whether allowed or not."""
    if output.logprobs:
        candidates = output.logprobs[0]
        output.logprobs = [
            {token: candidates[token] for token in candidates if allows(bitmask, token)}
        ]
