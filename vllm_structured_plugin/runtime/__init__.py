"""Runs programs: it follows each output, and computes the bitmask for its next token.

A program is a pushdown automaton. `table/` runs it as a lazy DFA, whose states and masks all
requests share. A `Matcher` (`matcher.py`) is one output's position, and a `Runtime` makes matchers.

In each step, `batch/` looks up every request's masks with one kernel call. `filters/` then narrow
the masks of the few requests that need more than their state says. After sampling, each matcher
accepts its tokens, `dropping/` finds the repeats to leave out of the text, and `stop_strings.py`
finds where to cut it. `work.py` ends a request whose masks cost too much.
"""
