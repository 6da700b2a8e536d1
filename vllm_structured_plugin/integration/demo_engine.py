"""Runs vLLM for the demo, as any user's program would."""

from __future__ import annotations

from vllm import LLM, SamplingParams
from vllm.outputs import CompletionOutput
from vllm.renderers.chat_utils import ChatCompletionMessageParam
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.metrics.reader import Counter

from vllm_structured_plugin.common.json_types import JsonObject


class Engine:
    def __init__(self, model: str) -> None:
        self._llm = LLM(
            model,
            structured_outputs_config={"backend": "structured_plugin"},
            speculative_config={"method": "grammar", "num_speculative_tokens": 8},
            additional_config={
                "structured_plugin": {
                    "end_loops": True,
                    "finish_within_budget": True,
                    "logprobs_before_mask": True,
                }
            },
            max_model_len=1024,
            enforce_eager=True,  # starts sooner
            disable_log_stats=False,
        )

    def answer(
        self, prompts: list[str], schema: JsonObject
    ) -> tuple[list[CompletionOutput], float]:
        """Return the outputs, and how many tokens a step produced for a request on average."""
        constraint = StructuredOutputsParams(json=schema)
        params = SamplingParams(
            temperature=0, max_tokens=512, logprobs=5, structured_outputs=constraint
        )
        conversations: list[list[ChatCompletionMessageParam]] = [
            [{"role": "user", "content": prompt}] for prompt in prompts
        ]
        drafts_before = self._drafts()
        replies = self._llm.chat(conversations, params, use_tqdm=False)
        outputs = [reply.outputs[0] for reply in replies]
        tokens = sum(len(output.token_ids) for output in outputs)
        # A request's first step reads its prompt, and each later one has a draft.
        steps = len(outputs) + self._drafts() - drafts_before
        return outputs, tokens / steps

    def _drafts(self) -> int:
        return sum(
            metric.value
            for metric in self._llm.get_metrics()
            if isinstance(metric, Counter) and metric.name == "vllm:spec_decode_num_drafts"
        )
