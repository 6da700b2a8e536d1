"""Threads that others cover are dropped. That changes no mask, and keeps states small."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.text import END, Language, allowed, mask, table
from tests.support.seeds import seeded
from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.program.assembler import Assembler
from vllm_structured_plugin.program.interpreter import Interpreter
from vllm_structured_plugin.runtime.runtime import Runtime


def counted(bodies):
    bounds = st.tuples(st.integers(0, 2), st.integers(1, 3))
    return st.builds(lambda body, b: f"({body}){{{b[0]},{b[0] + b[1]}}}", bodies, bounds)


BODIES = st.recursive(
    st.sampled_from(['"a"', '"b"', "[ab]", '"a"+', '"b"?', '"ab"', "pair"]),
    lambda inner: (
        counted(inner)
        | st.builds("{} {}".format, inner, inner)
        | st.builds("({} | {})".format, inner, inner)
    ),
    max_leaves=5,
)


def assert_masks_are_the_interpreters(language, rng, steps):
    """The interpreter keeps every thread."""
    judge = Interpreter(language.program)
    state, matcher = judge.start, language.matcher()
    for _ in range(steps):
        options = sorted(judge.next_bytes(state))
        assert allowed(mask(matcher)) == options + [END] * judge.is_complete(state)
        if not options:
            return
        byte = rng.choice(options)
        state = judge.step(state, byte)
        assert matcher.accept([byte])


@given(body=counted(BODIES), seed=st.integers())
def test_nested_and_ambiguous_counts_keep_their_masks(body, seed):
    language = Language("grammar", f'root ::= {body} "c"?\npair ::= [ab]{{1,2}}')
    assert_masks_are_the_interpreters(language, seeded(seed), 20)


def test_a_register_of_bits_is_not_compared_as_a_count():
    """After "a" one thread has bit 0 and the other bit 1, and only the latter can go on to "b"."""
    asm = Assembler()
    then_b = asm.claim(0, asm.literal(op.VALUE, b"b", asm.done))
    then_c = asm.claim(1, asm.literal(op.VALUE, b"c", asm.done))
    first = asm.literal(op.VALUE, b"a", asm.fork((then_b, then_c)))
    program = asm.finish(asm.fork((asm.claim(0, first), asm.claim(1, first))))
    matcher = Runtime(table()).matcher(program, frozenset({END}))
    assert matcher.accept(b"a")
    assert bytes(allowed(mask(matcher))) == b"bc"


@pytest.mark.parametrize(
    "grammar",
    [
        'root ::= ([a-z]+ " "?){1,500}',
        'root ::= word{0,500}\nword ::= [a-z]+ " "?',
        'root ::= ([a-z ]{1,30} "\\n"?){1,100}',
        'root ::= (([a-z]+ " "?){1,20} "."?){1,100}',
        "root ::= ([a-z ] | [a-z ] [a-z ]){1,900}",
    ],
)
def test_an_ambiguous_count_leaves_few_threads(grammar):
    matcher = Language("grammar", grammar).matcher()
    assert matcher.accept(b"some plain words " * 30)
    assert table().save(matcher.table_state()).sizes.sum() < 40


def test_a_lower_bound_leaves_about_a_thread_for_each_count_below_it():
    matcher = Language("grammar", 'root ::= ([a-z]+ " "?){200,300}').matcher()
    assert matcher.accept(b"some plain words " * 10)
    assert table().save(matcher.table_state()).sizes.sum() < 3 * 200
