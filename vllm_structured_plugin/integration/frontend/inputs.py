"""Starts the front end, and admits each request on its way into an engine."""

from __future__ import annotations

import copy
from collections.abc import Callable
from contextlib import nullcontext
from typing import TYPE_CHECKING

from vllm.sampling_params import SamplingParams

from vllm_structured_plugin.common.vocabulary import Vocabulary
from vllm_structured_plugin.integration.compat import features, installation, patch_points, patching
from vllm_structured_plugin.integration.frontend import engine_metrics, validation
from vllm_structured_plugin.integration.frontend.admission import Admission
from vllm_structured_plugin.integration.shared import messages, metrics, near_misses, selection
from vllm_structured_plugin.integration.shared.request_log import RequestLog
from vllm_structured_plugin.serving.service import Service

if TYPE_CHECKING:
    from vllm.pooling_params import PoolingParams
    from vllm.v1.engine import EngineCoreRequest
    from vllm.v1.engine.input_processor import InputProcessor

    _Params = SamplingParams | PoolingParams


def start(processor: InputProcessor) -> None:
    metrics.start_at_zero(metrics.FRONT_END)
    if installation.loss_of(features.ENGINE_METRICS) is None:
        engine_metrics.start_at_zero(processor.vllm_config.parallel_config)
    # So that the first request waits for neither the service nor a compile process.
    if service := selection.front_end_service(processor):
        service.compiler.warm_up()


@patching.replaces(patch_points.PROCESS_INPUTS)
def _process_inputs(
    stock: Callable[[InputProcessor, str, _Params, bool], EngineCoreRequest],
    processor: InputProcessor,
    request_id: str,
    params: _Params,
    resumable: bool,
) -> EngineCoreRequest:
    """Every request passes here, online or offline."""
    service = selection.front_end_service(processor)
    admission = None
    if service is not None and isinstance(params, SamplingParams):
        near_misses.check_request(params.extra_args)
        if params.structured_outputs is not None:
            if resumable and messages.dropped_by(params) is None:
                params = copy.copy(params)
                messages.set_dropped_by(params, messages.BY_NOBODY)  # the turns share one text
            log = RequestLog.of(params, request_id)
            admission = Admission.of(service, processor.vllm_config, params, log)
            admission.compile()  # before vLLM's validation, which is not told the request's id

    with validation.already_compiled(params) if admission else nullcontext():
        request = stock(processor, request_id, params, resumable)
    own_params = request.sampling_params  # vLLM's copy of the caller's, which may be changed
    if own_params is None:
        return request
    messages.drop_private_keys(own_params)
    if service is None:
        return request
    if admission is not None:
        if resumable and (loss := installation.loss_of(features.STREAMING_INPUT)):
            admission.refuse(f"Streaming input cannot be constrained, since {loss}.")
        admission.check_budget(_prompt_length(request))
        _send_constrained(service, admission, own_params)
    elif service.options.align_all_streams:
        messages.ask_for_alignment(own_params)
    return request


def _prompt_length(request: EngineCoreRequest) -> int:
    if request.prompt_token_ids is not None:
        return len(request.prompt_token_ids)
    assert request.prompt_embeds is not None, "a prompt has tokens or embeddings"
    return len(request.prompt_embeds)


def _send_constrained(service: Service, admission: Admission, params: SamplingParams) -> None:
    assert params.structured_outputs is not None
    admission.accept()
    admission.send_with(params)
    messages.take_over_thinking_budget(params)
    # A special token may spell markup, or just the end of it, and the text must not lack that.
    tag = params.structured_outputs.structural_tag
    if admission.compile().spells_special if tag is None else not _is_only_text(tag):
        _show_special_tokens(params, service.vocabulary)


def _is_only_text(tag: str) -> bool:
    """Return whether a tag is free text and no more, as `call_tags.forbidden` writes most."""
    return tag.startswith('{"type": "structural_tag", "format": {"type": "any_text", "excludes"')


def _show_special_tokens(params: SamplingParams, vocabulary: Vocabulary) -> None:
    """Show them all but the stop tokens, which the client did not ask to see."""
    if params.skip_special_tokens:
        params.skip_special_tokens = False
        params.spaces_between_special_tokens = False
        messages.hide_tokens(params, sorted(params.all_stop_token_ids & vocabulary.special))
