"""Compiles constraints into programs for the automaton that `masks` runs."""
