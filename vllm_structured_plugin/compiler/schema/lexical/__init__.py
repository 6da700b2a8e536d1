"""Describes how numbers and formatted strings are spelled."""
