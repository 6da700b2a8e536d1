"""Drafts on the device, by walking the *draft automaton*: a partial copy of the automata in use.

The drafts do what others call jump-forward decoding. The engine core builds the automaton (see
`drafts/`), and sends each request's node. Only the device knows which tokens a step has produced,
so it walks on from there, and no host waits. A draft is only a guess: an automaton that is wrong or
ends too soon costs drafts, and nothing else.

    records.py  defines how a node is stored
    step.py     defines what the engine core sends the workers in each step
    plain.py    is the reference implementation, in plain Python
    kernels.py  holds the Triton kernels
    walker.py   holds one rank's automaton
    check.py    compares the kernels with the reference at start-up

The engine core uses only the first two, which need no torch.
"""
