"""Translates each kind of constraint into a program. `translate.py` is the way in."""
