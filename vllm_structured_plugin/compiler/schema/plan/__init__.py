"""Decide in what order the parts of each shape are written.

`layout` and `object_layout` turn shapes into `forms`, and `pruning` keeps the productive ones.
`cardinality` checks by `examples` that sets have enough values, and `repeats` decides where a
duplicate may be dropped. `export` writes a plan back as a schema, for a grammar library.
"""
