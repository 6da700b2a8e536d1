"""Compile structural tags, and the JSON lists of tool calls that vLLM builds.

`tag_syntax` parses a tag into a tree, `parts` says what its parts mean, and `tags` emits it.
`tool_calls` handles the lists.
"""
