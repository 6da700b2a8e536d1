"""SentencePiece vocabularies with byte fallback, from the masks to the text that a client gets."""

import json

import jsonschema
import pytest

from harness.core import Core
from harness.text import record
from tests.support.seeds import seeded
from tests.support.with_vllm import tokenizers, vllm_versions
from tests.support.with_vllm.scripted import Engine, text_of, tokens_of

KINDS = vllm_versions.of_this_version(["sentencepiece", "mistral_sentencepiece", "ergo"])
NOTE = record(note={"type": "string", "minLength": 2, "maxLength": 12})
RARE = "𝔸🦩龘"  # none of these has a token, so each is spelled by its bytes


@pytest.fixture(scope="module", params=KINDS)
def engine(request, tmp_path_factory):
    settings = getattr(tokenizers, request.param)(tmp_path_factory.mktemp("model"))
    with Core(drafts=3, **settings) as core:
        yield Engine(core)


def continuing(engine, text):
    """The tokens of a text that follows another, and so has no space put before it."""
    start = engine.core.encode("\n")
    return engine.core.encode("\n" + text)[len(start) :]


def generate(engine, constraint, wish, prompt="Hi", **sampling):
    script = continuing(engine, wish)
    chunks = engine.generate(prompt, engine.params(constraint, **sampling), script, script)
    assert chunks[-1].finish_reason == "stop", chunks[-1].stop_reason
    return chunks


def test_characters_in_byte_tokens_arrive_whole_and_count_once(engine):
    wish = json.dumps({"note": RARE * 4}, ensure_ascii=False)
    chunks = generate(engine, {"json": NOTE}, wish)
    assert text_of(chunks) == wish
    assert len(tokens_of(chunks)) > 12 * 3


def test_a_stop_string_in_byte_tokens_ends_the_output_only_where_it_may(engine):
    chunks = generate(engine, {"regex": f"a🦩b[{RARE}]*"}, f"a🦩b{RARE}", stop=["🦩"])
    assert (text_of(chunks), chunks[-1].stop_reason) == ("a🦩b𝔸", "🦩")


@pytest.mark.parametrize("prompt", ["Hi", "Hi\n", "Hi</s>"])
@pytest.mark.parametrize("choice", ["yes", " yes", "  yes", "\nyes"])
def test_the_first_space_is_as_the_constraint_has_it(engine, prompt, choice):
    for wish in ("yes", " yes"):
        assert text_of(generate(engine, {"choice": [choice]}, wish, prompt)) == choice


def test_random_outputs_are_valid_as_the_client_gets_them(engine):
    rng = seeded()
    options = {"extra_args": {"max_whitespace": 1}}
    for _ in range(8):
        request = engine.core.start({"json": NOTE}, **options)
        engine.core.walk(request, rng, favour=RARE)
        script = list(request.output_token_ids)
        chunks = engine.generate("Hi", engine.params({"json": NOTE}, **options), script)
        jsonschema.validate(json.loads(text_of(chunks)), NOTE)
