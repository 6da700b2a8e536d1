"""Carries the mark of a shortened output through the routes that would lose it, one in each file.

Chat, completions and tokens pass a stop reason on as it is.
"""
