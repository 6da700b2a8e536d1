"""The public API's compiler, grammars and matchers, on a real tokenizer."""

import copy
import json
import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import numpy as np
import pydantic
import pytest
import torch

from harness.text import allowed, record, tag
from tests.support.constraints import DOUBLED, for_llguidance
from tests.support.seeds import seeded
from vllm_structured_plugin import Compiler, MatchError, OptionError, RefusalError

TAGS = {"type": "array", "items": {"type": "string"}, "uniqueItems": True}


class Person(pydantic.BaseModel):
    name: str
    age: int


@pytest.fixture
def takes(tokenizer):
    def takes(grammar, text):
        return grammar.matcher().accept([*tokenizer.encode(text), tokenizer.eos_token_id])

    return takes


@pytest.mark.parametrize(
    ("constraint", "valid", "invalid"),
    [
        ({"json": Person}, '{"name": "Åsa", "age": 3}', '{"name": "Åsa"}'),
        ({"json": record(a={"const": 1})}, '{"a": 1}', '{"a": 2}'),
        ({"json": '{"type": "integer"}'}, "12", "1.5"),
        ({"json": pydantic.TypeAdapter(list[int])}, "[1]", "[1.5]"),
        ({"json": {}}, "[]", "["),
        ({"regex": r"\d{3}"}, "123", "12"),
        ({"choice": ("yes", "no")}, "no", "n"),
        ({"grammar": 'root ::= "a"+'}, "aaa", "ab"),
        ({"grammar": for_llguidance('start: "a"+')}, "aaa", "ab"),
        ({"structural_tag": tag({"type": "const_string", "value": "<a>"})}, "<a>", "<b>"),
        ({"json": Person, "disable_any_whitespace": True}, '{"name":"","age":3}', '{ "name"'),
        ({"json": TAGS, "schema_reading": "literal"}, '["a", "b"]', '["a", "a"]'),
    ],
)
def test_each_kind_of_constraint(compiler, tokenizer, takes, constraint, valid, invalid):
    grammar = compiler.compile(**constraint)
    assert takes(grammar, valid)
    assert not takes(grammar, invalid)
    assert grammar.decode(tokenizer.encode(valid) + [tokenizer.eos_token_id] * 3) == valid


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({}, OptionError, "exactly one"),
        ({"regex": "a", "choice": ["a"]}, OptionError, "exactly one"),
        ({"regex": "a", "end_loop": True}, OptionError, 'Did you mean "end_loops"'),
        ({"regex": "a", "max_whitespace": "3"}, OptionError, "must be an integer"),
        ({"regex": "a", "cache_bytes": 2**30}, OptionError, "whole server"),
        ({"json": {}, "disable_any_whitespace": "no"}, OptionError, "True or False"),
        ({"json": Person(name="Ada", age=36)}, OptionError, "the class Person"),
        ({"regex": "("}, RefusalError, "regex"),
        ({"choice": "ab"}, RefusalError, "choice"),
        ({"json": record(a=DOUBLED)}, RefusalError, "/properties/a"),
        ({"json": object()}, RefusalError, "is not JSON"),
    ],
)
def test_a_mistake_is_an_exception_that_names_it(compiler, arguments, error, words):
    with pytest.raises(error, match=words):
        compiler.compile(**arguments)


def test_a_compiler_takes_the_servers_options_and_the_models_widths(tokenizer):
    newline = tokenizer.encode("\n")
    strict = Compiler(tokenizer, vocab_size=50_000, stop_tokens=newline, max_choices=2)
    with pytest.raises(RefusalError, match="max_choices"):
        strict.compile(choice=["a", "b", "c"])
    matcher = strict.compile(choice=["a"]).matcher()
    assert matcher.accept(tokenizer.encode("a"))
    assert len(matcher.fill_bitmask()) == 1563
    assert matcher.allowed_tokens() == [tokenizer.eos_token_id, *newline]
    with pytest.raises(OptionError, match="AutoTokenizer"):
        Compiler("a model's name")


def test_what_is_relaxed_is_listed(compiler):
    (message,) = compiler.compile(json=record(a=DOUBLED), on_unsupported="relax").unenforced
    assert "/properties/a" in message
    assert compiler.compile(json=Person).unenforced == []


def test_a_fork_and_a_rollback_give_the_masks_of_a_fresh_matcher(compiler, tokenizer):
    grammar = compiler.compile(json=record(tags={**TAGS, "maxItems": 2}), end_loops=True)
    tokens = tokenizer.encode('{"tags": ["a", "a", "b"]}')
    matcher = grammar.matcher()
    rng = seeded()
    for _ in range(40):
        length = rng.randrange(len(tokens) + 1)
        twin = matcher.fork()
        before = twin.fill_bitmask()
        matcher.rollback(max(len(matcher.tokens) - length, 0))
        assert matcher.accept(tokens[len(matcher.tokens) : length])

        fresh = grammar.matcher()
        assert fresh.accept(tokens[:length])
        assert np.array_equal(matcher.fill_bitmask(), fresh.fill_bitmask())
        assert np.array_equal(twin.fill_bitmask(), before)
        assert matcher.is_complete == (length == len(tokens))
    with pytest.raises(ValueError, match="Cannot roll back"):
        matcher.rollback(len(tokens) + 1)


def test_tensors_serve_as_tokens_and_as_a_bitmask(compiler, tokenizer):
    matcher = compiler.compile(regex="aa[bc]").matcher()
    (a,) = torch.tensor(tokenizer.encode("a"))
    assert matcher.accept(a) and matcher.accept(a[None])
    out = torch.zeros((2, len(tokenizer) // 32), dtype=torch.int32)
    matcher.fill_bitmask(out[1])
    assert tokenizer.convert_ids_to_tokens(allowed(out[1].numpy())) == ["b", "c"]
    with pytest.raises(ValueError, match="words of int32"):
        matcher.fill_bitmask(out)


def test_decode_drops_repeats_and_names_a_forbidden_token(compiler, tokenizer):
    grammar = compiler.compile(json=TAGS)
    assert grammar.decode(tokenizer.encode('["日本", "b", "日本", "c"]')) == '["日本", "b", "c"]'
    assert grammar.decode(tokenizer.encode('["a", "b')) == '["a", "b'
    with pytest.raises(MatchError, match="index 0"):
        grammar.decode(tokenizer.encode("Hi"))


def test_a_full_set_has_to_close(compiler, tokenizer):
    matcher = compiler.compile(json={**TAGS, "maxItems": 2}).matcher()
    assert matcher.accept(tokenizer.encode('["a", "a", "b" '))
    assert not any("," in tokenizer.decode(token) for token in matcher.allowed_tokens())


def test_a_loop_is_ended_if_that_is_asked_for(compiler, tokenizer):
    looping = tokenizer.encode('"') + tokenizer.encode(" again") * 200
    for end_loops in (False, True):
        matcher = compiler.compile(json={"type": "string"}, end_loops=end_loops).matcher()
        assert matcher.accept(looping)
        assert (looping[-1] in matcher.allowed_tokens()) != end_loops


def test_threads_share_a_compiler_and_every_walk_ends_within_its_budget(compiler):
    schema = record(tags={**TAGS, "minItems": 2}, n={"type": "integer"})
    grammar = compiler.compile(json=schema, finish_within_budget=True)

    def walk(number):
        rng = seeded(number)
        matcher = grammar.matcher(max_tokens=30)
        while not matcher.is_finished:
            assert matcher.accept(rng.choice(matcher.allowed_tokens()))
        assert len(matcher.tokens) <= 30
        return json.loads(grammar.decode(matcher.tokens))

    with ThreadPoolExecutor(4) as threads:
        for value in threads.map(walk, range(8)):
            jsonschema.validate(value, schema)
    with pytest.raises(OptionError, match="max_tokens"):
        grammar.matcher()
    with pytest.raises(RefusalError, match="Raise max_tokens"):
        grammar.matcher(max_tokens=3)


def test_too_much_work_is_an_exception(tokenizer):
    ambiguous = "root ::= part+\npart ::= [a-z ] | [a-z ] root root"
    matcher = Compiler(tokenizer, mask_budget_ms=0.1).compile(grammar=ambiguous).matcher()
    with pytest.raises(MatchError, match="mask_budget_ms"):
        for _ in range(200):
            matcher.accept(tokenizer.encode(" the"))
            matcher.fill_bitmask()


def test_importing_the_package_loads_nothing_else():
    code = "import sys, vllm_structured_plugin; print([m for m in sys.modules if '.' in m])"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert not [name for name in ("vllm", "numpy", "pydantic") if name in loaded]


@pytest.mark.parametrize("stop_tokens", [np.int64(0), np.array([0, 2]), torch.tensor([0, 2])])
def test_stop_tokens_may_come_from_numpy_or_torch(tokenizer, stop_tokens):
    matcher = Compiler(tokenizer, stop_tokens=stop_tokens).compile(regex="").matcher()
    assert matcher.allowed_tokens() == [0, tokenizer.eos_token_id]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"vocab_size": 0}, "vocab_size must be an integer"),
        ({"vocab_size": 5e4}, "vocab_size must be an integer"),
        ({"stop_tokens": "</s>"}, "not text"),
        ({"disable_any_whitespace": True}, r"to compile\(\)"),
    ],
)
def test_a_wrong_argument_of_a_compiler_is_named(tokenizer, arguments, words):
    with pytest.raises(OptionError, match=words):
        Compiler(tokenizer, **arguments)


@pytest.mark.parametrize("tokens", ["12", b"12", [1.0], None, torch.tensor([[33, 34]])])
def test_text_and_batches_are_not_taken_for_tokens(compiler, tokens):
    grammar = compiler.compile(regex=".*")
    for method in (grammar.decode, grammar.matcher().accept):
        with pytest.raises(OptionError, match="token id"):
            method(tokens)


def test_a_count_must_be_an_integer(compiler):
    grammar = compiler.compile(regex="a", finish_within_budget=True)
    with pytest.raises(OptionError, match="max_tokens must be an integer"):
        grammar.matcher(max_tokens=20.5)
    with pytest.raises(OptionError, match="count must be an integer"):
        grammar.matcher(max_tokens=20).rollback(0.0)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_of_a_matcher_goes_its_own_way(compiler, tokenizer, duplicate):
    matcher = duplicate(compiler.compile(regex="12")).matcher()
    assert matcher.accept(tokenizer.encode("1"))
    assert duplicate(matcher).accept(tokenizer.encode("2"))
    assert matcher.allowed_tokens() == tokenizer.encode("2")


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_can_compile(compiler, takes):
    own = compiler.compile(regex="a+")
    hosted = compiler.compile(grammar=for_llguidance('start: "a"+'))

    def work():
        assert takes(own, "aa")
        assert takes(compiler.compile(regex="only (in )+a child"), "only in a child")
        with pytest.raises(OptionError, match="Compile it again"):
            hosted.matcher()

    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0
    assert takes(hosted, "aa")
