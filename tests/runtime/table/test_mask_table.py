"""Rows from the shared table against matchers that share nothing."""

import json
from functools import cache

import llguidance
import llguidance.hf
import numpy as np
import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st

from harness.text import Language, allowed, mask, record, tag, tokens_needed
from tests.support.seeds import seeded
from tests.support.strategies import REGEXES, SCHEMAS
from vllm_structured_plugin.common.errors import RefusalError
from vllm_structured_plugin.common.vocabulary import Vocabulary
from vllm_structured_plugin.program.interpreter import Interpreter
from vllm_structured_plugin.runtime.batch.fill import Filler, Step
from vllm_structured_plugin.runtime.runtime import Runtime
from vllm_structured_plugin.runtime.table import Table


@pytest.fixture(scope="module")
def table(core):
    """Real tokens, but few enough to try each in turn: the odd ones, and a sample of the words."""
    full = core.manager.service.vocabulary
    real = [piece for token, piece in enumerate(full.pieces) if token not in full.special]
    odd = [
        p for p in real if len(p) == 1 or len(p) > 18 or not p.strip() or b'"' in p or b"\\" in p
    ]
    broken = [p for p in real if not p.isascii()][::8]
    pieces = (b"<end>", *odd, *broken, *real[::150], b"\xe2\x80\xa8", b"\xe2\x80", b"", b"a")
    return Table(Vocabulary(pieces, frozenset({0}), 0), 2**22, 10)


def check_walk(table, language, rng, steps):
    fresh = Interpreter(language.program)
    step, state = cache(fresh.step), fresh.start
    matcher, pieces = (
        Runtime(table).matcher(language.program, frozenset({0})),
        table.vocabulary.pieces,
    )

    def after(piece):
        onward = state
        for byte in piece:
            onward = onward and step(onward, byte)
        return onward

    for _ in range(steps):
        expected = [token for token, piece in enumerate(pieces) if token and piece and after(piece)]
        assert allowed(mask(matcher)) == [0] * fresh.is_complete(state) + expected
        if not expected:
            break
        marks = [t for t in expected if pieces[t].strip() and not pieces[t].strip().isalpha()]
        token = rng.choice(marks if marks and rng.random() < 0.6 else expected)
        assert matcher.accept([token])
        state = after(pieces[token])


@settings(max_examples=settings().max_examples // 2)
@given(schema=SCHEMAS, seed=st.integers())
def test_cached_rows_equal_a_fresh_matchers_for_schemas(table, schema, seed):
    try:
        language = Language("json", schema, max_whitespace=5)
    except RefusalError:
        reject()
    for walk in range(2):
        check_walk(table, language, seeded(seed + walk), 10)


@given(pattern=REGEXES, seed=st.integers())
def test_cached_rows_equal_a_fresh_matchers_for_regexes(table, pattern, seed):
    try:
        language = Language("regex", pattern)
    except RefusalError:
        reject()
    check_walk(table, language, seeded(seed), 4)


WORDS = {"type": "string", "pattern": "^[a-z ]*$"}
CALL = {"type": "tag", "begin": "<f>", "content": {"type": "any_text"}, "end": "</f>"}


@pytest.mark.parametrize(
    ("kind", "spec"),
    [
        ("json", {"type": "string", "minLength": 9, "maxLength": 30}),
        ("json", {"type": "string", "maxLength": 150}),
        ("json", {"type": "string", "pattern": "end", "maxLength": 100}),
        ("json", {"type": "string", "pattern": "^.+$"}),
        ("json", {"type": "string", "pattern": "^[a-z ]{1,100}$"}),
        ("json", {"type": "string", "format": "hostname"}),
        ("json", {"type": "string", "pattern": r"^(\S+\s*){1,60}$", "maxLength": 250}),
        ("json", {"type": "string", "pattern": r"^(.{2,30}\n){1,200}$"}),  # as loops
        ("json", {"anyOf": [{"maxLength": 3, "type": "string"}, {"const": "a long constant"}]}),
        # A free string beside a pattern, which goes on in ways that the string does not.
        ("json", {"anyOf": [record(a={"type": "string"}), record(a=WORDS, b={"const": 1})]}),
        ("structural_tag", tag({"type": "triggered_tags", "triggers": ["<f"], "tags": [CALL]})),
        ("regex", r"(\w+ ?){1,30}"),
        ("regex", r"[\w,]{1,90}"),
        ("regex", "([0-9A-Za-z]{8}-[a-z]{3,5}[.,] ?)+"),  # a slice, up to a length
        ("regex", r"( ?[a-z]{4}[A-Z0-9]\w{2})+"),
        ("grammar", 'root ::= ([^.]{2,120} "."){1,3}'),
        ("regex", "[a-z]*a[a-z]{10}"),  # more states than the proof of a slice can hold
        ("grammar", 'root ::= [^"]{3,40} "\\"" [a-zA-Z_]*'),
    ],
)
def test_every_shortcut_gives_the_row_that_trying_each_token_does(table, kind, spec):
    for seed in range(4):
        check_walk(table, Language(kind, spec), seeded(seed), 40)


@pytest.mark.parametrize(
    "bounds", [{"minLength": 120}, {"minLength": 60, "maxLength": 70}, {"pattern": "end$"}]
)
def test_a_steered_string_allows_just_the_tokens_that_leave_enough(table, bounds):
    program = Language("json", record(a={"type": "string", **bounds}), steerable=True).program
    head = [table.vocabulary.byte_tokens[byte] for byte in b'{"a":"Once']

    def started(tokens_left):
        matcher = Runtime(table).matcher(program, frozenset({0}), len(head) + tokens_left)
        assert matcher.accept(head)
        return matcher

    free, needs = started(10**6), {}
    for token in allowed(mask(free)):
        assert free.accept([token])
        needs[token] = tokens_needed(free)
        free.rollback(1)
    assert len(set(needs.values())) > 1
    for tokens_left in range(tokens_needed(free), max(needs.values()) + 3):
        expected = [token for token, need in needs.items() if need < tokens_left]
        assert allowed(mask(started(tokens_left))) == expected


def test_rows_equal_llguidances_where_both_read_a_constraint_alike(core):
    pattern = r'[A-Z][a-z]{1,8}( [a-z"é]+){0,3}: [0-9]{2}'
    tokenizer = llguidance.hf.from_tokenizer(core.tokenizer)
    grammar = f'%llguidance {{"no_forcing": true}}\nstart: /{pattern}/'
    rng = seeded()
    for _ in range(5):
        request, judge = core.start({"regex": pattern}), llguidance.LLMatcher(tokenizer, grammar)
        for _ in range(20):
            options = core.allowed(request)
            assert options == allowed(np.frombuffer(judge.compute_bitmask(), np.int32))
            if (token := rng.choice(options)) == core.eos:
                break
            assert core.commit(request, [token])
            assert judge.consume_token(token)


def test_a_table_that_is_emptied_under_live_requests_gives_the_same_rows(core):
    vocabulary, rng = core.manager.service.vocabulary, seeded()
    tables = Table(vocabulary, 2**17, 10), Table(vocabulary, 2**27, 10)
    fillers = [Filler(table, 8, 2, 2**20) for table in tables]
    schemas = [{"items": record(text={"maxLength": 500 + n}), "minItems": 50} for n in range(8)]
    programs = [Language("json", {**schema, "type": "array"}).program for schema in schemas]
    groups = [[Runtime(t).matcher(p, frozenset({core.eos})) for p in programs] for t in tables]
    output = core.encode(json.dumps([{"text": "some words " * 9}] * 5))
    for index, token in enumerate(output[:-1]):
        drafts = [[token, rng.choice(output[index:])] for _ in programs]
        for filler, group in zip(fillers, groups, strict=True):
            filler.fill(Step(group, drafts, {}))
        small, large = (filler.mirror.end_step() for filler in fillers)
        assert np.array_equal(small, large)
        assert all(matcher.accept([token]) for group in groups for matcher in group)
    assert tables[0].generation > 5
    for group in groups:
        group[0].rollback(100)
    assert np.array_equal(mask(groups[0][0]), mask(groups[1][0]))
