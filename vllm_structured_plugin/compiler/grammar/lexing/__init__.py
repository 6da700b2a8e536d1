"""Give a Lark grammar the terminals that Lark's default parser would find in a text.

That parser tries each terminal that may come next, and takes its longest match. So a terminal
cannot end where the text after it would extend it. That demand on what follows is its *ending*.

- `terminals` makes an automaton of each terminal, look-around and lazy repeats included.
- `neighbours` finds which terminals can follow which.
- `endings` finds the *variant* of a terminal: those of its texts that may follow an ending.
- `boundaries` decides what may stand between two terminals, and `dead_ends` checks that.
- `rules` puts these together as plain rules.
"""

from vllm_structured_plugin.compiler.grammar.lexing.rules import Grammar, as_rules

__all__ = ["Grammar", "as_rules"]
