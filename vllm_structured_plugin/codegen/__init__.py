"""Turns each kind of constraint into a program."""
