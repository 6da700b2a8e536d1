"""Find the keyword that a refusal or a caution should name.

`blame` ties an error to a keyword, `contradictions` explains an unsatisfiable schema, and
`cautions` finds what is valid but probably a mistake.
"""
