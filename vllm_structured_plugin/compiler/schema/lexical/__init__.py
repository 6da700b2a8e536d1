"""Describe how numbers and formatted strings are spelled.

`numerals` builds a number's automaton, with `scientific` for exponents. `multiples` handles steps
too large for one. `formats` has a regex for each format, and `digits` bounds runs of digits.
"""
