"""The code that numba compiles. Its rules, in `jit.py`, apply to this folder alone."""
