"""Compile structural tags, and the JSON lists of tool calls that vLLM builds.

`tag_syntax` parses a tag into a tree, which `tags` emits. `tool_calls` handles the lists.
"""
