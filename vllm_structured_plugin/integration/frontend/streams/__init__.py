"""Decides where an output's text is cut, and how it is split into chunks.

`request_state` is the subclass that vLLM's output processor works with, and it calls the others.
`detokenizer` knows the text of each token, `early_stops` hides a stop token that only ended
reasoning, `edits` flags repeats among the token ids, and `sampling_masks` holds masks back with
their tokens. `turns` tells the state of each turn of streaming input.
"""
