"""Beam search, which runs in the front end and asks for masks by its own route."""

from __future__ import annotations

import asyncio
import copy
from collections.abc import AsyncIterator, Callable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from vllm.entrypoints.generate.beam_search.utils import get_beam_search_eos_token_ids
from vllm.sampling_params import SamplingParams
from vllm.v1.structured_output.request import get_structured_output_key

from vllm_structured_plugin.errors import MatchError, refusal
from vllm_structured_plugin.integration.frontend.admission import Admission
from vllm_structured_plugin.integration.shared import near_misses, patching, selection
from vllm_structured_plugin.integration.shared.grammar import PluginGrammar
from vllm_structured_plugin.integration.shared.patch_points import FrontEnd
from vllm_structured_plugin.integration.shared.request_log import RequestLog
from vllm_structured_plugin.table.bits import allows

if TYPE_CHECKING:
    from vllm.sampling_params import BeamSearchParams, StructuredOutputsParams
    from vllm.v1.engine.input_processor import InputProcessor

# The sampler's limit. A beam's candidates are the model's top tokens that the constraint allows,
# and the best of this many allowed ones, so that it always has one.
_MOST_ALLOWED_IDS = 1024


def install() -> None:
    patching.wrap(FrontEnd.OFFLINE_BEAM_START, _start_offline)
    patching.wrap(FrontEnd.OFFLINE_BEAM_STEP, _keep_beams_alive)
    patching.wrap(FrontEnd.ONLINE_BEAM_SEARCH, _search_online)
    patching.wrap(FrontEnd.CHAT_BEAM_PARAMS, _keep_constraint)
    patching.wrap(FrontEnd.COMPLETION_BEAM_PARAMS, _keep_constraint)


class _Beams:
    """One search's constraint. To offline beam search it is the backend."""

    def __init__(
        self,
        processor: InputProcessor,
        structured: StructuredOutputsParams,
        extra_args: dict[str, object] | None,
        log: RequestLog,
    ) -> None:
        self._service = service = selection.service(
            processor.structured_outputs_config, processor.model_config, processor.tokenizer
        )
        near_misses.check_request(extra_args)
        params = SamplingParams(structured_outputs=structured, extra_args=extra_args)
        admission = Admission(service, processor.vllm_config, params, log)
        with admission.reporting():
            if admission.options.finish_within_budget:
                raise refusal(
                    "unsupported", '"finish_within_budget" does not work with beam search.'
                )
        self._compiled = admission.compile()
        admission.accept()
        self._ends = frozenset(
            get_beam_search_eos_token_ids(
                processor.generation_config_fields, service.vocabulary.eos
            )
        )
        self.words = service.vocabulary.words

    def compile_grammar(self, request_type: Any, grammar_spec: str) -> PluginGrammar:
        service = self._service
        return PluginGrammar(service.cursor(self._compiled, service.side_table, self._ends))

    def destroy(self) -> None:
        """The service outlives the search."""

    def mask(self, generated: list[int]) -> Any:
        row, service = np.zeros(self.words, np.int32), self._service
        with service.side_lock:
            cursor = service.cursor(self._compiled, service.side_table, self._ends)
            if cursor.accept(generated):
                cursor.fill(row)
        if cursor.failure:
            raise MatchError(cursor.failure)
        return row


async def admit(processor: InputProcessor, params: BeamSearchParams, log: RequestLog) -> _Beams:
    """Compile an online search's constraint off the event loop, or refuse it."""
    extra_args = getattr(params, "extra_args", None)
    return await asyncio.to_thread(_Beams, processor, params.structured_outputs, extra_args, log)


def _start_offline(
    stock: Callable[..., Any], llm: Any, structured_outputs: Any, tokenizer: Any
) -> Any:
    if not selection.is_selected(llm.llm_engine.vllm_config):
        return stock(llm, structured_outputs, tokenizer)
    log = RequestLog("(beam search)")  # only its steps have ids
    beams = _Beams(llm.llm_engine.input_processor, structured_outputs, None, log)
    bitmask = torch.zeros((1, beams.words), dtype=torch.int32)
    return beams, get_structured_output_key(structured_outputs), bitmask


def _keep_beams_alive(
    stock: Callable[..., Any], llm: Any, beams: Any, base_params: Any, backend: Any, *args: Any
) -> Any:
    entries = stock(llm, beams, base_params, backend, *args)
    for params, allowed in filter(None, entries if isinstance(backend, _Beams) else ()):
        params.allowed_token_ids = allowed[:_MOST_ALLOWED_IDS]
    return entries


def _keep_constraint(stock: Callable[..., Any], request: Any, *args: Any, **kwargs: Any) -> Any:
    """vLLM's server drops the constraint of a beam search without a word."""
    params = stock(request, *args, **kwargs)
    params.structured_outputs = request.extract_structured_outputs()
    params.extra_args = request.vllm_xargs
    return params


async def _search_online(
    stock: Callable[..., AsyncIterator[Any]],
    serving: Any,
    prompt: Any,
    request_id: str,
    params: Any,
    *args: Any,
    **kwargs: Any,
) -> AsyncIterator[Any]:
    client = serving.engine_client
    if params.structured_outputs and selection.is_selected(client.input_processor.vllm_config):
        beams = await admit(client.input_processor, params, RequestLog.of(params, request_id))
        skipped = len(_tokens(prompt))

        async def generate(
            beam: Any, sampling: Any, *args: Any, **kwargs: Any
        ) -> AsyncIterator[Any]:
            """One step of one beam, with only the candidates that the constraint allows."""
            row = await asyncio.to_thread(beams.mask, _tokens(beam)[skipped:])
            allowed = np.flatnonzero(np.unpackbits(row.view(np.uint8), bitorder="little"))
            if len(allowed) and not params.allowed_token_ids:
                sampling = sampling.clone()
                sampling.allowed_token_ids = allowed[:_MOST_ALLOWED_IDS].tolist()
            async for result in client.generate(beam, sampling, *args, **kwargs):
                if logprobs := result.outputs[0].logprobs:
                    kept = {token: p for token, p in logprobs[0].items() if allows(row, token)}
                    result.outputs[0].logprobs = [kept]
                yield result

        serving = copy.copy(serving)
        serving.engine_client = SimpleNamespace(
            generate=generate, input_processor=client.input_processor
        )
    async for output in stock(serving, prompt, request_id, params, *args, **kwargs):
        yield output


def _tokens(prompt: Any) -> list[int]:
    return list(prompt.get("decoder_prompt", prompt)["prompt_token_ids"])
