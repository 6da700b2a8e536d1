"""Decides in what order the parts of each shape are written."""
