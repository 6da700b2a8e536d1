"""Runs constraints: the shared mask table, a cursor for each request, and the batch fill."""
