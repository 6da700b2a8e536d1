"""Programs written out by hand, so that these tests do not rest on the assembler."""

from array import array

from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.program.program import Program


def instruction(opcode, a=0, b=0, then=0):
    """With absolute addresses. The instructions of a program lie at 0, 5, 10 and so on."""
    return opcode, a, b, then


def read(role, characters, then):
    """One character, or the range from the first to the last."""
    return instruction(role, ord(characters[0]), ord(characters[-1]), then)


def program(instructions, entry):
    code = array("i")
    for opcode, a, b, then in instructions:
        here = len(code)
        if opcode in (op.FORK, op.CALL):
            a -= here
        code.extend((opcode, a, b, then - here, 0))
    return Program.of(code.tobytes(), entry)
