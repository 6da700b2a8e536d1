"""Define programs for a pushdown automaton, which the runtime runs with a graph-structured stack.

`instructions` is the instruction set. The `assembler` writes a `program`, `distances` annotates it,
`wire` serializes it and `cache` keeps it. `interpreter` is the reference implementation, and
`printer` the disassembler. `entries` decides when two keys or items are equal.
"""
