"""Filters narrow the shared masks for one request."""
