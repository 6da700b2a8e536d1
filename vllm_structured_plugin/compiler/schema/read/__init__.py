"""Read a schema document into a term.

`document` resolves references. For each schema location, `repairs` and `screening` give a
`subschema`, which `reader` turns into a term with `assertions`, `unevaluated` and
`draft_differences`. `argument_types` stands apart: it finds a tool's types for vLLM's parsers.
"""
