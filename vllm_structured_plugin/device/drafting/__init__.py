"""Drafts on the device, by walking a *map*: a partial copy of the automata that are in use.

The engine core draws the map (see `drafts/`), and says where each request stands on it. Only the
device knows which tokens a step has produced, so it walks on from there, and no host waits.
A draft is only a guess: a map that is wrong or ends too soon costs drafts, and nothing else.

    records.py  how a node on the map is stored
    step.py     what the engine core sends the workers in each step
    plain.py    the same results in plain Python, to judge the rest by
    kernels.py  the Triton kernels
    walker.py   one rank's map
    check.py    the check at start-up

The engine core uses only the first two, which need no torch.
"""
