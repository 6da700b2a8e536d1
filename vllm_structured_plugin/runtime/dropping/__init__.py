"""Leaves a repeated item of a set, or a repeated key of a map, out of the text.

A mask can forbid a repeat only at its last token, and the model then writes `77000` for a second
`77`. So by default a set or a map is *loose*: its masks are those of a list, and allow a repeat.
This folder finds the *cuts*: the spans of the output that a client must not see. The tokens stay as
they are.

    parses.py    what one more byte does to the scopes, and which cuts it makes
    dropper.py   follows one request: its cuts, and how much of its text is certain
    closing.py   the filter for a scope that has to close
"""
