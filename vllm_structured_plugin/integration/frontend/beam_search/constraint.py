"""The constraint of one beam search: admitted once, and then asked about each beam."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from vllm.entrypoints.generate.beam_search.utils import get_beam_search_eos_token_ids
from vllm.sampling_params import SamplingParams

from vllm_structured_plugin.common.errors import MatchError
from vllm_structured_plugin.common.json_types import JsonObject
from vllm_structured_plugin.compiler.translate import Source
from vllm_structured_plugin.integration.frontend.admission import Admission
from vllm_structured_plugin.integration.shared import near_misses, selection
from vllm_structured_plugin.integration.shared.request_log import RequestLog
from vllm_structured_plugin.runtime.matcher import Matcher
from vllm_structured_plugin.runtime.table.bits import Bitmask
from vllm_structured_plugin.serving.service import Service

if TYPE_CHECKING:
    from vllm.sampling_params import StructuredOutputsParams
    from vllm.v1.engine.input_processor import InputProcessor

# MAX_NUM_ALLOWED_TOKEN_IDS in vLLM's sampler. Where the constraint allows more tokens, a step is
# given the first so many, so that a beam has a candidate even if it allows no top token.
MAX_ALLOWED_IDS = 1024


def admit(
    processor: InputProcessor,
    structured: StructuredOutputsParams,
    extra_args: JsonObject | None,
    log: RequestLog,
) -> Admission:
    """Start the compile."""
    near_misses.check_request(extra_args)
    # A search makes its own text of the tokens, so its masks must forbid repeats.
    params = SamplingParams(structured_outputs=structured, extra_args=extra_args, detokenize=False)
    admission = Admission(_service(processor), processor.vllm_config, params, log)
    admission.check_beam_search()
    return admission


class BeamConstraint:
    def __init__(self, processor: InputProcessor, admission: Admission) -> None:
        """Block until the constraint is compiled and loaded. Raises what the admission does."""
        service = _service(processor)
        compiled = admission.compile()
        admission.accept()
        if isinstance(compiled.target, Source):
            compiled = replace(
                compiled, native=compiled.native or service.libraries.load(compiled.target)
            )
        self._compiled = compiled
        self._service = service
        self._stop_tokens = frozenset(
            get_beam_search_eos_token_ids(
                processor.generation_config_fields, service.vocabulary.eos
            )
        )
        self.words = service.vocabulary.words  # in a mask

    def new_matcher(self) -> Matcher:
        """Return a matcher at the start. Beams fork, so each step replays its beam's tokens."""
        return self._service.matcher(self._compiled, self._service.side_runtime, self._stop_tokens)

    def mask_after(self, generated: list[int]) -> Bitmask:
        """Return a beam's mask, which is empty if its tokens are forbidden. Any thread may ask."""
        row = np.zeros(self.words, np.int32)
        with self._service.side_lock:
            matcher = self.new_matcher()
            if matcher.accept(generated):
                matcher.fill(row)
        if matcher.failure:
            raise MatchError(matcher.failure)
        return row


def _service(processor: InputProcessor) -> Service:
    config = processor.structured_outputs_config
    return selection.service(config, processor.model_config, processor.get_tokenizer())
