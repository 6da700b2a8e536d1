"""Reduce a term to its normal form, which is a union of shapes.

`expansion` does so by the set `operations` on `numbers`, `strings`, `arrays` and `objects`.
`overlaps` indexes the branches of a `oneOf`, `narrowing` applies the intended reading, and
`recursion` detects cycles of references.
"""
