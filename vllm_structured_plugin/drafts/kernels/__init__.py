"""The code that builds the draft automaton, compiled by numba under the mask table's rules.

Each file builds only on those above it:

    store.py       the memory: the nodes' records, the core's notes on them, and a hash table
    gaps.py        how an output spaces its JSON
    first_sets.py  what a state reads next, and which byte is the likeliest
    signatures.py  lets one node stand for many states
    nodes.py       finds and links nodes, and sets their guesses
    splitting.py   splits a text into tokens, as the tokenizer would
    guesser.py     gives a node its first guess
    explorer.py    extends the automaton ahead of an output
    learner.py     follows an output's tokens, and counts those of JSON's syntax
    calls.py       the entry points, which Python calls
"""
