"""Emit a tool's arguments in the notations that are not JSON.

`styles` chooses between `gemma_arguments`, `xml_arguments` for the flat styles that `xml_styles`
lists, and `xml_trees` for those that nest. They all take their unquoted strings from `bare_text`.
"""
