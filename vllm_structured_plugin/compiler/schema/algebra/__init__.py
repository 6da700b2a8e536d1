"""Reduces a term to its normal form, which is a union of shapes."""
