"""JSON Schema in; out, a plan of exactly its valid instances, or a refusal.

    schema --reader--> terms --algebra--> shapes --layout--> forms --pruning--> plan

1. `reader` turns each subschema into a *term*: and, or and not over shapes (`terms`, `logic`).
   It takes the keywords that pass `screening`, and `assertions` reads them into shapes.
2. `algebra` expands a term into a plain union of *shapes*, each of one JSON type. The set
   operations for each type are in `numbers`, `strings`, `arrays` and `objects`.
3. `layout` turns each shape into a *form*, which says in what order its parts are written.
4. `pruning` removes what can never be written to its end. What is left is the *plan* (`forms`).

`planner` runs these steps. When they refuse keywords (`blame`), it drops those and starts
again. `codegen/` makes a program of the plan, and `export` a schema for a grammar library.

The intended reading adds `slips` before step 1, `intent` to it, `narrowing` to step 2, and
`repeats` and `digits` after step 4. docs/json-schema.md says what is enforced.
"""
