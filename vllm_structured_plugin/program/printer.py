"""Print a program for people to read.

    entry:
       20  value     'a'-'z' -> 15
       25  also      '_' -> 0
       15  call      10
        0  return

    rule 10:
       10  syntax    '!' -> 0

An instruction goes on at the next line, unless an arrow says otherwise. Code that nothing leads to
is left out, and code that rules share is printed once. Imported rules are printed as if linked.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.program.instructions import Address, Code
from vllm_structured_plugin.program.program import Program, flattened

_MNEMONICS = {
    op.VALUE: "value",
    op.SYNTAX: "syntax",
    op.MARKUP: "markup",
    op.PROSE: "prose",
    op.TEXT: "text",
    op.ALSO: "also",
    op.FORK: "fork",
    op.JUMP: "jump",
    op.CALL: "call",
    op.RETURN: "return",
    op.COUNT: "count",
    op.FEWER: "fewer",
    op.CLAIM: "claim",
    op.FAIL: "fail",
    op.SHORTCUT: "shortcut",
    op.REMAINDER: "remainder",
    op.END_SCOPE: "end scope",
    op.BEGIN_ENTRY: "entry",
    op.END_ENTRY: "end entry",
    op.END_LOOSE_SCOPE: "end loose scope",
    op.BEGIN_LOOSE_ENTRY: "loose entry",
    op.END_LOOSE_ENTRY: "end loose entry",
    op.SEPARATOR: "separator",
    op.SET_BIT: "set",
    op.CLEAR_BIT: "clear",
    op.UNLESS_BIT: "unless",
    op.ENDING: "ending",
    op.UNLESS_ENDING: "unless ending",
    op.TOKEN: "token",
    op.TOKEN_RANGE: "tokens",
}
_FINAL = (op.RETURN, op.FAIL, op.SEPARATOR)  # nothing follows these
_SHORTCUT_KINDS = {
    op.COUNTED: "counted",
    op.IN_STRING: "in string",
    op.IN_GAP: "in gap",
    op.IN_TEXT: "in text",
}


def dump(program: Program) -> str:
    """Print the code from the entry on, and then each rule that it calls, in execution order."""
    code = flattened(program)
    printed: set[Address] = set()
    rules = [Address(program.entry)]
    sections = []
    for rule in rules:  # grows as calls are found
        if rule in printed:
            continue
        addresses = list(_in_execution_order(code, rule, printed))
        lines = ["entry:" if rule == program.entry else f"rule {rule}:"]
        for address, below in pairwise([*addresses, op.NO_ADDRESS]):
            lines.append(_line(code, address, below))
            if code[address + op.OP] == op.CALL:
                rules.append(op.target_address(code, address))
        sections.append("\n".join(lines))
    return "\n\n".join(sections)


def _in_execution_order(code: Code, start: Address, printed: set[Address]) -> Iterator[Address]:
    """Yield addresses depth first, without entering calls, and add them to `printed`."""
    pending = [start]
    while pending:
        address = pending.pop()
        if address in printed:
            continue
        printed.add(address)
        opcode = code[address + op.OP]
        if op.reads_a_byte(opcode):
            ranges = list(op.range_addresses(code, address))
            yield from ranges
            pending += [op.next_address(code, one_range) for one_range in reversed(ranges)]
            continue
        yield address
        if opcode == op.FORK:
            pending.append(op.target_address(code, address))
        if opcode not in _FINAL:
            pending.append(op.next_address(code, address))


def _line(code: Code, address: Address, below: Address) -> str:
    """Format one instruction. `below` is the instruction on the next line."""
    opcode = code[address + op.OP]
    operands = _operands(code, address)
    then = op.next_address(code, address)
    shows_its_next = opcode in (op.JUMP, op.FORK)
    if opcode not in _FINAL and not shows_its_next and then != below:
        operands += f" -> {then}"
    return f"{address:5}  {_MNEMONICS[opcode]:9} {operands}".rstrip()


def _operands(code: Code, address: Address) -> str:
    first = code[address + op.A]
    second = code[address + op.B]
    match code[address + op.OP]:
        case opcode if op.reads_a_byte(opcode):
            return _byte(first) if first == second else f"{_byte(first)}-{_byte(second)}"
        case op.TOKEN | op.ENDING:
            return str(first)
        case op.UNLESS_ENDING:
            numbers = range(op.ENDINGS_IN_A_MASK * (second + 1))
            return " ".join(str(n) for n in numbers if op.rules_out_ending(code, address, n))
        case op.TOKEN_RANGE:
            return f"{first}-{second}"
        case op.JUMP:
            return str(op.next_address(code, address))
        case op.FORK:
            return f"{op.next_address(code, address)} or {op.target_address(code, address)}"
        case op.CALL:
            return str(op.target_address(code, address))
        case op.COUNT:
            return f"if below {first}, add {second}"
        case op.FEWER:
            return f"than {first} bits set"
        case op.CLAIM | op.SET_BIT | op.CLEAR_BIT | op.UNLESS_BIT:
            return f"bit {first}"
        case op.REMAINDER:
            return f"add {second}, modulo {first}"
        case op.END_ENTRY if second:
            return f"reserve {second}"
        case op.SHORTCUT:
            return _shortcut(code, address)
    return ""


def _shortcut(code: Code, address: Address) -> str:
    parts = [_SHORTCUT_KINDS[op.shortcut_kind(code, address)]]
    limit = op.shortcut_limit(code, address)
    if limit != op.UNLIMITED:
        parts.append(f"at most {limit}")
    margin = op.shortcut_margin(code, address)
    if margin:
        parts.append(f"margin {margin}")
    horizon = op.shortcut_horizon(code, address)
    if horizon != op.NO_HORIZON:
        parts.append(f"horizon {horizon}")
    return ", ".join(parts)


def _byte(byte: int) -> str:
    character = chr(byte)
    if character.isascii() and (character.isprintable() or character in op.WHITESPACE):
        return repr(character)
    return f"0x{byte:02x}"
