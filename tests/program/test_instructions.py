"""What each instruction means, to the interpreter and to the mask table alike."""

import pytest

from harness.text import END, table
from tests.support.handwritten_programs import instruction, program, read
from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.program.interpreter import Interpreter
from vllm_structured_plugin.runtime.table import DEAD

RETURN = instruction(op.RETURN)


def interpreter_accepts(written, text):
    interpreter = Interpreter(written)
    state = interpreter.start
    for byte in text.encode():
        state = interpreter.step(state, byte)
    return interpreter.is_complete(state)


def table_accepts(written, text):
    def final_state():
        state = table().start(written, frozenset({END}))
        for token in [*text.encode(), END]:
            state = table().advance(state, token)
        return state

    return table().attempt(final_state) != DEAD


@pytest.fixture(params=[interpreter_accepts, table_accepts], ids=["interpreter", "table"])
def accepted(request):
    def of(instructions, texts):
        written = program([RETURN, *instructions], entry=5)
        return [text for text in texts if request.param(written, text)]

    return of


def test_each_range_goes_on_at_its_own_address_and_the_last_may_end_the_code(accepted):
    instructions = [
        instruction(op.JUMP, then=15),
        read(op.VALUE, "!", then=0),
        read(op.VALUE, "ac", then=0),
        read(op.ALSO, "ce", then=10),
    ]
    texts = ["a", "a!", "c", "c!", "e", "e!", "f", "!"]
    assert accepted(instructions, texts) == ["a", "c", "c!", "e!"]


def test_a_rule_has_a_register_of_its_own_and_gives_the_callers_back(accepted):
    instructions = [
        # 5: at most twice, "(" and the rule
        instruction(op.FORK, 0, then=10),
        instruction(op.COUNT, 2, 1, then=15),
        read(op.SYNTAX, "(", then=20),
        instruction(op.CALL, 25, then=5),
        # 25: at most three times "a"
        instruction(op.FORK, 0, then=30),
        instruction(op.COUNT, 3, 1, then=35),
        read(op.VALUE, "a", then=25),
    ]
    texts = ["", "(aaa(aaa", "(aaaa", "(((", "a"]
    assert accepted(instructions, texts) == ["", "(aaa(aaa"]


def test_a_bit_is_claimed_once_and_room_counts_the_bits(accepted):
    instructions = [
        instruction(op.FORK, 0, then=10),
        instruction(op.FEWER, 2, then=15),
        instruction(op.FORK, 25, then=20),
        instruction(op.FORK, 35, then=45),
        instruction(op.CLAIM, 0, then=30),
        read(op.VALUE, "a", then=5),
        instruction(op.CLAIM, 32, then=40),
        read(op.VALUE, "b", then=5),
        instruction(op.CLAIM, op.REGISTER_BITS - 1, then=50),
        read(op.VALUE, "c", then=5),
    ]
    texts = ["ab", "ca", "c", "aa", "cc", "abc"]
    assert accepted(instructions, texts) == ["ab", "ca", "c"]


def test_a_shortcut_is_a_jump_and_a_failure_ends_one_thread(accepted):
    instructions = [
        instruction(op.FORK, 10, then=15),
        instruction(op.FAIL),
        instruction(op.SHORTCUT, op.COUNTED, 1, then=20),
        read(op.VALUE, "a", then=0),
    ]
    assert accepted(instructions, ["", "a", "b", "aa"]) == ["a"]
