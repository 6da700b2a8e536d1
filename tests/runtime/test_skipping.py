"""A history that skips tokens as it catches up knows the same entries as one that reads them."""

import json

import pytest

from harness.text import END, Language, allowed, mask, record
from tests.support.sets import TEXT, between, map_of, set_of
from vllm_structured_plugin.common.vocabulary import Vocabulary
from vllm_structured_plugin.runtime.filters.unique.configurations import Transitions
from vllm_structured_plugin.runtime.runtime import Runtime
from vllm_structured_plugin.runtime.table import Table

QUOTE = ord('"')
REOPENS = b"}, {"  # a token that closes one map, and opens another with the same id
MAPS = {"type": "array", "items": map_of(TEXT)}


@pytest.fixture(scope="module")
def table():
    pieces = (*Vocabulary.of_bytes().pieces, REOPENS)
    return Table(Vocabulary(pieces, frozenset({END}), END), 2**24, mask_budget_ms=1000)


def lagging(table, schema, text):
    """Return a matcher that has taken the text with no mask, so that its history is behind."""
    matcher = Runtime(table).matcher(Language("json", schema).program, frozenset({END}))
    matcher.table_state()
    first, *later = text.split(REOPENS)
    tokens = list(first)
    for part in later:
        tokens += [table.vocabulary.pieces.index(REOPENS), *part]
    assert matcher.accept(tokens)
    return matcher


def may_close(matcher):
    return QUOTE in allowed(mask(matcher))


@pytest.mark.parametrize(
    ("schema", "text", "is_new"),
    [
        (map_of(TEXT), b'{"first": "a long value", "first', False),
        (map_of(TEXT), b'{"first": "a long value", "a long value', True),
        (map_of(map_of(TEXT)), b'{"outer": {"inner": "value"}, "outer', False),
        (map_of(map_of(TEXT)), b'{"outer": {"inner": "value"}, "inner', True),
        (map_of(map_of(TEXT)), b'{"outer": {"inner": "value"}, "other": {"inner', True),
        (map_of(MAPS), b'{"list": [{"first": "value"} , {"other": "value", "first', True),
        (MAPS, b'[{"first": "value"}, {"other": "value", "first', True),
        (MAPS, b'[{"first": "value"}, {"other": "value", "other', False),
        (map_of(TEXT), b'{"an \\u0065scape": "value", "an escape', False),
        (map_of(set_of(between(0, 99))), b'{"first": [11, 22, 33], "first', False),
    ],
)
def test_an_entry_is_a_repeat_only_within_its_own_scope(table, schema, text, is_new):
    assert may_close(lagging(table, schema, text)) == is_new


@pytest.mark.parametrize("depth", [3, 70, 300])
def test_a_key_is_known_again_after_a_deep_value(table, depth):
    text = b'{"top": ' + b"".join(b'{"k%d": ' % level for level in range(depth)) + b"[[[[[[0]]]]]]"
    matcher = lagging(table, {"type": "object"}, text + b"}" * depth + b', "k0')
    assert may_close(matcher)
    matcher.rollback(2)
    assert matcher.accept(list(b"top"))
    assert not may_close(matcher)


def test_a_rollback_may_end_among_skipped_tokens(table):
    text = b'[{"first": "value", "other": "value"} , {"third": "value", "fi'
    for length in range(len(b'[{"first"'), len(text)):
        matcher = lagging(table, MAPS, text)
        mask(matcher)
        matcher.rollback(len(text) - length)
        judge = lagging(table, MAPS, b"")
        for byte in text[:length]:
            mask(judge)  # so it never lags
            assert judge.accept([byte])
        for ending in (b'first"', b'", "first"', b'", "third"', b'r"', b'd": "", "third"'):
            verdict = judge.accept(list(ending))
            assert matcher.accept(list(ending)) == verdict, (text[:length], ending)
            if verdict:
                matcher.rollback(len(ending))
                judge.rollback(len(ending))


def test_named_members_are_not_read_in_python(table, monkeypatch):
    read = []
    after_token = Transitions.after_token

    def counting(transitions, config, token):
        read.append(token)
        return after_token(transitions, config, token)

    monkeypatch.setattr(Transitions, "after_token", counting)
    members = {f"member {number}": "a value" for number in range(100)}
    schema = {**record(**dict.fromkeys(members, TEXT)), "additionalProperties": TEXT}
    text = json.dumps({**members, "extra": ""}).encode()[:-1] + b', "extra'
    assert not may_close(lagging(table, schema, text))
    assert len(read) < len(text) / 50
