"""Reduce a JSON Schema to a normal form that has only its valid instances, or refuse it.

    schema --read--> terms --algebra--> shapes --layout--> forms --pruning--> plan

1. `read/` turns each subschema into a *term*: and, or and not over shapes (`terms`, `logic`).
2. `algebra/` expands a term into its normal form: a union of *shapes*, each of one JSON type.
3. `plan/` turns each shape into a *form*, which says in what order its parts are written, and
   prunes what can never be written to its end. The result is the *plan*, which `emit/` compiles.

`planner` runs these steps. When they refuse keywords (`diagnostics/`), it drops those and starts
again. `lexical/` spells numbers and formats, and `intent` carries the intended reading from step 1
to step 2. docs/json-schema.md says what is enforced.
"""
