"""Compile regexes into finite automata over Unicode characters.

    pattern --syntax--> tree --nfa--> NFA with look-around --subsets--> automaton

`regex` runs those steps. Before them, `lengths` lifts out the bounds that a register can count.
Where the automaton would be too large, `expressions` gives a tree to run as counted loops instead.
`dialect` says which characters a class such as \\w stands for. `charset`, `graph` and `automata`
are the data types. Nothing here knows of bytes or tokens.
"""
