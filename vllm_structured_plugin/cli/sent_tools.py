"""Says what a server does with a tool: whether it sends the schema, and in which notation.

The server decides that in `integration/frontend/tool_calls/`, from vLLM's request classes. `check`
must not load those, so this says it again for plain JSON. A test holds the two together.
"""

from __future__ import annotations

from importlib import metadata

from vllm_structured_plugin.cli.found import Found, GivenTool
from vllm_structured_plugin.cli.settings import Settings
from vllm_structured_plugin.common import marks
from vllm_structured_plugin.common.errors import refusal
from vllm_structured_plugin.common.json_types import Json
from vllm_structured_plugin.integration.frontend.tool_calls import call_tags, formats

_WITHOUT_CUSTOM_GRAMMARS = "0.35."  # the start of those versions of vLLM


def is_sent(tool: GivenTool, server: Settings) -> bool:
    """Return whether the tool's schema becomes a part of the request's constraint."""
    parser = server.tool_parser
    if tool.grammar or tool.strict is True or parser in formats.COHERE_PARSERS:
        return True
    if parser == "hf":
        return tool.is_demanded  # and is then refused
    if parser in formats.DEMANDED_AS_JSON and tool.is_demanded:
        return True
    return server.sends_every_tool or (tool.is_demanded and tool.strict is not False)


def as_constraint(tool: GivenTool, server: Settings) -> Found:
    """Return the constraint on the tool's arguments. Raises RefusalError."""
    _check_parser(tool, server)
    schema = _marked(tool)
    style = _style(tool, server.tool_parser)
    if style == "json" or not isinstance(schema, dict):
        return Found.of_schema(schema)
    tag = {"type": "structural_tag", "format": call_tags.arguments(schema, style)}
    return Found.of_fields({"structural_tag": tag})


def _check_parser(tool: GivenTool, server: Settings) -> None:
    if tool.is_custom_in_chat:
        raise refusal("unsupported", "vLLM takes a custom tool only on /v1/responses.")
    if server.tool_parser == "hf" and is_sent(tool, server):
        raise refusal("unsupported", 'The tool parser "hf" enforces no tool.')


def _marked(tool: GivenTool) -> Json:
    if tool.grammar is None:
        if not isinstance(tool.parameters, dict | None):
            return tool.parameters
        return marks.as_tool(tool.parameters, marks.Tool(tool.name, tool.strict is True))
    for installed in metadata.distributions(name="vllm"):
        if installed.version.startswith(_WITHOUT_CUSTOM_GRAMMARS):
            reason = f"vLLM {installed.version} refuses a custom tool's grammar. Upgrade it."
            raise refusal("unsupported", reason)
    match tool.grammar:
        case {"syntax": "lark" | "regex" as syntax, "definition": str(definition)}:
            return marks.as_custom_tool(marks.CustomTool(tool.name, syntax, definition))
    raise refusal("invalid", 'Its grammar needs a "syntax", "lark" or "regex", and a "definition".')


def _style(tool: GivenTool, parser: str | None) -> str:
    call_format = formats.BY_PARSER.get(parser or "")
    if call_format is None or (tool.is_demanded and parser in formats.DEMANDED_AS_JSON):
        return "json"
    return call_format.style
