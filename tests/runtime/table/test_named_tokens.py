"""Tokens that a constraint names by id, on a vocabulary that spells a text in several ways."""

import json
from functools import cache, reduce

import numpy as np
import pytest
import xgrammar

from harness.text import END, allowed, mask, tag
from tests.support.yields import Yield, seeded_generators
from vllm_structured_plugin.common.constraint import Constraint
from vllm_structured_plugin.common.errors import RefusalError
from vllm_structured_plugin.common.options import Options
from vllm_structured_plugin.common.vocabulary import Vocabulary
from vllm_structured_plugin.compiler import translate
from vllm_structured_plugin.program.interpreter import Interpreter
from vllm_structured_plugin.runtime.runtime import Runtime
from vllm_structured_plugin.runtime.table import Table

_BYTES = Vocabulary.of_bytes("<s>", "<t>")
VOCABULARY = Vocabulary((*_BYTES.pieces, b"ab", b"ba", b"aab"), _BYTES.special, END)
A, B = b"ab"
S, T, AB, BA, AAB = range(END + 1, END + 6)
COMPARED = [A, B, S, T, AB, BA, AAB]


@cache
def runtime():
    return Runtime(Table(VOCABULARY, 2**26, 1000))


@cache
def judge_compiler():
    pieces = [b"" if token == END else piece for token, piece in enumerate(VOCABULARY.pieces)]
    tokenizer = xgrammar.TokenizerInfo(pieces, stop_token_ids=[END])
    return xgrammar.GrammarCompiler(tokenizer, max_threads=1, cache_enabled=False)


def program_of(kind, text, *, steerable=False):
    constraint = Constraint(kind, text, steerable=steerable)
    return translate.translate(constraint, Options().compile_limits, VOCABULARY).target


def matcher_of(grammar, budget=None):
    program = program_of("grammar", grammar, steerable=budget is not None)
    return runtime().matcher(program, frozenset({END}), budget)


def random_grammar(rng, depth=2):
    def item(depth):
        tokens = ", ".join(map(str, rng.sample(COMPARED, rng.randint(1, 2))))
        atoms = ['"a"', '"ab"', "[ab]", f"Token({tokens})", f"ExcludeToken({tokens})"]
        if depth:
            atoms += [f"({sequence(depth - 1)} | {sequence(depth - 1)})"] * 2
        return rng.choice(atoms) + rng.choice(["", "", "", "?", "*", "{1,2}"])

    def sequence(depth):
        return " ".join(item(depth) for _ in range(rng.randint(1, 3)))

    return f"root ::= {sequence(depth)}"


def after(interpreter, state, token):
    """A thread reads the token by its id, or by its bytes unless it is special."""
    by_bytes = reduce(interpreter.step, VOCABULARY.pieces[token], state)
    by_id = interpreter.step_by_id(state, token)
    return tuple({*by_id, *(() if token in VOCABULARY.special else by_bytes)})


def test_masks_are_those_of_the_plain_interpreter():
    seen = Yield()
    for rng in seeded_generators():
        grammar = random_grammar(rng)
        matcher = matcher_of(grammar)
        interpreter = Interpreter(matcher.program)
        state = interpreter.start
        seen.note("example")
        for _ in range(8):
            expected = [token for token in COMPARED if after(interpreter, state, token)]
            found = allowed(mask(matcher))
            assert [token for token in COMPARED if token in found] == expected, grammar
            assert (END in found) == interpreter.is_complete(state), grammar
            assert [token for token in COMPARED if matcher.valid_prefix([token])] == expected
            if not expected:
                break
            token = rng.choice(expected)
            assert matcher.accept([token])
            state = after(interpreter, state, token)
            seen.note("special" if token in VOCABULARY.special else "ordinary")
    seen.require({"special": 0.5, "ordinary": 1})


def token(name):
    return {"type": "token", "token": name}


def between(begin, content, end):
    return {"type": "tag", "begin": token(begin), "content": content, "end": token(end)}


ANY_TOKENS = {"type": "any_tokens"}
LETTERS = {"type": "regex", "pattern": "a+b"}
FORMATS = {
    "a token": {"type": "sequence", "elements": [token("<s>"), LETTERS, token(AB)]},
    "all but some": {
        "type": "plus",
        "content": {"type": "exclude_token", "exclude_tokens": [A, END]},
    },
    "a few": {
        "type": "sequence",
        "elements": [{**ANY_TOKENS, "max_tokens": 2, "exclude_tokens": [BA]}, token(BA)],
    },
    "up to an end": between(AB, ANY_TOKENS, BA),
    "triggered": {
        "type": "token_triggered_tags",
        "trigger_tokens": [AB],
        "tags": [between(AB, LETTERS, T)],
        "exclude_tokens": [B],
    },
    "triggered once": {
        "type": "token_triggered_tags",
        "trigger_tokens": [AB, S],
        "tags": [between(AB, LETTERS, T), between(S, ANY_TOKENS, AAB)],
        "at_least_one": True,
        "stop_after_first": True,
    },
    "dispatch": {"type": "token_dispatch", "rules": [[AB, between(A, LETTERS, T)], [S, token(T)]]},
    "dispatch once": {"type": "token_dispatch", "rules": [[BA, LETTERS]], "loop": False},
}


@pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)
def test_a_tags_tokens_mean_what_they_mean_to_xgrammar(form):
    text = json.dumps(tag(form))
    program = program_of("structural_tag", text)
    compiled = judge_compiler().compile_structural_tag(text)
    rows = np.zeros(xgrammar.get_bitmask_shape(1, len(VOCABULARY.pieces)), np.int32)
    for rng in seeded_generators():
        matcher = runtime().matcher(program, frozenset({END}))
        judge = xgrammar.GrammarMatcher(compiled)
        for _ in range(6):
            judge.fill_next_token_bitmask(rows)
            found = {*COMPARED, END}.intersection(allowed(mask(matcher)))
            assert found == {*COMPARED, END}.intersection(allowed(rows[0])), matcher.tokens
            if found == {END}:
                break
            chosen = rng.choice(sorted(found - {END}))
            assert matcher.accept([chosen])
            assert judge.accept_token(chosen)


def test_an_output_is_steered_to_its_end_through_named_tokens():
    for rng in seeded_generators():
        grammar = f"{random_grammar(rng, depth=0)} Token({S}) [ab]* Token({AAB}) Token({T})"
        budget = rng.randint(12, 20)
        matcher = matcher_of(grammar, budget)
        while not matcher.is_finished:
            candidates = allowed(mask(matcher))
            lasting = [token for token in candidates if token not in (S, T, AAB, END)]
            assert matcher.accept([rng.choice(lasting or candidates)]), grammar
        assert matcher.tokens[-3:] == [AAB, T, END], grammar
        assert len(matcher.tokens) <= budget, grammar


@pytest.mark.parametrize(
    ("terminal", "expected"),
    [
        ("<s>", [S]),
        (f"<[{AB}]>", [AB]),
        (f"<[{A}-{B},{T}]>", [A, B, T]),
        (f"<[^0-{T}]>", [AB, BA, AAB]),
        ("<[*]>", [token for token in range(AAB + 1) if token != END]),
    ],
)
def test_a_terminal_of_lark_is_one_token(terminal, expected):
    matcher = matcher_of(f"start: {terminal}")
    assert allowed(mask(matcher)) == expected
    assert matcher.accept(expected[-1:])
    assert allowed(mask(matcher)) == [END]


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ("root ::= <[9999]>", f"the token 9999, but this model's are 0 to {AAB}"),
        ("root ::= !<u>", 'the token "<u>", which this model does not have'),
        ("start: <u>", 'the token "<u>", which this model does not have'),
        (f"start: <[^0-{AAB}]>", "none of this model's"),
    ],
)
def test_a_token_that_the_model_lacks_is_refused(grammar, cause):
    with pytest.raises(RefusalError, match=cause):
        matcher_of(grammar)
