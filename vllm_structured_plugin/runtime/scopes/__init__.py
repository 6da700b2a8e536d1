"""Describes the sets and maps that an output is in."""
