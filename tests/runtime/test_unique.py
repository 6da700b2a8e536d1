"""No item of a set and no key of a map repeats, and no mask leads into a dead end for that."""

import itertools
import json

import numpy as np
import pytest

from harness.text import END, Language, allowed, mask, record, refused, tokens_needed
from tests.support.seeds import seeded
from tests.support.sets import FLAG, TEXT, between, is_valid, map_of, set_of
from vllm_structured_plugin.common.vocabulary import Vocabulary
from vllm_structured_plugin.program.interpreter import Interpreter
from vllm_structured_plugin.runtime.filters.unique.configurations import Transitions
from vllm_structured_plugin.runtime.filters.unique.filter import UniquenessFilter
from vllm_structured_plugin.runtime.runtime import Runtime
from vllm_structured_plugin.runtime.table import Table

NUMBER = {"type": "number"}
SHORT = {**TEXT, "pattern": "^(|a|ab|,)$"}
POINT = record(x=FLAG, y={"const": 1})


def lists(items, most):
    sizes = range(most + 1)
    return [f"[{','.join(pick)}]" for n in sizes for pick in itertools.product(items, repeat=n)]


def objects(keys, values, most):
    members = [f'"{key}":{value}' for key in keys for value in values]
    return [f"{{{text[1:-1]}}}" for text in lists(members, most)]


WORDS = ['""', '"a"', '"ab"', '","']
POINTS = objects("xy", ["true", "false", "1"], 2)
POINTS = [text for text in POINTS if is_valid(POINT, text)]
PICKS = lists(["true", "false"], 3)

# name: schema, and texts among which are all that can be written with no white space
FINITE = {
    "strings": (set_of(SHORT), lists(WORDS, 5)),
    "with a minimum": (set_of(SHORT, minItems=3), lists(WORDS, 5)),
    "objects in any order": (set_of(POINT), lists(POINTS, 3)),
    "sets of sets": (set_of(set_of(FLAG), maxItems=3), lists(PICKS[:7], 3)),
    "sets of lists": (
        set_of({"type": "array", "items": FLAG, "maxItems": 1}),
        lists(PICKS[:3], 4),
    ),
    "a tuple": (
        set_of(False, prefixItems=[FLAG, {"enum": [True, 1]}, FLAG]),
        lists(["true", "false", "1"], 3),
    ),
    "contains": (
        set_of(between(1, 3), contains={"const": 2}, minItems=2),
        lists("123", 4),
    ),
    "numbers that begin alike": (
        set_of(between(1, 12), prefixItems=[{"const": 1}], maxItems=3),
        lists([str(n) for n in range(1, 13)], 3),
    ),
    "keys": (map_of({"const": 1}, propertyNames=SHORT), objects(["", "a", "ab", ","], "1", 5)),
    "so many keys": (
        map_of({"const": 1}, propertyNames=SHORT, minProperties=2, maxProperties=3),
        objects(["", "a", "ab", ","], "1", 4),
    ),
    "a repeat ends one branch": (
        {
            "anyOf": [
                {"type": "array", "prefixItems": [items, {"const": kind}], "items": False}
                for items, kind in [
                    (set_of(SHORT, maxItems=2), 1),
                    ({"type": "array", "items": SHORT, "maxItems": 2}, 2),
                ]
            ]
        },
        ["[]", *(f"[{one}{kind}]" for one in lists(WORDS, 2) for kind in ("", ",1", ",2"))],
    ),
}


@pytest.mark.parametrize(("schema", "texts"), FINITE.values(), ids=FINITE)
def test_a_mask_allows_just_the_tokens_that_lead_to_a_valid_text(schema, texts):
    """The tokens are cut from valid and invalid texts, so many of them span several entries."""
    rng = seeded()
    valid = {text.encode() for text in texts if is_valid(schema, text)}
    starts = {text[:length] for text in valid for length in range(len(text) + 1)}
    cuts = [(text.encode(), rng.randrange(len(text))) for text in rng.choices(texts, k=600)]
    long_pieces = sorted({text[at : at + rng.randint(2, 14)] for text, at in cuts})
    pieces = (*Vocabulary.of_bytes().pieces, *long_pieces)
    table = Table(Vocabulary(pieces, frozenset({END}), END), 2**24, mask_budget_ms=1000)
    program = Language("json", schema, max_whitespace=0, any_key_order=True).program

    for _ in range(40):
        matcher = Runtime(table).matcher(program, frozenset({END}))
        text = b""
        while not matcher.is_finished:
            expected = [token for token, piece in enumerate(pieces) if text + piece in starts]
            expected = sorted(expected + [END] * (text in valid))
            assert allowed(mask(matcher)) == expected, text
            token = rng.choice(expected)
            assert matcher.accept([token])
            text += pieces[token]


@pytest.mark.parametrize(
    ("first", "second", "are_equal"),
    [
        ('"é"', r'"\u00E9"', True),
        ('"😀"', r'"\ud83d\ude00"', True),
        ('"/"', r'"\/"', True),
        ('"a"', '"a "', False),
        ('"true"', "true", False),
        ("1", "1.0", True),
        ("1", "true", False),
        ("0", "-0.0", True),
        ("0", "false", False),
        ("120", "1.2e2", True),
        ("12", "120", False),
        ("1", "-1", False),
        ("0.1", "0.10000000000000000001", True),
        ("1", "0.99999999999999999999", True),
        ("9007199254740993", "9007199254740992", False),
        ("[1, 2]", "[2, 1]", False),
        ("[[1], 2]", "[[1, 2]]", False),
        ("[]", "{}", False),
        ('{"a": 1, "b": [2]}', '{ "b":[2.0],"\\u0061":1 }', True),
        ('{"a": 1, "b": 2}', '{"a": 2, "b": 1}', False),
    ],
)
def test_items_are_equal_as_json_schema_says(first, second, are_equal):
    schema = set_of({})
    text = f'[{first}, "other", {second}]'
    assert is_valid(schema, text) != are_equal
    language = Language("json", schema)
    assert (text in language) != are_equal

    matcher = language.matcher()
    is_sampled = all(
        token in allowed(mask(matcher)) and matcher.accept([token]) for token in text.encode()
    )
    assert is_sampled != are_equal

    interpreter = Interpreter(language.program)
    state = interpreter.start
    for byte in text.encode():
        state = interpreter.step(state, byte)
    assert interpreter.is_complete(state) != are_equal


@pytest.mark.parametrize(
    ("schema", "start", "stuck"),
    [
        (set_of(NUMBER), "[0, 0", ",] eE"),
        (set_of(between(0, 1, "number")), "[1, ", ""),
        (set_of({**NUMBER, "multipleOf": 0.5, "maximum": 1, "minimum": -90}), "[1, ", "1"),
        (set_of({"enum": [f"item {n}" for n in range(100)]}), '["item 99", "item 9', "9"),
        (set_of({**TEXT, "maxLength": 2}), '["ab", "a', "b"),
    ],
)
def test_what_can_only_become_a_repeat_is_masked(schema, start, stuck):
    language = Language("json", schema)
    without_set = Language("json", {**schema, "uniqueItems": False})
    rows = []
    for matcher in (without_set.matcher(), language.matcher()):
        assert matcher.accept(list(start.encode()))
        rows.append(set(allowed(mask(matcher))))
    assert rows[0] - rows[1] - set(b"\t\n\r") == set(stuck.encode())


def test_each_map_has_keys_of_its_own():
    language = Language("json", {"type": "object"})
    assert '{"a": {"a": 1}, "b": [{"a": 1}, {"a": {"b": 2}}]}' in language
    assert '{"a": {"b": 1}, "a": 2}' not in language
    assert '{"a": [{"b": 1, "c": {}, "b": 2}]}' not in language


@pytest.mark.parametrize(
    "schema",
    [
        set_of(SHORT, minItems=5),
        set_of(POINT, minItems=3),
        set_of(False, prefixItems=[FLAG, {"const": True}], minItems=2),
    ],
)
def test_a_set_that_could_run_out_of_values_is_refused(schema):
    (problem,) = refused("json", schema).problems
    assert problem.keyword == "uniqueItems"
    assert "different values" in problem.reason


CITIES = [f"{'very ' * (n % 4)}city {n}" for n in range(70)]
REAL = {
    "strings": set_of(TEXT, minItems=3),
    "short strings": set_of({**TEXT, "pattern": "^[ab]{0,2}$"}, minItems=4),
    "integers": set_of(between(0, 99), minItems=12),
    "an enum": set_of({"enum": CITIES}, minItems=2),
    "objects": set_of(record(name={"enum": ["a", "b"]}, on=FLAG), minItems=3),
    "a map": map_of(FLAG, minProperties=3),
    "free JSON": {"type": "object"},
    "after a string": record(note=TEXT, tags=set_of(TEXT, minItems=20), last=FLAG),
}


def repetitive_token(core, rng, candidates, written):
    """Like a model in a loop, it prefers what it has written, and what closes an item."""
    favoured = {*written, *core.encode('"'), *core.encode(","), *core.encode('","')}
    preferred = sorted(favoured.intersection(candidates))
    return rng.choice(preferred if preferred and rng.random() < 0.8 else candidates)


@pytest.mark.parametrize("schema", REAL.values(), ids=REAL)
def test_an_output_that_would_repeat_ends_validly_within_any_budget(core, schema):
    rng = seeded()
    options = {"finish_within_budget": True, "max_whitespace": 2}
    roomy = core.start({"json": schema}, extra_args=options)
    least = tokens_needed(roomy.structured_output_request.grammar.matcher)
    for spare in (0, 1, 2, 3, 5, 8, 13, 21, 34, 55):
        request = core.start({"json": schema}, max_tokens=least + spare, extra_args=options)
        while not request.is_finished():
            token = repetitive_token(core, rng, core.allowed(request), request.output_token_ids)
            assert core.commit(request, [token])
        *tokens, last = request.output_token_ids
        text = core.tokenizer.decode(tokens)
        assert last == core.eos, text
        assert is_valid(schema, text), text


BRANCHING = {"anyOf": [record(a=set_of(TEXT), b=FLAG), record(a={"type": "array"}, c=FLAG)]}


@pytest.mark.parametrize("budget", [False, True])
@pytest.mark.parametrize("schema", [*REAL.values(), BRANCHING], ids=[*REAL, "a union"])
def test_the_rows_for_drafts_are_those_of_a_request_that_wrote_them(core, schema, budget):
    rng = seeded(1)
    options = {"finish_within_budget": budget, "max_whitespace": 1}
    request = core.start({"json": schema}, max_tokens=160, extra_args=options)
    twin = core.start({"json": schema}, max_tokens=160, extra_args=options)
    matcher = twin.structured_output_request.grammar.matcher
    while not request.is_finished() and len(matcher.tokens) < 60:
        drafts = []
        expected = [mask(matcher)]
        while len(drafts) < 3 and not matcher.is_finished:
            drafts.append(repetitive_token(core, rng, allowed(expected[-1]), matcher.tokens))
            assert matcher.accept(drafts[-1:])
            expected.append(mask(matcher))
        assert np.array_equal(core.rows(request, drafts)[: len(expected)], expected)
        kept = rng.randint(1, len(drafts))
        matcher.rollback(len(drafts) - kept)
        assert core.commit(request, drafts[:kept])


def test_a_draft_that_repeats_is_the_last_that_is_judged(core):
    request = core.start({"json": set_of(TEXT)}, '["red", "')
    drafts = core.encode('red", "')
    rows = core.rows(request, drafts)
    assert drafts[0] in allowed(rows[0])
    assert drafts[1] not in allowed(rows[1])
    assert (rows[2:] == -1).all()
    assert core.manager.trim_spec_tokens(request, drafts) == drafts[:2]


def test_a_set_of_new_strings_needs_no_rows_of_its_own(core):
    request = core.start({"json": set_of(TEXT)}, '["red", "green", "bl')
    step = core.manager.grammar_bitmask({"r": request}, ["r"], {"r": core.encode("ue")})
    assert len(step.own_rows) == 0


def test_what_was_written_is_known_after_a_clear_and_after_a_long_rollback():
    table = Table(Vocabulary.of_bytes(), 2**22, mask_budget_ms=10)
    matcher = Runtime(table).matcher(
        Language("json", map_of(set_of(TEXT))).program, frozenset({END})
    )
    start = b'{"k": ["a", "b"], "l": ["a", '
    assert matcher.accept(list(start))
    table.clear()
    assert not matcher.accept(list(b'"a"'))
    assert not matcher.accept(list(b'"b"], "k"'))
    more = json.dumps([f"item {n}" for n in range(40)])[1:-1].encode()
    assert matcher.accept(list(more))
    matcher.rollback(len(more))
    assert not matcher.accept(list(b'"a"'))
    assert matcher.accept([*more, *b"]}", END])


def test_new_strings_are_written_without_a_look_from_the_history(core, monkeypatch):
    keys = {"type": "object", "patternProperties": {"^[a-z_]{1,255}$": set_of(TEXT)}}
    request = core.start({"json": keys})
    monkeypatch.delattr(Transitions, "after_token")
    monkeypatch.delattr(UniquenessFilter, "narrow")
    for token in core.encode('{"first_name": ["Ada", "Adam"], "last_name": ["Byron"]}'):
        assert token in core.allowed(request)
        assert core.commit(request, [token])


@pytest.mark.parametrize("options", [{}, {"any_key_order": True}, {"finish_within_budget": True}])
def test_wide_records_that_differ_late_stay_within_the_work_limit(core, options):
    flags = {f"flag_{n}": False for n in range(30)}
    schema = set_of(record(**dict.fromkeys(flags, FLAG)))
    text = json.dumps([flags, {**flags, "flag_29": True}, {**flags, "flag_28": True}])
    request = core.start({"json": schema}, max_tokens=2000, extra_args=options)
    for token in core.encode(text):
        assert token in core.allowed(request)
        assert core.commit(request, [token])


def test_entries_that_were_rolled_back_leave_no_trace_under_a_budget(core):
    schema = set_of({**TEXT, "format": "date"}, minItems=3)
    start = '["1111-11-11","1111-11-1'
    options = {"finish_within_budget": True}
    request = core.start({"json": schema}, start, max_tokens=43, extra_args=options)
    matcher = request.structured_output_request.grammar.matcher
    before = allowed(mask(matcher))
    tokens = core.encode('0","')
    assert matcher.accept(tokens)
    matcher.rollback(len(tokens))
    assert allowed(mask(matcher)) == before
