"""What a mask costs under the Lark grammar of a programming language, beside llguidance.

    python -m benchmarks.grammars

The programs are random, so they keep coming to new stacks. The time is the scheduler thread's, to
fill a row and to accept its token.
"""

import argparse
import random
import statistics

from benchmarks import workloads
from benchmarks.replay import replay
from benchmarks.tables import print_table
from benchmarks.workloads import WORDS, Job
from harness.core import Core

LEVELS = [["||"], ["&&"], ["==", "!="], ["<", "<=", ">", ">="], ["+", "-"], ["*", "/", "%"]]
TYPES = ["int", "float", "bool", "string"]
OPERATOR_RULES = "\n".join(
    f"level{n}: level{n + 1} | level{n} ({' | '.join(map(repr, operators))}) level{n + 1}"
    for n, operators in enumerate(LEVELS)
).replace("'", '"')
GRAMMAR = rf"""
start: function+
function: type NAME "(" [type NAME ("," type NAME)*] ")" block
type: "int" | "float" | "bool" | "string" | NAME | type "[" "]"
block: "{{" statement* "}}"
statement: block
    | type NAME "=" level0 ";"
    | postfix ["=" level0] ";"
    | "if" "(" level0 ")" statement ["else" statement]
    | "while" "(" level0 ")" statement
    | "for" "(" NAME "in" level0 ")" statement
    | "return" [level0] ";"
    | "break" ";"
{OPERATOR_RULES}
level{len(LEVELS)}: postfix | ("-" | "!") level{len(LEVELS)}
postfix: atom | postfix "." NAME | postfix "[" level0 "]" | postfix "(" [level0 ("," level0)*] ")"
atom: NAME | NUMBER | STRING | "true" | "false" | "null" | "(" level0 ")"
NAME: /[A-Za-z_][A-Za-z0-9_]*/
NUMBER: /[0-9]+(\.[0-9]+)?/
STRING: /"[^"\n]*"/
%ignore /[ \t\n]+/
%ignore /\/\/[^\n]*/
"""
CHARACTERS = 16_000  # in a program: about 5,000 tokens
PROGRAMS = 3


class Programmer:
    def __init__(self, rng):
        self._rng = rng

    def program(self):
        text = ""
        while len(text) < CHARACTERS:
            parameters = ", ".join(f"{self._rng.choice(TYPES)} {self._name()}" for _ in range(2))
            text += f"int {self._name()}({parameters}) {self._block(1)}\n"
        return text

    def _name(self):
        return "_".join(self._rng.sample(WORDS, self._rng.randint(1, 2)))

    def _block(self, depth):
        lines = (self._statement(depth) for _ in range(self._rng.randint(1, 4)))
        return (
            "{\n" + "".join(f"{'  ' * depth}{line}\n" for line in lines) + "  " * (depth - 1) + "}"
        )

    def _statement(self, depth):
        value = self._expression(3)
        choices = [
            lambda: f"{self._rng.choice(TYPES)} {self._name()} = {value};",
            lambda: f"{self._name()}.{self._name()} = {value}; // {self._name()}",
            lambda: f"return {value};",
            lambda: f"if ({value}) {self._block(depth + 1)} else {self._block(depth + 1)}",
            lambda: f"for ({self._name()} in {value}) {self._block(depth + 1)}",
        ]
        return self._rng.choice(choices if depth < 4 else choices[:3])()

    def _expression(self, depth):
        rng = self._rng
        if depth == 0 or rng.random() < 0.3:
            return rng.choice([self._name(), str(rng.randrange(999)), f'"{self._name()}"', "true"])
        left, right = self._expression(depth - 1), self._expression(depth - 1)
        operation = f"{left} {rng.choice(rng.choice(LEVELS))} {right}"
        name = self._name()
        return rng.choice(
            [operation, f"({operation})", f"{name}({left}, {right})", f"{name}[{left}]"]
        )


def measure(model, backend):
    """Return the programs' tokens, and the milliseconds of each step and of the first admission."""
    rng = random.Random(0)
    with Core(model, backend=backend) as core:
        jobs = [Job({"grammar": GRAMMAR}, Programmer(rng).program()) for _ in range(PROGRAMS)]
        core.start({"regex": "a"})  # so that the compile processes are up
        timings = [replay(core, [job], rng, max_tokens=10**6) for job in jobs]
    first, *_, last = ([1000 * step for step in timing.steps] for timing in timings)
    p99 = statistics.quantiles(first, n=100)[-1]
    admission = 1000 * timings[0].admission
    means = statistics.mean(first), statistics.mean(last)
    return [len(first), *(f"{ms:.2f}" for ms in (*means, p99, max(first))), f"{admission:.0f}"]


def main():
    argparse.ArgumentParser(description=__doc__.partition("\n")[0]).parse_args()
    with workloads.large_vocabulary() as model:
        rows = [[name, *measure(model, name)] for name in ("structured_plugin", "guidance")]
    head = ["backend", "tokens", "ms a mask: first program", "third", "first: p99", "worst"]
    print_table([*head, "ms to admit"], rows)


if __name__ == "__main__":
    main()
