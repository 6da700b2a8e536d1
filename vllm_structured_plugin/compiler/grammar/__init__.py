"""Parses GBNF and Lark into one syntax tree, and rewrites that so that it can be emitted."""
