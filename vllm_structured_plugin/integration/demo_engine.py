"""The demo's use of vLLM, written as any user's would be."""

from __future__ import annotations

from typing import Any

from vllm import LLM, SamplingParams
from vllm.sampling_params import StructuredOutputsParams


def answer(model: str, prompts: list[str], schema: dict[str, Any]) -> tuple[list[str], float]:
    """The answers, and the tokens that each step of the model produced for a request."""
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
    replies = llm.chat([[{"role": "user", "content": prompt}] for prompt in prompts], params)
    counters = {metric.name: getattr(metric, "value", 0) for metric in llm.get_metrics()}
    tokens = sum(len(reply.outputs[0].token_ids) for reply in replies)
    steps = len(replies) + counters["vllm:spec_decode_num_drafts"]
    return [reply.outputs[0].text for reply in replies], tokens / steps
