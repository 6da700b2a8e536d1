"""Builds the draft automaton, from which the workers draft the text that a grammar makes likely.

Others call this jump-forward decoding. Here the text goes to vLLM as speculative drafts, so it may
be merely likely. Drafts must be ready before the host has seen the step's tokens. So the engine
core copies the part of the DFA that lies ahead of each output to the GPU, with a guess at the next
token in each node. `device/drafting/` walks that copy. A node is a state of the DFA together with a
*spacing*, which is the style of white space that the output has used.

    builder.py     in each step, finds each output's node and explores about two steps beyond it
    automaton.py   owns the automaton's memory, and says what of it the workers lack
    kernels/       do the work of both
    planner.py     decides how many drafts each request gets
    acceptance.py  tells it how likely a draft is to be accepted
    step_costs.py  tells it what a draft costs, and what an accepted one saves

Only syntax is learnt across requests, so no client's value is drafted for another.
"""
