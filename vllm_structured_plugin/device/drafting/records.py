"""Defines how the draft automaton is stored, in the engine core and on the device alike.

It is an array of 32-bit words that holds nodes. A node is known by its address. Nodes are appended,
and their fields are filled in as the core finds out more.
"""

AUTOMATON_WORDS = 2**21  # about 200,000 nodes

# A node.
GUESS = 0  # the likeliest next token, or NO_GUESS
AFTER_GUESS = 1  # the node that it leads to
KIND = 2
MASK = 3  # its id in the table of masks; only a draft model has use for it
EDGE_COUNT = 4
EDGES = 5  # and onwards. A symbol that no edge has is forbidden.
# An edge.
EDGE_SYMBOLS = 0  # the lowest, and above SYMBOL_BITS the highest
EDGE_TARGET = 1  # a node, or FORBIDDEN
EDGE_SIZE = 2

NO_GUESS = -1
FORBIDDEN = -1

# The values of KIND.
OPEN = 0  # the model has data or free text to choose
CHOICE = 1  # it has a few ways to go on
SURE = 2  # it will hardly write anything but the guess

# A token is spelled in *symbols*: its bytes, and before those of a special token this one.
SPECIAL = 256
SYMBOL_BITS = 16

# This node stands for all that the automaton lacks.
# It allows everything, guesses nothing, and leads only to itself.
NOWHERE = 0
NOWHERE_RECORD = (NO_GUESS, NOWHERE, OPEN, 0, 1, SPECIAL << SYMBOL_BITS, NOWHERE)

# A draft model's forbidden logits are set to the first, and the guess's is raised to the second.
# Neither is minus infinity: EAGLE3 may know none of the allowed tokens, and must still draft one.
FORBIDDEN_LOGIT = -8192.0
MIN_GUESS_LOGIT = -4096.0


def symbols(low: int, high: int) -> int:
    """Pack a range of symbols into an edge's EDGE_SYMBOLS."""
    return high << SYMBOL_BITS | low
