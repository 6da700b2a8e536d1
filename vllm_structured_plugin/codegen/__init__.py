"""Turns each kind of constraint into a program. `compile.route` picks where to start.

- A regex: `regular`, with `spelling` for the bytes of each character.
- A JSON Schema: `schemas`, then `json_value` and `members`.
- vLLM's schema for a list of tool calls: `tool_calls`.
- A structural tag: `tag_syntax`, then `tags`, with `free_text`, `xml_arguments` and `xml_styles`.
- A GBNF grammar: `gbnf_syntax` with `gbnf_macros`, then `gbnf_rules`, `gbnf_operators`,
  `gbnf_recursion` and `gbnf`.
- A Lark grammar is not made a program. `lark_ends` and `lark_tools` prepare it for llguidance.

Programs are written from the end backwards, so in a function that takes `then`, the last line
writes the first byte. `program.assembler` explains this.
"""
