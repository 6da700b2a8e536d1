"""`end_loops`: leads an output out of a value in which the model only repeats itself.

- `repeats` finds that the latest tokens are copies of one period.
- `guide` decides whether that is a loop, and knows the way to the close of its value.
- `filter` follows one request with those two, and narrows its rows.

The mask table knows nothing of this. A row is only ever narrowed, and never to nothing, so whatever
happens here the output stays valid.
"""
