"""The demo's use of vLLM, written as any user's would be."""

from __future__ import annotations

from typing import NamedTuple

from vllm import LLM, SamplingParams
from vllm.renderers.chat_utils import ChatCompletionMessageParam
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.metrics.reader import Counter

from vllm_structured_plugin.json_types import JsonObject


class Answers(NamedTuple):
    texts: list[str]
    tokens_per_step: float  # how many a step of the model produced for a request, on average


def answer(model: str, prompts: list[str], schema: JsonObject) -> Answers:
    llm = LLM(
        model,
        structured_outputs_config={"backend": "structured_plugin"},
        speculative_config={"method": "grammar", "num_speculative_tokens": 8},
        max_model_len=1024,
        enforce_eager=True,  # starts sooner
        disable_log_stats=False,
    )
    params = SamplingParams(
        temperature=0,
        max_tokens=128,
        structured_outputs=StructuredOutputsParams(json=schema),
        extra_args={"finish_within_budget": True},
    )
    conversations: list[list[ChatCompletionMessageParam]] = [
        [{"role": "user", "content": prompt}] for prompt in prompts
    ]
    outputs = [reply.outputs[0] for reply in llm.chat(conversations, params)]
    counters = {
        metric.name: metric.value for metric in llm.get_metrics() if isinstance(metric, Counter)
    }
    tokens = sum(len(output.token_ids) for output in outputs)
    # A request's first step reads its prompt, and each later one has a draft.
    steps = len(outputs) + counters["vllm:spec_decode_num_drafts"]
    return Answers([output.text for output in outputs], tokens / steps)
