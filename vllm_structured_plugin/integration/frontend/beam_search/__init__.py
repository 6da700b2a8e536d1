"""Constrains beam search, which runs in the front end and so gets no masks from the engine core.

vLLM sends each step of each beam to the engine as an unconstrained request for one token, and picks
from its logprobs. It has two such loops, `offline` and `online`. Both get masks from `constraint`.
`offline_refusal` gives the reason if `offline` does not fit the installed vLLM.
"""
