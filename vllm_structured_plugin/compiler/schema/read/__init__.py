"""Reads a schema document into a term."""
