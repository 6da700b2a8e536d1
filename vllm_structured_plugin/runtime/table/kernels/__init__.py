"""The code that numba compiles. Its rules, in `support/jit.py`, apply to this folder alone.

The data, in `data/`:

    arena.py        the records of sets, states and masks
    scratch.py      the working memory, and its limits
    tokens.py       the vocabulary's tries
    handle.py       all three, behind one integer

The kernels, each of which builds only on those above it:

    threads.py      threads, and sets of them
    pruning.py      drops the threads that others cover
    closure.py      the epsilon closure
    classes.py      byte classes, which keep a state's transitions few
    named.py        threads that read a whole token, by its id
    states.py       states and their transitions
    slices.py       the proof that a state allows a whole class of words
    trie_walk.py    the tokens that a state allows
    crossings.py    the tokens that run on into an item of a set, or a key of a map
    room.py         how much longer such an item or key can grow
    bloom.py        a Bloom filter of those that a request has written
    skipping.py     finds the tokens that the exact record of them need not read
    records.py      reads a stored mask, or writes it into a row
    masks.py        builds and stores masks
    completions.py  the shortest way to a valid end, in bytes and in tokens
    steering.py     masks for outputs that are running out of tokens
    outbox.py       copies masks for the workers, and gives each row its id
    calls.py        the entry points, which Python calls
"""
