"""The parser `hf`, which reads a checkpoint's `response_template`."""

from __future__ import annotations

from vllm.tool_parsers.tool_strict_level import ToolStrictLevel

from vllm_structured_plugin.integration.frontend.tool_calls import unenforced
from vllm_structured_plugin.integration.frontend.tool_calls.parser import EnforcingParser


class TemplateParser(EnforcingParser):
    """`hf` writes no constraint, and refuses a tool that is pinned as strict."""

    @property
    def strict_level(self) -> ToolStrictLevel:
        if super().strict_level >= ToolStrictLevel.PARAMETER:
            unenforced.warn_once(
                f'Tool parser "{self.tool_parser_name}" ignores --tool-strict-level.'
            )
        return ToolStrictLevel.AUTO
