"""Parse GBNF and Lark into one syntax tree, and rewrite it so that it can be emitted.

`gbnf_syntax` and `lark_syntax` build the `tree`, the latter with `lexing/` for its terminals.
`rule_analysis` prunes its unproductive rules, `operator_loops` turns ambiguous operators into
loops, and `left_recursion` removes what is left. `lark_ends` checks a Lark grammar that only
llguidance can run.
"""
