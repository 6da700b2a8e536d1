"""Programs share their rules, the table loads only what is used, and a clear costs only time."""

import json
import pickle

import numpy as np
import pytest

from harness.text import END, Language, mask, record, tag
from tests.support.seeds import seeded
from vllm_structured_plugin.common.vocabulary import Vocabulary
from vllm_structured_plugin.program import wire
from vllm_structured_plugin.program.cache import ProgramCache
from vllm_structured_plugin.runtime.batch.fill import Filler, Step
from vllm_structured_plugin.runtime.runtime import Runtime
from vllm_structured_plugin.runtime.table import Table
from vllm_structured_plugin.runtime.table.bits import allows

BYTES = Vocabulary.of_bytes()
ENDS = frozenset({END})
LINK = {"type": "string", "format": "uri"}


def agent(name, count):
    """A list of tools of its own, and a call of the last."""
    tags = [
        {
            "type": "tag",
            "begin": f"<{name}{index}>",
            "content": {"type": "json_schema", "json_schema": record(**{f"{name}{index}": LINK})},
            "end": "</>",
        }
        for index in range(count)
    ]
    form = {"type": "triggered_tags", "triggers": ["<"], "tags": tags}
    last = f"{name}{count - 1}"
    call = f"Sure. <{last}>{json.dumps({last: 'https://example.org/a'})}</>"
    return Language("structural_tag", tag(form)).program, call


def serve(table, jobs):
    """Run the programs side by side, each through its text. Returns the filler."""
    filler = Filler(table, len(jobs), 0, 2**20)
    outputs = [
        (Runtime(table).matcher(program, ENDS), [*text.encode(), END]) for program, text in jobs
    ]
    for position in range(max(len(tokens) for _, tokens in outputs)):
        live = [
            (matcher, tokens[position]) for matcher, tokens in outputs if position < len(tokens)
        ]
        filler.fill(Step([matcher for matcher, _ in live], [()] * len(live), {}))
        rows = np.asarray(filler.mirror.end_step())
        for row, (matcher, token) in zip(rows, live, strict=False):
            assert allows(row, token)
            assert matcher.accept([token]), matcher.failure
    return filler


def test_a_program_is_the_same_object_after_it_has_crossed_to_another_process():
    program, _ = agent("f", 3)
    assert pickle.loads(pickle.dumps(program)) is program
    assert wire.unpack(wire.pack(program)) is program


def test_a_packed_program_runs_where_nothing_holds_the_original():
    language = Language("regex", "only (here|there) é")
    packed, identity = wire.pack(language.program), language.program.identity
    del language
    program = wire.unpack(packed)
    assert program.identity == identity
    serve(Table(BYTES, 2**20, 10), [(program, "only there é")])


def test_lists_of_tools_hold_a_format_and_free_json_once():
    first, second = (Language("json", record(**{name: LINK, "any": True})).program for name in "ab")
    assert first is not second
    assert first.with_imports()[:-1] == second.with_imports()[:-1]
    assert first.length < sum(rule.length for rule in first.imports) / 20


def test_the_table_loads_only_the_tools_that_are_called():
    program, call = agent("f", 200)
    few, many = (
        serve(Table(BYTES, 2**22, 10), [job]).table_bytes
        for job in (agent("f", 2), (program, call))
    )
    code_of_tools = sum(len(rule.code) for rule in program.imports)
    assert many - few < len(program.code) + code_of_tools / 10


def test_the_table_loads_only_the_branches_of_a_long_choice_that_are_reached():
    names = [f"{number * 7919 % 100_003} street" for number in range(20_000)]
    language = Language("choice", names)
    used = serve(Table(BYTES, 2**23, 10), [(language.program, names[-1])]).table_bytes
    assert used < sum(len(rule.code) for rule in language.program.with_imports()) / 5
    assert all(name in language for name in names[::97])
    assert not any(name[:-1] in language or f"0{name}" in language for name in names[1::97])


def test_a_cache_counts_a_shared_rule_once_and_frees_it_with_its_last_holder():
    programs = [Language("json", record(**{f"k{n}": LINK})).program for n in range(50)]
    cache = ProgramCache(max_bytes=5 * programs[0].size_bytes)
    for program in programs:
        cache.put(program.identity, "value", program, other_bytes=0)
    assert all(cache.get(program.identity) for program in programs)

    plain = Language("regex", "plain").program
    cache.put("large", "value", plain, other_bytes=5 * programs[0].size_bytes - plain.size_bytes)
    assert [key for key in ("large", programs[-1].identity) if cache.get(key)] == ["large"]


def test_a_large_program_is_served_however_often_others_fill_the_table():
    names = [f"{number * 7919 % 100_003} is a rather long name" for number in range(600)]
    large = Language("choice", names).program
    table = Table(BYTES, 2**19, 10)
    assert len(large.code) > 2**19 / 2
    serve(table, [(large, names[-1]), *(agent(name, 60) for name in "abcdefghijklmnopqrstuvwxyz")])
    assert table.generation > 20


def test_a_deep_stack_comes_back_whole_after_a_clear():
    program = Language("grammar", 'root ::= "(" root ")" | "[" root "]" | "x"').program
    table = Table(BYTES, 2**24, 10)
    openers = bytes(seeded().choices(b"([", k=5000))
    matcher = Runtime(table).matcher(program, ENDS)
    assert matcher.accept([*openers, ord("x")])
    table.clear()
    closers = openers[::-1].translate(bytes.maketrans(b"([", b")]"))
    assert not matcher.accept([*closers[:-1], END])
    assert matcher.accept([*closers, END])


@pytest.mark.parametrize(("quiet_tokens", "is_served"), [(5, True), (0, False)])
def test_a_clear_cancels_the_charges_for_slow_masks_of_a_bystander_only(quiet_tokens, is_served):
    table = Table(BYTES, 2**20, 10)
    matcher = Runtime(table).matcher(Language("regex", "a*").program, ENDS)
    expected = mask(matcher)
    for _ in range(3):
        matcher.accept(b"a")
        is_within_allowance = matcher.account.charge_overrun(10, len(matcher.tokens))
        matcher.accept(b"a" * quiet_tokens)
        table.clear()
    assert is_within_allowance == is_served
    assert np.array_equal(mask(matcher), expected)
