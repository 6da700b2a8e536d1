"""`AsyncLLM` as a library. It runs in a process of its own, where nothing is patched yet."""

import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from vllm import AsyncEngineArgs, SamplingParams
from vllm.engine.protocol import StreamingInput
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams
from vllm.v1.engine.async_llm import AsyncLLM

from harness.core import MODEL
from harness.text import record
from tests.support.logs import plugin_log
from tests.support.people import PERSON

pytestmark = pytest.mark.engine

WITHIN = {"finish_within_budget": True}


def sampling(constraint, max_tokens, options=None):
    return SamplingParams(
        structured_outputs=StructuredOutputsParams(**constraint),
        max_tokens=max_tokens,
        extra_args=options,
        output_kind=RequestOutputKind.DELTA,
    )


async def turns(*params):
    for own in params:
        yield StreamingInput("Say", own)


async def outcome(engine, request_id, prompt, params):
    with plugin_log() as logged:
        try:
            outputs = [output async for output in engine.generate(prompt, params, request_id)]
            result = "".join(output.outputs[0].text for output in outputs)
        except VLLMValidationError as error:
            result = str(error)
    return {"result": result, "logged": logged}


async def main():
    shape = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 2}
    engine = AsyncLLM.from_engine_args(
        AsyncEngineArgs(
            MODEL,
            structured_outputs_config={"backend": "structured_plugin"},
            load_format="dummy",
            hf_overrides={**shape, "num_hidden_layers": 1},
            max_model_len=128,
            enforce_eager=True,
            kv_cache_memory_bytes=2**26,
        )
    )
    too_short = sampling({"json": PERSON}, 2, WITHIN)
    relaxed = sampling({"json": record(tags={"uniqueItems": True})}, 1, {"on_unsupported": "relax"})
    markup = sampling({"grammar": 'root ::= "<repo_name>" "1"'}, 20)
    markup.logit_bias = {engine.get_tokenizer().convert_tokens_to_ids("<repo_name>"): 100}
    requests = {
        "raw": ("Say", too_short),
        "markup": ("Say", markup),
        "turn": (turns(too_short), sampling({"json": PERSON}, 2)),
        "session": (turns(None, relaxed), relaxed),
        "next_session": (turns(None), relaxed),
    }
    try:
        return {name: await outcome(engine, name, *request) for name, request in requests.items()}
    finally:
        engine.shutdown()


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    path = tmp_path_factory.mktemp("async_llm") / "outcomes.json"
    command = [sys.executable, "-m", "tests.engine.test_async_llm", path]
    environment = {**os.environ, "VLLM_WORKER_MULTIPROC_METHOD": "fork"}  # saves a second import
    subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, check=True, timeout=600)
    return json.loads(path.read_text())


@pytest.mark.parametrize("name", ["raw", "turn"])
def test_the_budget_is_checked_before_the_engine_sees_the_request(outcomes, name):
    assert "Raise max_tokens" in outcomes[name]["result"]
    (line,) = outcomes[name]["logged"]
    assert line.startswith(f"Request {name}: ")


def test_a_raw_prompts_answer_keeps_its_markup(outcomes):
    assert outcomes["markup"]["result"] == "<repo_name>1"


@pytest.mark.parametrize("name", ["session", "next_session"])
def test_streaming_input_is_logged_once_for_all_its_turns(outcomes, name):
    (line,) = outcomes[name]["logged"]
    assert line.startswith(f"Request {name}: ")


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(asyncio.run(main())))
