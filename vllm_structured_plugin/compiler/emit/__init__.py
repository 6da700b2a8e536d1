"""Write the instructions of a program.

- `patterns` emits a regex as counted loops, or through `regular` as an automaton. `spelling` gives
  the bytes of each character.
- `schemas` plans and links JSON Schemas, and `json_value` emits each plan. It uses `members` and
  `unordered` for objects, `items` for arrays, and `remainders` for the multiples of a large step.
- `arguments/` spells the same plans in other notations, through the protocols in `notation`.
- `gbnf` emits a grammar's rules, and `free_text` the text between a tag's triggers.

Programs are written from the end backwards, so in a function that takes `then`, the last line
writes the first byte. `program.assembler` explains this.
"""
