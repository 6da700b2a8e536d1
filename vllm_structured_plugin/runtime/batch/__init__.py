"""Fills the bitmasks of a whole step (`fill`), as ids into a `mirror` of the workers' table.

Where the workers take only whole bitmasks, `buffers` expands the ids.
"""
