"""The mask table: a lazy DFA over programs, with a token mask for each of its states."""
