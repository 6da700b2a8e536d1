"""The printer's output, against text written by hand."""

from textwrap import dedent

import pytest

from tests.support.handwritten_programs import instruction, program, read
from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.program.printer import dump

RETURN = instruction(op.RETURN)


def listing(text):
    return dedent(text).strip()


def test_code_is_printed_in_the_order_of_execution_with_each_rule_apart():
    instructions = [
        RETURN,
        instruction(op.FAIL),  # nothing leads here
        read(op.SYNTAX, "!", then=0),
        instruction(op.CALL, 10, then=0),
        read(op.VALUE, "az", then=15),
        read(op.ALSO, "_", then=0),
    ]
    assert dump(program(instructions, entry=20)) == listing("""
        entry:
           20  value     'a'-'z' -> 15
           25  also      '_' -> 0
           15  call      10
            0  return

        rule 10:
           10  syntax    '!' -> 0
    """)


def test_a_loop_and_a_recursive_rule_are_printed_once():
    instructions = [
        RETURN,
        instruction(op.JUMP, then=10),
        instruction(op.FORK, 0, then=15),
        instruction(op.COUNT, 3, 1, then=20),
        read(op.MARKUP, "(", then=25),
        instruction(op.CALL, 5, then=5),
    ]
    assert dump(program(instructions, entry=5)) == listing("""
        entry:
            5  jump      10
           10  fork      15 or 0
           15  count     if below 3, add 1
           20  markup    '('
           25  call      5 -> 5
            0  return
    """)


@pytest.mark.parametrize(
    ("first", "expected"),
    [
        (
            instruction(op.SHORTCUT, op.shortcut_operand(op.IN_STRING, 3, 90), 40),
            "shortcut  in string, at most 40, margin 3, horizon 90",
        ),
        (
            instruction(op.SHORTCUT, op.shortcut_operand(op.COUNTED, 1), 9),
            "shortcut  counted, at most 9, margin 1",
        ),
        (instruction(op.SHORTCUT, op.IN_GAP, 128), "shortcut  in gap, at most 128"),
        (instruction(op.SHORTCUT, op.IN_TEXT, op.UNLIMITED), "shortcut  in text"),
        (instruction(op.FEWER, 2), "fewer     than 2 bits set"),
        (instruction(op.CLAIM, 7), "claim     bit 7"),
        (instruction(op.REMAINDER, 7, 4), "remainder add 4, modulo 7"),
        (instruction(op.END_ENTRY, 0, 4), "end entry reserve 4"),
        (instruction(op.TEXT, 0, 255), "text      0x00-0xff"),
        (read(op.PROSE, "\t\n", then=0), r"prose     '\t'-'\n'"),
        (read(op.VALUE, " \x7f", then=0), "value     ' '-0x7f"),
        (instruction(op.FAIL), "fail"),
    ],
)
def test_operands_are_unpacked(first, expected):
    assert dump(program([RETURN, first], entry=5)).splitlines()[1] == f"    5  {expected}"
