"""`AsyncLLM` as a library. It runs in a process of its own, where nothing is patched yet."""

import asyncio
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
from vllm import AsyncEngineArgs, SamplingParams
from vllm.engine.protocol import StreamingInput
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams
from vllm.v1.engine.async_llm import AsyncLLM

from harness.text import MODEL, record
from tests.support.constraints import DOUBLED
from tests.support.with_vllm.logs import plugin_log
from tests.support.with_vllm.people import PERSON

pytestmark = pytest.mark.engine

WITHIN = {"finish_within_budget": True}
# The model's weights are random, so these leave it no way to run on.
READING = record(unit={"enum": ["c", "f"]}, degrees={"type": "integer", "minimum": 2, "maximum": 9})
NO_WHITESPACE = {"max_whitespace": 0}
LONG_NUMBER = {"regex": "[0-9]{110}"}
UNENFORCEABLE = record(tags=DOUBLED)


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
    """The request's text and finish reason, or else its refusal, and what the plugin logged."""
    with plugin_log() as logged:
        try:
            chunks = [each.outputs[0] async for each in engine.generate(prompt, params, request_id)]
        except VLLMValidationError as error:
            return {"refusal": str(error), "logged": logged}
    return {**joined(chunks), "logged": logged}


def joined(chunks):
    text = "".join(chunk.text for chunk in chunks)
    return {"text": text, "finish_reason": chunks[-1].finish_reason}


async def abort_after_the_first_chunk(engine):
    chunks = []
    async for output in engine.generate("Say", sampling(LONG_NUMBER, 120), "aborted"):
        chunks.append(output.outputs[0])
        if len(chunks) == 1:
            await engine.abort("aborted")
    return joined(chunks)


async def cancel_one_of_two_that_share_a_compile(engine):
    """The outcome of the other one."""
    cancelled, survivor = (
        asyncio.create_task(outcome(engine, name, "Say", sampling({"regex": "shared"}, 10)))
        for name in ("cancelled", "survivor")
    )
    await asyncio.sleep(0)  # each runs until it waits for the compile
    cancelled.cancel()
    await asyncio.wait([cancelled, survivor])
    return None if survivor.cancelled() else survivor.result()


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
    relaxed = sampling({"json": UNENFORCEABLE}, 1, {"on_unsupported": "relax"})
    markup = sampling({"grammar": 'root ::= "<repo_name>" "1"'}, 20)
    markup.logit_bias = {engine.get_tokenizer().convert_tokens_to_ids("<repo_name>"): 100}
    requests = {
        "refused": ("Say", sampling({"json": UNENFORCEABLE}, 10)),
        "plain": ("Say", sampling({"json": READING}, 40, NO_WHITESPACE)),
        "raw": ("Say", too_short),
        "markup": ("Say", markup),
        "turn": (turns(too_short), sampling({"json": PERSON}, 2)),
        "session": (turns(None, relaxed), relaxed),
        "next_session": (turns(None), relaxed),
    }
    try:
        found = {name: await outcome(engine, name, *request) for name, request in requests.items()}
        found["aborted"] = await abort_after_the_first_chunk(engine)
        found["same id"] = await outcome(engine, "aborted", "Say", sampling({"regex": "anew"}, 10))
        found["survivor"] = await cancel_one_of_two_that_share_a_compile(engine)
        return found
    finally:
        engine.shutdown()


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    path = tmp_path_factory.mktemp("async_llm") / "outcomes.json"
    command = [sys.executable, "-m", "tests.engine.test_async_llm", path]
    environment = {**os.environ, "VLLM_WORKER_MULTIPROC_METHOD": "fork"}  # saves a second import
    subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, check=True, timeout=600)
    return json.loads(path.read_text())


def test_an_output_obeys_its_schema(outcomes):
    jsonschema.validate(json.loads(outcomes["plain"]["text"]), READING)
    assert outcomes["plain"]["finish_reason"] == "stop"
    assert outcomes["plain"]["logged"] == []


def test_a_refusal_is_vllms_validation_error_with_the_location(outcomes):
    assert re.search("/properties/tags.*pattern", outcomes["refused"]["refusal"])
    (line,) = outcomes["refused"]["logged"]
    assert line.startswith("Request refused: ")


def test_an_aborted_request_ends_early_and_leaves_nothing_under_its_id(outcomes):
    assert outcomes["aborted"]["finish_reason"] == "abort"
    assert re.fullmatch("[0-9]{1,109}", outcomes["aborted"]["text"])
    assert outcomes["same id"]["text"] == "anew"


def test_a_cancelled_request_leaves_its_compile_to_the_others_that_wait_for_it(outcomes):
    assert outcomes["survivor"] == {"text": "shared", "finish_reason": "stop", "logged": []}


@pytest.mark.parametrize("name", ["raw", "turn"])
def test_the_budget_is_checked_before_the_engine_sees_the_request(outcomes, name):
    assert "Raise max_tokens" in outcomes[name]["refusal"]
    (line,) = outcomes[name]["logged"]
    assert line.startswith(f"Request {name}: ")


def test_a_raw_prompts_answer_keeps_its_markup(outcomes):
    assert outcomes["markup"]["text"] == "<repo_name>1"


@pytest.mark.parametrize("name", ["session", "next_session"])
def test_streaming_input_is_logged_once_for_all_its_turns(outcomes, name):
    (line,) = outcomes[name]["logged"]
    assert line.startswith(f"Request {name}: ")


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(asyncio.run(main())))
