"""Shares compiled grammars among requests, and keeps one bad constraint from hurting the others.

`service.py` is the way in, for the public API and for vLLM's processes alike. A new constraint goes
from `compiler.py`, which holds the `cache`, to the `pool` of compile processes. `process.py` is
such a process, and `handle.py` is the parent's end of it.
"""
