"""Builds the draft automaton, from which the workers draft the text that a grammar makes likely.

Others call this jump-forward decoding. Here the text goes to vLLM as speculative drafts, so it may
be merely likely. Drafts must be ready before the host has seen the step's tokens. So the engine
core copies the part of the DFA that lies ahead of each output to the GPU, with a guess at the next
token in each node. `device/drafting/` walks that copy. In each step:

1. `builder` finds each output's node, and counts the tokens of JSON syntax that led there.
2. `explorer` extends the automaton for about two steps beyond that node, the likeliest ways first.
3. `guesser` gives each new node its guess, in the tokens that `splitting` finds.
4. `automaton` stores the nodes, and says what of them the workers lack.

A node is a state of the DFA together with a `spacing`, which is the style of white space that the
output has used. `first_sets` says what a state reads next, and `signatures` let one node stand for
many states. Only syntax is learnt across requests, so no client's value is drafted for another.
"""
