"""Fills the bitmasks of a whole step, and prepares them for the workers."""
