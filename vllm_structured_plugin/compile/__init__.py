"""Compiles constraints safely: the choice of engine, the limits, the sandbox and the cache."""
