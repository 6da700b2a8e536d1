"""Turn the rules of a GBNF or Lark grammar into a program, with a call for each reference."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from vllm_structured_plugin.common.meter import spend
from vllm_structured_plugin.common.vocabulary import Vocabulary
from vllm_structured_plugin.compiler.emit import regular
from vllm_structured_plugin.compiler.emit.tokens import TokenWriter
from vllm_structured_plugin.compiler.grammar import (
    gbnf_syntax,
    left_recursion,
    operator_loops,
    rule_analysis,
    tree,
)
from vllm_structured_plugin.compiler.grammar.tree import Expression, Items, Reference, Rules
from vllm_structured_plugin.compiler.regex.expressions import Characters, Group, Repeat
from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.program.assembler import Assembler
from vllm_structured_plugin.program.instructions import Address
from vllm_structured_plugin.program.program import Program

_ITEMS_PER_UNIT = 8  # to copy an item is less work than to write an instruction
_LONG_RUN = 100  # characters, more than a token has: so most counts of such a run can share a mask


def for_grammar(grammar: str, vocabulary: Vocabulary) -> Program:
    asm = Assembler()
    return asm.finish(write(asm, gbnf_syntax.parse(grammar), vocabulary))


def write(asm: Assembler, rules: Rules, vocabulary: Vocabulary) -> Address:
    """Write all the rules, and return the address of "root"."""
    rules = rule_analysis.pruned(rules)
    rules = operator_loops.as_loops(rules)
    rules = left_recursion.without_left_recursion(rules)
    labels = {name: asm.label() for name in rules}
    writer = _Writer(asm, labels, TokenWriter(asm, vocabulary))
    for name, body in rules.items():
        asm.bind(labels[name], writer.write(body, asm.done))
    return labels["root"]


def write_boundary(asm: Assembler, boundary: tree.Boundary, then: Address) -> Address:
    match boundary:
        case tree.Ending(number):
            return asm.ending(number, then)
        case tree.Unless(endings):
            return asm.unless_ending(endings, then)
        case tree.Detour(length):
            return asm.detour(length, then)


def _role(literal: bytes) -> int:
    """Choose a literal's role, so that single characters cannot add up to a special token."""
    return op.MARKUP if len(literal) > 1 else op.VALUE


class _Writer:
    def __init__(self, asm: Assembler, labels: dict[str, Address], tokens: TokenWriter) -> None:
        self._asm = asm
        self._labels = labels
        self._tokens = tokens

    def write(self, expression: Expression, then: Address) -> Address:
        asm = self._asm
        match expression:
            case bytes():
                return asm.literal(_role(expression), expression, then)
            case Characters(chars):
                return regular.character(asm, chars, then)
            case tree.Embedded(rule):
                return asm.call(rule, then)
            case tree.Tokens(listed, is_negated):
                write_tokens = self._tokens.all_but if is_negated else self._tokens.any_of
                return write_tokens(listed, then)
            case tree.Ending() | tree.Unless() | tree.Detour():
                return write_boundary(asm, expression, then)
            case Reference(name):
                return asm.call(self._labels[name], then)
            case Repeat(Characters(chars), min_count, int(max_count)) if max_count > _LONG_RUN:
                run = regular.for_run(chars, min_count, max_count, before_plain=False)
                return asm.call(asm.link(run), then)
            case Repeat(body, min_count, max_count):
                return asm.repeat(partial(self.write, body), min_count, max_count, then)
        assert isinstance(expression, Group), "a grammar's regexes are expressions by now"
        return self._any_of(expression.options, then)

    def _any_of(self, options: Sequence[Items], then: Address) -> Address:
        """Write the options with common prefixes factored out, and with literals as a trie.

        So a thousand names are one thread, and so is `term "+" sum | term`.
        """
        asm = self._asm
        if len(options) == 1:
            for item in reversed(options[0]):
                then = self.write(item, then)
            return then
        by_first: dict[Expression, list[Items]] = {}
        for items in dict.fromkeys(options):
            by_first.setdefault(items[0] if items else b"", []).append(items[1:])
        entries = []
        tries: dict[int, dict[bytes, Address]] = {}  # by role
        for first, rests in by_first.items():
            spend(sum(map(len, rests)) // _ITEMS_PER_UNIT)
            after_first = self._any_of(rests, then)
            if isinstance(first, bytes):
                tries.setdefault(_role(first), {})[first] = after_first
            else:
                entries.append(self.write(first, after_first))
        entries += (asm.trie(role, targets) for role, targets in tries.items())
        return asm.fork(entries)
