"""Emit a tool's arguments in the notations that are not JSON.

`styles` chooses between `python_arguments`, `gemma_arguments`, `xml_arguments` for the flat styles
that `xml_styles` lists, and `xml_trees` for those that nest. Strings with no escapes come from
`bare_text`.
"""
