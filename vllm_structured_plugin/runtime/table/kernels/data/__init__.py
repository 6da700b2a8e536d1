"""Describes the memory that the kernels work in."""
