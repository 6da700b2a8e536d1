"""Emits a tool's arguments in the notations that are not JSON."""
