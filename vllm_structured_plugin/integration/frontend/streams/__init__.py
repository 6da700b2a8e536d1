"""The front end's side of an output: where its text is cut, and how it is split into chunks.

`request_state` is the subclass that vLLM's output processor works with, and calls on the others:
`detokenizer` knows the text of each token, and `early_ends` hides a stop token that ended nothing.
`turns` tells it of each turn of streaming input.
"""
