"""Runs engines with random weights, one for each way to draft, and writes down what they wrote.

    python -m tests.support.with_vllm.drafting_engines FOLDER [CASE ...]

They share this process, since most of an engine's start is imports.
"""

import itertools
import json
import os
import sys
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from harness.text import record, tag
from tests.support.with_vllm import small_models, thinking
from vllm_structured_plugin.drafts.planner import Plan, Planner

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
MTP = {"method": "mtp"}
# The planner goes by the clock, so on a busy machine it may draft nothing.
ALWAYS = {"num_speculative_tokens_per_batch_size": [(1, 1, 3)]}
# An idle server would never plan these. The last count is that of a request with no grammar.
PLANS = [
    Plan(3, (1, 3, 2, 3, 0)),
    Plan(3, (3, 1, 1, 2, 1)),
    Plan(0),
    Plan(0),
    Plan(2, (0, 0, 0, 0, 2)),
    Plan(3, (0, 0, 0, 0, 0), is_probe=True),
    Plan(1),
]


class Case(NamedTuple):
    speculation: dict | None = None
    is_guided: bool = True
    target: str = "target"
    baseline: str = "none"  # the case that runs the same weights with no speculation
    plans: list[Plan] | None = None  # which replace the planner's, in turn


CASES = {
    "none": Case(is_guided=False),
    "none, for mtp": Case(is_guided=False, target="one module"),
    "grammar": Case({"method": "grammar", **ALWAYS}, is_guided=False),
    "grammar, changing counts": Case({"method": "grammar"}, is_guided=False, plans=PLANS),
    "eagle unguided": Case({"method": "eagle", "model": "eagle"}, is_guided=False),
    "eagle": Case({"method": "eagle", "model": "eagle"}),
    "eagle3": Case({"method": "eagle3", "model": "eagle3", **PROBABILISTIC}),
    "mtp": Case(MTP, target="one module", baseline="none, for mtp"),
    "mtp, a module a draft": Case(MTP, target="three modules", baseline="none, for mtp"),
    "draft_model": Case({"method": "draft_model", "model": "drafter", **PROBABILISTIC}),
}
WITH_SAMPLES = ("grammar", "eagle", "draft_model")


def write_models(folder):
    """EAGLE3 knows only an eighth of the tokens."""
    changes = {
        "target": {},
        "one module": {**small_models.WITH_MTP, "num_nextn_predict_layers": 1},
        "three modules": {**small_models.WITH_MTP, "num_nextn_predict_layers": 3},
        "eagle": {},
        "eagle3": {
            "draft_vocab_size": small_models.TOKENS // 8,
            "eagle_aux_hidden_state_layer_ids": [0, 1],  # before and after the target's one layer
            "num_aux_hidden_states": 2,
        },
        "drafter": {"hidden_size": 64},
    }
    return {name: small_models.write(folder / name, **own) for name, own in changes.items()}


def start(models, case, **settings):
    from vllm import LLM

    speculation = case.speculation
    if speculation:
        speculation = {**speculation, "num_speculative_tokens": 3}
        if "model" in speculation:
            speculation["model"] = models[speculation["model"]]
    return LLM(
        models[case.target],
        structured_outputs_config={
            "backend": "structured_plugin",
            "disable_any_whitespace": True,
            **thinking.SETTINGS,
        },
        speculative_config=speculation,
        additional_config={"structured_plugin": {"guide_drafts": case.is_guided}},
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


def _speculator_name(worker):
    return type(worker.model_runner.speculator).__name__


@contextmanager
def planning(llm, plans):
    """Yield a list that gets each step's numbers of drafts, without repeats."""
    scheduler = llm.llm_engine.engine_core.engine_core.scheduler
    stock = scheduler.schedule
    in_turn = itertools.cycle(plans or ())
    steps = []

    def schedule(*args, **kwargs):
        output = stock(*args, **kwargs)
        steps.append(sorted(set(map(len, output.scheduled_spec_decode_tokens.values()))))
        return output

    with (
        mock.patch.object(scheduler, "schedule", schedule),
        mock.patch.object(Planner, "plan", lambda *_: next(in_turn)),
    ):
        yield steps


def run(models, case):
    llm = start(models, CASES[case], max_num_seqs=8)
    before = counts(llm)
    with planning(llm, CASES[case].plans) as draft_counts:
        replies = generate(llm, REQUESTS.values(), preempt_after=30)
    outputs = dict(zip(REQUESTS, replies, strict=True))
    after = counts(llm)
    found = {
        "speculator": llm.collective_rpc(_speculator_name)[0],
        "texts": {name: output.text for name, output in outputs.items()},
        "tokens": {name: list(output.token_ids) for name, output in outputs.items()},
        "marks": {name: output.stop_reason for name, output in outputs.items()},
        "draft counts": draft_counts,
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
