"""The logits processor in `generate`. The model has random weights, so it wants anything else."""

import json

import jsonschema
import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from harness.text import record
from vllm_structured_plugin import Compiler, MatchError

SCHEMA = record(
    name={"type": "string", "maxLength": 6},
    digits={"type": "array", "items": {"enum": [1, 2, 3]}, "uniqueItems": True},
)
PROMPTS = ["Hi", "A much longer prompt, so that the other one is padded."]


@pytest.fixture(scope="module")
def model(tokenizer):
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=len(tokenizer) + 70,  # many models have more logits than tokens
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=1,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=0,
    )
    return LlamaForCausalLM(config).eval()


@pytest.fixture
def generate(model, tokenizer):
    def generate(processor, prompts=PROMPTS, max_new_tokens=90, **settings):
        inputs = tokenizer(prompts, return_tensors="pt", padding=True)
        sequences = model.generate(
            **inputs, logits_processor=[processor], max_new_tokens=max_new_tokens, **settings
        )
        return sequences[:, inputs["input_ids"].shape[1] :]

    return generate


@pytest.fixture
def grammar(compiler):
    return compiler.compile(json=SCHEMA, max_whitespace=0)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"do_sample": True, "num_return_sequences": 3},
        {"num_beams": 3, "num_return_sequences": 3},
        {"num_beams": 2, "do_sample": True},
        {"prompts": ['{"name":"a","digits":[1,2]}'], "prompt_lookup_num_tokens": 3},
    ],
    ids=["greedy", "samples", "beams", "sampled beams", "drafts"],
)
def test_every_output_is_valid(grammar, generate, settings):
    for output in generate(grammar.logits_processor(), **settings):
        jsonschema.validate(json.loads(grammar.decode(output)), SCHEMA)


def test_a_batch_gets_the_answers_of_its_single_prompts_from_one_processor(grammar, generate):
    processor = grammar.logits_processor()
    together = [grammar.decode(output) for output in generate(processor)]
    alone = [grammar.decode(generate(processor, [prompt])[0]) for prompt in PROMPTS]
    assert together == alone
    continued = generate(processor, [PROMPTS[-1] + alone[-1] + "<|im_end|> And another:"])
    jsonschema.validate(json.loads(grammar.decode(continued[0])), SCHEMA)


def test_more_beams_than_answers(compiler, generate):
    grammar = compiler.compile(choice=["1", "2"])
    outputs = generate(grammar.logits_processor(), ["Hi"], num_beams=4, num_return_sequences=2)
    assert sorted(map(grammar.decode, outputs)) == ["1", "2"]


def test_an_output_is_steered_to_end_within_its_budget(compiler, generate):
    grammar = compiler.compile(json=record(text={"type": "string"}), finish_within_budget=True)
    for output in generate(grammar.logits_processor(max_tokens=12), max_new_tokens=12):
        assert list(json.loads(grammar.decode(output))) == ["text"]


def test_bans_that_leave_one_prompt_nothing_are_an_error(compiler, generate):
    with pytest.raises(MatchError, match="min_new_tokens"):
        generate(compiler.compile(choice=["1"]).logits_processor(), min_new_tokens=5)


def test_a_reused_processor_constrains_a_prompt_that_extends_the_last_one(grammar, generate):
    """A `pipeline` calls `generate` with the same processor for each of its prompts."""
    processor = grammar.logits_processor()
    for prompt in ("Hi", "Hi there", "Hi there you"):
        (output,) = generate(processor, [prompt])
        jsonschema.validate(json.loads(grammar.decode(output)), SCHEMA)


def test_a_forbidden_draft_does_not_start_a_new_output(compiler, tokenizer):
    processor = compiler.compile(regex="123").logits_processor()
    for text in ("Hi", "Hi1", "Hi19", "Hi199", "Hi12"):
        input_ids = tokenizer(text, return_tensors="pt")["input_ids"]
        scores = processor(input_ids, torch.zeros(1, len(tokenizer)))
    assert scores[0].isfinite().nonzero().flatten().tolist() == tokenizer.encode("3")


def test_a_character_that_no_token_spells_is_blamed_on_the_tokenizer(tokenizer):
    (brace,) = tokenizer.encode("{")
    processor = Compiler(tokenizer, vocab_size=brace).compile(json=SCHEMA).logits_processor()
    with pytest.raises(MatchError, match="tokenizer has no token"):
        processor(torch.tensor([[1]]), torch.zeros(1, brace))


def test_an_output_that_was_stopped_early_is_decoded_without_its_padding(compiler, generate):
    def stop_the_first(input_ids, scores, **_):
        return torch.tensor([True, False])

    grammar = compiler.compile(regex="1234")
    outputs = generate(grammar.logits_processor(), stopping_criteria=[stop_the_first])
    assert [grammar.decode(output) for output in outputs] == ["1", "1234"]
