"""Draft tokens from the grammar, for speculative decoding."""
