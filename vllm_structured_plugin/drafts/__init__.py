"""Draws the map by which the workers draft: see `device/drafting/`. It runs in the engine core.

- `spacing` is the white space that an output uses, and `outlook` what a state can read next.
- `places` holds the map: a place for each pair of those two, and the edges between them.
  `likeness` lets one place stand for many.
- `forecast` gives places their first guesses, in the tokens that `splitting` finds.
- `explorer` extends the map ahead of an output.
- `mapper` follows the outputs, learns from them, and makes each step's message.

Across requests it learns only tokens that are wholly JSON's syntax, so no value of one client's is
ever drafted for another.
"""
