"""Regular languages over Unicode characters, and regexes turned into them.

    pattern --syntax--> tree --nfa--> nodes with look-around --subsets--> automaton

`regex` runs those steps. Before them, `lengths` takes out what a register can count. Where the
automaton would be too large, it gives a plain expression (`expressions`) instead.

`dialect` says which characters a class such as \\w stands for.
`charset`, `graph` and `automata` are the data types. Nothing here knows of bytes or tokens.
"""
