import json
import shutil

import jsonschema
import pytest
from transformers import AutoTokenizer
from transformers.integrations.mistral import convert_tekken_tokenizer

from harness.core import Core, weightless
from harness.text import MODEL, record
from tests.support.seeds import seeded
from tests.support.with_vllm import tokenizers
from tests.support.with_vllm.tokenizers import DATA

NOTE = record(note={"type": "string", "minLength": 2, "maxLength": 12})


def start(name, folder):
    if name == "tekken":
        convert_tekken_tokenizer(str(DATA / "tekken_240911.json")).save_pretrained(folder)
        return Core(weightless(folder, 131072))
    if name == "sentencepiece":
        return Core(**tokenizers.sentencepiece(folder))
    if name == "mistral tekken":
        shutil.copy(DATA / "tekken_240911.json", folder / "tekken.json")
        return Core(weightless(folder, 131072), tokenizer_mode="mistral")
    if name == "mistral sentencepiece":
        return Core(**tokenizers.mistral_sentencepiece(folder))
    if name.endswith("logits"):
        tokenizer = AutoTokenizer.from_pretrained(MODEL)
        tokenizer.add_tokens(["<think>", "two words"])
        tokenizer.save_pretrained(folder)
        return Core(weightless(folder, 49300 if name == "more logits" else 40001))
    return Core(name)


@pytest.fixture(
    scope="module",
    params=[
        "openai-community/gpt2",
        "EleutherAI/pythia-70m",
        "tekken",
        "sentencepiece",
        "mistral tekken",
        "mistral sentencepiece",
        "more logits",
        "fewer logits",
    ],
)
def model(request, tmp_path_factory):
    with start(request.param, tmp_path_factory.mktemp("model")) as core:
        yield core


def decoded(core, tokens):
    """As vLLM does it: after a prompt, so that a leading space is kept."""
    prompt = core.encode("x")
    return core.tokenizer.decode([*prompt, *tokens], skip_special_tokens=True)[1:]


@pytest.mark.parametrize("choices", [["-1", "0", "1"], [",", "\n"], [" a", "é"]])
def test_choices_yield_exactly_those_texts(model, choices):
    def outputs(tokens):
        request = model.start({"choice": choices})
        assert model.commit(request, tokens)
        for token in model.allowed(request):
            yield from [decoded(model, tokens)] if token == model.eos else outputs([*tokens, token])

    assert set(outputs([])) == set(choices)


@pytest.mark.parametrize("kind", ["json", "grammar"])
def test_random_outputs_decode_to_valid_json(model, kind):
    lark = f"start: %json {json.dumps({**NOTE, 'x-guidance': {'whitespace_flexible': False}})}"
    rng = seeded()
    for _ in range(8):
        request = model.start(
            {kind: NOTE if kind == "json" else lark}, extra_args={"max_whitespace": 1}
        )
        model.walk(request, rng)
        jsonschema.validate(json.loads(decoded(model, list(request.output_token_ids))), NOTE)


def test_a_row_is_as_wide_as_the_logits_and_allows_only_plain_tokens(model):
    logits = model.config.model_config.get_vocab_size()
    request = model.start({"regex": "(?s).+"})
    assert model.rows(request).shape == (1, (logits + 31) // 32)
    tokens = model.allowed(request)
    assert max(tokens) < min(logits, len(model.tokenizer))
    assert set(tokens).isdisjoint(model.tokenizer.all_special_ids)
    assert len(tokens) > 0.9 * min(logits, len(model.tokenizer))
