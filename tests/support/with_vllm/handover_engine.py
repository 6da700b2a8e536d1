"""Runs one engine with random weights, as its arguments say, and writes down what happened.

python -m tests.support.with_vllm.handover_engine OUTPUT_FILE CASE
"""

import json
import os
import sys
from pathlib import Path

from harness.text import record
from tests.support.constraints import for_llguidance

# In a shape that divides by two, both ways.
SHAPE = {
    "hidden_size": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
}
SCHEMA = record(flag={"type": "boolean"}, word={"type": "string", "maxLength": 12})
PATTERNS = ["[a-m]{6}-[0-9]{3}", "(north|south) [A-Z][a-z]{4}"]
CONSTRAINTS = [
    {"json": SCHEMA},
    None,
    {"regex": PATTERNS[0]},
    {"grammar": for_llguidance(f"start: /{PATTERNS[1]}/")},  # its rows travel whole
]
ASKS_FOR_OWN_LOGPROBS = [True, True, False, True]
GRAMMAR = {"method": "grammar", "num_speculative_tokens": 2}
CASES = {
    "pipeline": {"pipeline_parallel_size": 2, "distributed_executor_backend": "mp"},
    "ray": {
        "tensor_parallel_size": 2,
        "distributed_executor_backend": "ray",
        "enable_batch_sharded_sampling": True,
        "speculative_config": GRAMMAR,
    },
    "broken kernel": {},
}


def start_ray():
    """On the loopback address, and with no word to any other."""
    import ray
    from ray._private import ray_constants
    from ray._private.node import Node
    from vllm.platforms import current_platform

    assert not ray_constants.ENABLE_RAY_CLUSTER, "Ray was imported before its settings were made"
    # That process asks the clouds' metadata servers where it runs, even with statistics off.
    Node.start_api_server = lambda *args, **kwargs: None
    stand_ins = {current_platform.ray_device_key: 2} if current_platform.is_cpu() else None
    ray.init("local", resources=stand_ins, include_dashboard=False, object_store_memory=2**27)
    assert ray.util.get_node_ip_address() == "127.0.0.1"


def generate(llm):
    from vllm import SamplingParams
    from vllm.sampling_params import StructuredOutputsParams

    params = [
        SamplingParams(
            temperature=0,
            max_tokens=40 if constraint else 6,
            structured_outputs=constraint and StructuredOutputsParams(**constraint),
        )
        for constraint in CONSTRAINTS
    ]
    prompts = [f"{number} {number}:" for number in range(len(params))]
    return [reply.outputs[0].text for reply in llm.generate(prompts, params, use_tqdm=False)]


def logprob_errors(llm):
    """For each request, how far its logprobs lie from those that its tokens get as a prompt."""
    from vllm import SamplingParams
    from vllm.sampling_params import StructuredOutputsParams

    params = [
        SamplingParams(
            temperature=0,
            max_tokens=8,
            logprobs=2,
            structured_outputs=StructuredOutputsParams(regex=PATTERNS[0]),
            extra_args={"logprobs_before_mask": is_asked},
        )
        for is_asked in ASKS_FOR_OWN_LOGPROBS
    ]
    errors = []
    for reply in llm.generate(["1:", "2:", "3:", "4:"], params, use_tqdm=False):
        (output,) = reply.outputs
        tokens = {"prompt_token_ids": [*reply.prompt_token_ids, *output.token_ids]}
        as_prompt = SamplingParams(max_tokens=1, prompt_logprobs=0)
        (scored,) = llm.generate(tokens, as_prompt, use_tqdm=False)
        own = scored.prompt_logprobs[len(reply.prompt_token_ids) :]
        rows = zip(output.token_ids, output.logprobs, own, strict=True)
        errors.append(max(abs(given[t].logprob - right[t].logprob) for t, given, right in rows))
    return errors


def lose_a_step(llm, manager):
    """On the rank whose errors vLLM does not pass on. Returns what the engine then raises."""

    def forget(worker):
        if worker.rank == 1:
            worker.model_runner.structured_outputs_worker.table.forget()

    manager.send_ids()
    manager.resend_masks()
    generate(llm)
    llm.collective_rpc(forget)
    try:
        generate(llm)
    except Exception as error:
        return type(error).__name__
    return None


def main(output, case):
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # so that the manager is within reach
    # Ray reads these when vLLM imports it. On Linux too, the first keeps it to one machine.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    from vllm import LLM

    from vllm_structured_plugin.device import kernel

    if case == "ray":
        start_ray()
    if case == "broken kernel":
        kernel.blocks_of = lambda token_count: 0
    llm = LLM(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        structured_outputs_config={
            "backend": "structured_plugin",
            "disable_any_whitespace": True,
        },
        load_format="dummy",
        hf_overrides=SHAPE,
        max_model_len=64,
        max_num_seqs=4,
        enforce_eager=True,
        kv_cache_memory_bytes=2**24,
        **CASES[case],
    )
    manager = llm.llm_engine.engine_core.engine_core.structured_output_manager
    found = {"texts": generate(llm)}
    found["report"] = manager.service.stats.drain()["counts"]
    if case != "broken kernel":
        generate(llm)
        found["bytes once known"] = manager.service.stats.drain()["counts"]["mask_bytes_sent"]
        manager.resend_masks()
        found["after a clear"] = generate(llm)
        found["bytes after a clear"] = manager.service.stats.drain()["counts"]["mask_bytes_sent"]
        manager.send_whole_rows()
        found["with whole rows"] = generate(llm)
    found["logprob errors"] = logprob_errors(llm)
    if case == "ray":
        found["lost step"] = lose_a_step(llm, manager)
    Path(output).write_text(json.dumps(found))
    llm.llm_engine.engine_core.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
