"""Runs engines with random weights, one for each way to draft, and writes down what they wrote.

    python -m tests.support.drafting_engines FOLDER [CASE ...]

They share this process, since most of an engine's start is imports.
"""

import json
import os
import sys
from pathlib import Path

from harness.text import record, tag
from tests.support import small_models, thinking

SCHEMA = record(
    the_first_thing={"type": "string", "maxLength": 4},
    and_the_other={"enum": ["something", "nothing"]},
)
_ARGUMENTS = {"type": "json_schema", "json_schema": record(the_number={"type": "boolean"})}
CALL = tag({"type": "tag", "begin": "<call>", "content": _ARGUMENTS, "end": "</call>"})
BUDGET = {"finish_within_budget": True}
# name: the prompt, the constraint, and the other parameters
REQUESTS = {
    "json": (thinking.END, {"json": SCHEMA}, {}),
    "free": ("Once", None, {"max_tokens": 6}),
    "call": (thinking.END, {"structural_tag": json.dumps(CALL)}, {}),
    "reasoning": (thinking.START, {"json": SCHEMA}, {"max_tokens": 40, "extra_args": BUDGET}),
}
# The second token is drafted. The grammar is sure of "the", but allows "t" and "th" too.
SAMPLED = "=the"
SAMPLES = 60

PROBABILISTIC = {"draft_sample_method": "probabilistic"}
# name: the speculative config, and whether it is guided
CASES = {
    "none": (None, False),
    "grammar": ({"method": "grammar"}, False),
    "eagle unguided": ({"method": "eagle", "model": "eagle"}, False),
    "eagle": ({"method": "eagle", "model": "eagle"}, True),
    "eagle3": ({"method": "eagle3", "model": "eagle3", **PROBABILISTIC}, True),
    "mtp": ({"method": "mtp"}, True),
    "draft_model": ({"method": "draft_model", "model": "drafter", **PROBABILISTIC}, True),
}
WITH_SAMPLES = ("grammar", "eagle", "draft_model")


def write_models(folder):
    """The target has a layer for MTP. EAGLE3 knows only an eighth of the tokens."""
    changes = {
        "target": small_models.WITH_MTP,
        "eagle": {},
        "eagle3": {
            "draft_vocab_size": small_models.TOKENS // 8,
            "eagle_config": {"use_aux_hidden_state": False},  # which this target does not give
        },
        "drafter": {"hidden_size": 64},
    }
    return {name: small_models.write(folder / name, **own) for name, own in changes.items()}


def start(models, speculation, is_guided, **settings):
    from vllm import LLM

    if speculation:
        speculation = {**speculation, "num_speculative_tokens": 3}
        if "model" in speculation:
            speculation["model"] = models[speculation["model"]]
    return LLM(
        models["target"],
        structured_outputs_config={
            "backend": "structured_plugin",
            "disable_any_whitespace": True,
            **thinking.SETTINGS,
        },
        speculative_config=speculation,
        additional_config={"structured_plugin": {"guide_drafts": is_guided}},
        load_format="dummy",
        max_model_len=64,
        enforce_eager=True,
        disable_log_stats=False,
        kv_cache_memory_bytes=2**24,
        **settings,
    )


def generate(llm, requests, preempt_after=0):
    """`preempt_after` is a number of tokens, of all the requests together."""
    from vllm import SamplingParams
    from vllm.sampling_params import StructuredOutputsParams

    params = [
        SamplingParams(
            structured_outputs=constraint and StructuredOutputsParams(**constraint),
            **{"temperature": 0, "max_tokens": 56, **more},
        )
        for _, constraint, more in requests
    ]
    prompts = [prompt for prompt, _, _ in requests]
    llm.enqueue(prompts, params, use_tqdm=False)
    replies = []
    if preempt_after:
        while counts(llm)["vllm:generation_tokens"] < preempt_after:
            replies += [reply for reply in llm.llm_engine.step() if reply.finished]
        assert llm.reset_prefix_cache(reset_running_requests=True)
    replies += llm.wait_for_completion(use_tqdm=False)
    replies.sort(key=lambda reply: int(reply.request_id))
    return [reply.outputs[0] for reply in replies]


def counts(llm):
    return {metric.name: getattr(metric, "value", None) for metric in llm.get_metrics()}


def run(models, case):
    llm = start(models, *CASES[case], max_num_seqs=8)
    before = counts(llm)
    outputs = dict(zip(REQUESTS, generate(llm, REQUESTS.values(), preempt_after=30), strict=True))
    after = counts(llm)
    found = {
        "texts": {name: output.text for name, output in outputs.items()},
        "tokens": {name: list(output.token_ids) for name, output in outputs.items()},
        "marks": {name: output.stop_reason for name, output in outputs.items()},
    }
    for name in ("spec_decode_num_accepted_tokens", "num_preemptions"):
        found[name] = after.get(f"vllm:{name}", 0) - before.get(f"vllm:{name}", 0)
    if case in WITH_SAMPLES:
        sampling = ({"temperature": 1, "max_tokens": 2, "seed": seed} for seed in range(SAMPLES))
        samples = generate(llm, [(thinking.END, {"regex": SAMPLED}, own) for own in sampling])
        found["samples"] = [sample.text for sample in samples]
    llm.llm_engine.engine_core.shutdown()
    return found


def main(folder, *cases):
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    models = write_models(Path(folder))
    found = {case: run(models, case) for case in cases or CASES}
    Path(folder, "found.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
