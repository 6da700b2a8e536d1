"""Turns each kind of constraint into a program. `compile.route` picks where to start.

- A regex: `regular`, with `spelling` for the bytes of each character.
- A JSON Schema: `schemas`, then `json_value`, with `members` and `unordered` for objects, `items`
  for arrays, and `remainders` for the multiples of a large step.
- vLLM's schema for a list of tool calls: `tool_calls`.
- A structural tag: `tag_syntax`, then `tags`, with `free_text`. `styles` lists the ways to write a
  tool's arguments: `gemma_arguments`, and `xml_arguments` with `xml_styles` and `xml_trees`.
- A GBNF grammar: `gbnf_syntax` with `gbnf_macros`, then `gbnf_rules`, `gbnf_operators`,
  `gbnf_recursion` and `gbnf`.
- A Lark grammar: `lark_syntax` with `lark_terminals`, and then as GBNF. One with llguidance's own
  additions is not made a program: `lark_ends` and `lark_tools` prepare it for llguidance.

Programs are written from the end backwards, so in a function that takes `then`, the last line
writes the first byte. `program.assembler` explains this.
"""
