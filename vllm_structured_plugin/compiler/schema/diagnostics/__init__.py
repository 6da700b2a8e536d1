"""Finds the keyword that a refusal or a caution should name."""
