"""Regular languages over Unicode characters, and regexes turned into them.

    pattern --syntax--> tree --nfa--> nodes with look-around --subsets--> automaton

`regex` runs those steps, and `dialect` says which characters a class such as \\w stands for.
`charset`, `graph` and `automata` are the data types. Nothing here knows of bytes or tokens.
"""
