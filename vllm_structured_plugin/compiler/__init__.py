"""Compile each kind of constraint into a program for the pushdown automaton of `program/`.

`translate.py` is the entry point. It passes a constraint to one of four front ends:

- `regex/` turns a regex into a finite automaton, or into an expression if that would be too large.
- `schema/` reduces a JSON Schema to a normal form, and plans how its instances are written.
- `grammar/` parses GBNF and Lark into one syntax tree, and removes left recursion.
- `tags/` reads structural tags and lists of tool calls, which embed the other three.

`emit/` writes the instructions. A constraint that uses an extension which only llguidance or
xgrammar reads becomes source text for that library instead.
"""
