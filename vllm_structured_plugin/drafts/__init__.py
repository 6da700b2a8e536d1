"""Draws the map by which the workers draft: see `device/drafting/`. It runs in the engine core.

- `spacing` is the white space that an output uses, and `outlook` what a state can read next.
- `nodes` holds the map: a node for each pair of those two, and the edges between them.
  `likeness` lets one node stand for many.
- `forecast` gives nodes their first guesses, in the tokens that `splitting` finds.
- `explorer` extends the map ahead of an output.
- `mapper` follows the outputs, learns from them, and makes each step's message.

Across requests it learns only tokens that are wholly JSON's syntax, so no value of one client's is
ever drafted for another.
"""
