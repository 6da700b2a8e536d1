"""The `LLM` class, with speculation off and on. Each engine's results are kept, not the engine."""

from functools import cache

import pytest
from vllm import LLM, SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import BeamSearchParams, RequestOutputKind, StructuredOutputsParams

from harness.text import MODEL
from tests.support.with_vllm import thinking
from tests.support.with_vllm.people import PERSON, PROMPTS, is_person
from vllm_structured_plugin import field_confidence

pytestmark = pytest.mark.engine

GRAMMAR = {
    "method": "grammar",
    "num_speculative_tokens": 4,
    "num_speculative_tokens_per_batch_size": [(1, 1, 4)],  # so that no clock decides
}
# So few blocks that requests have to be preempted.
CRAMPED = {"num_gpu_blocks_override": 8, "block_size": 16, "enable_prefix_caching": False}
WHOLE_ROWS = {"structured_plugin": {"send_masks_as": "rows"}}
# The server's tests have async scheduling, with ids.
ENGINES = {
    "plain": {},
    "grammar": {"speculative_config": GRAMMAR, "additional_config": WHOLE_ROWS, **CRAMPED},
}
# Each digit is a token of its own, so two beams cannot spell the same choice.
BEAMS = ["107", "209"]
TURNS = ["one two", None, "three four"]  # the one choice of each, if it is constrained


def constrained(**constraint):
    return StructuredOutputsParams(**constraint)


@cache
def results(name):
    llm = LLM(
        MODEL,
        structured_outputs_config={"backend": "structured_plugin", **thinking.SETTINGS},
        max_model_len=96,
        dtype="float32",
        enforce_eager=True,
        kv_cache_memory_bytes=2**28,
        disable_log_stats=False,
        async_scheduling=False,
        **ENGINES[name],
    )
    try:
        return _run(llm, name)
    finally:
        llm.llm_engine.engine_core.shutdown()


def _run(llm, name):
    found = {"greedy": _greedy(llm)}
    found |= _metrics(llm)
    found["early ends"] = _end_early(llm)
    found["turns"] = _converse(llm)
    found["capital"] = _name_the_country(llm)
    if name == "plain":
        found["beams"] = _search_beams(llm)
        found["refusal"] = _refusal(llm)
    return found


def _metrics(llm):
    return {metric.name: getattr(metric, "value", None) for metric in llm.get_metrics()}


def _greedy(llm):
    """A person for each of PROMPTS, and then one free text from the same batch."""
    person = SamplingParams(
        temperature=0, max_tokens=60, structured_outputs=constrained(json=PERSON)
    )
    free = SamplingParams(temperature=0, max_tokens=12)
    prompts = [*(f"{prompt}\n" for prompt in PROMPTS), "Count: 1 2 3 1 2"]
    replies = llm.generate(prompts, [person] * len(PROMPTS) + [free], use_tqdm=False)
    return [reply.outputs[0].text for reply in replies]


def _name_the_country(llm):
    """The reply, and the logprobs that the same tokens get as a prompt."""
    params = SamplingParams(
        temperature=0,
        logprobs=5,
        structured_outputs=constrained(choice=[" Spain and Italy"]),
        extra_args={"logprobs_before_mask": True},
    )
    (reply,) = llm.generate("Paris is the capital of", params, use_tqdm=False)
    tokens = {"prompt_token_ids": [*reply.prompt_token_ids, *reply.outputs[0].token_ids]}
    as_prompt = SamplingParams(max_tokens=1, prompt_logprobs=5)
    (scored,) = llm.generate(tokens, as_prompt, use_tqdm=False)
    return reply, scored.prompt_logprobs[len(reply.prompt_token_ids) :]


def _search_beams(llm):
    search = BeamSearchParams(
        beam_width=2, max_tokens=6, structured_outputs=constrained(choice=BEAMS)
    )
    (reply,) = llm.beam_search([{"prompt": "Age "}], search)
    return [beam.text.removeprefix("Age ") for beam in reply.sequences]


def _refusal(llm):
    params = SamplingParams(structured_outputs=constrained(json={"type": "text"}))
    with pytest.raises(VLLMValidationError) as caught:
        llm.generate("Hi", params)
    return str(caught.value)


def _end_early(llm):
    """The model wants nothing but to end, and the prompts are long enough to be preempted."""
    params = SamplingParams(
        temperature=0,
        max_tokens=20,
        logit_bias={llm.get_tokenizer().eos_token_id: 100},
        skip_special_tokens=False,
        structured_outputs=constrained(choice=["It is 41."]),
    )
    prompts = [f"{' a' * length}{thinking.START}" for length in (29, 30, 14, 13)]
    replies = llm.generate(prompts, params, use_tqdm=False)
    return {(reply.outputs[0].text, reply.outputs[0].finish_reason) for reply in replies}


def _converse(llm):
    """Streaming input, sent as `AsyncLLM` sends it."""
    engine = llm.llm_engine
    for choice in TURNS:
        params = SamplingParams(
            temperature=0,
            max_tokens=10 if choice else 2,
            output_kind=RequestOutputKind.DELTA,
            structured_outputs=choice and constrained(choice=[choice]),
        )
        prompt = {"type": "token", "prompt_token_ids": llm.get_tokenizer().encode(" Say:")}
        request = engine.input_processor.process_inputs(
            "session", prompt, params, supported_tasks=("generate",), resumable=True
        )
        request.external_req_id = "session"
        engine.output_processor.add_request(request, None)
        engine.engine_core.add_request(request)
    texts = []
    text = ""
    while len(texts) < len(TURNS):
        for reply in engine.step():
            text += reply.outputs[0].text
            assert reply.outputs[0].finish_reason != "error"
            if reply.outputs[0].finish_reason:
                texts.append(text)
                text = ""
    engine.abort_request(["session"])
    return texts


@pytest.mark.parametrize("name", ENGINES)
@pytest.mark.slow
def test_a_stop_token_in_reasoning_starts_the_answer(name):
    assert results(name)["early ends"] == {(f"{thinking.END}It is 41.", "stop")}


@pytest.mark.parametrize("name", ENGINES)
def test_each_turn_of_streaming_input_has_its_own_constraint(name):
    first, free, last = results(name)["turns"]
    assert (first, last) == (TURNS[0], TURNS[2])
    assert free == results("plain")["turns"][1] != ""


@pytest.mark.parametrize("name", ENGINES)
def test_logprobs_from_before_the_mask_have_the_models_own_ranks(name):
    reply, expected = results(name)["capital"]
    for given, own in zip(reply.outputs[0].logprobs, expected, strict=True):
        assert given.keys() == own.keys()
        for token, entry in own.items():
            assert given[token].logprob == pytest.approx(entry.logprob, abs=0.01)
            assert given[token].rank == pytest.approx(entry.rank, rel=0.02)
    assert field_confidence(reply)[""].wanted == "France"


def test_outputs_are_valid():
    *people, free = results("plain")["greedy"]
    assert [is_person(text) for text in people] == [True] * len(PROMPTS)
    assert not free.startswith("{")


def test_a_bad_constraint_raises_vllms_validation_error():
    assert '"type" must be one of' in results("plain")["refusal"]


def test_beam_search_finds_each_choice_that_the_model_would_begin():
    assert sorted(results("plain")["beams"]) == BEAMS


def test_greedy_text_survives_speculation_and_preemption():
    drafted = results("grammar")
    assert drafted["greedy"] == results("plain")["greedy"]
    assert drafted["vllm:num_preemptions"] > 0
    assert drafted["vllm:spec_decode_num_accepted_tokens"] > drafted["vllm:generation_tokens"] / 4
