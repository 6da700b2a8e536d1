"""The parsers that read a checkpoint's `response_template`: `beam` and `hf`."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import TYPE_CHECKING

from vllm.parser.chat_parsing.response_parser import _schema_types
from vllm.tool_parsers.tool_strict_level import ToolStrictLevel

from vllm_structured_plugin import marks
from vllm_structured_plugin.integration.frontend.tool_calls import parser
from vllm_structured_plugin.integration.frontend.tool_calls.formats import Format
from vllm_structured_plugin.integration.frontend.tool_calls.marking import Request
from vllm_structured_plugin.integration.shared import patching
from vllm_structured_plugin.integration.shared.patch_points import ToolCalls
from vllm_structured_plugin.marks import Schema

if TYPE_CHECKING:
    from vllm.parser.chat_parsing.response_templates import ResponseTemplateField
    from vllm.sampling_params import StructuredOutputsParams

MODULE = "vllm.parser.response_template"
BEAM_MODULE = "vllm.parser.beam"


def install_beam(skip: Callable[..., bool]) -> None:
    patching.wrap(ToolCalls.BEAM_PROBE, skip)
    patching.wrap(ToolCalls.BEAM_SCHEMA_PROBE, skip)
    patching.wrap(ToolCalls.BEAM_REGEX_PROBE, skip)
    patching.wrap(ToolCalls.BEAM_ARGUMENTS, _arguments)


class BeamParser(parser.EnforcingParser):
    def warn_if_unenforced(self, request: Request, written: StructuredOutputsParams | None) -> None:
        """Its tag may spell out the arguments one by one, and then holds no mark."""
        if written is None:
            super().warn_if_unenforced(request, written)


class TemplateParser(parser.EnforcingParser):
    """`hf` writes no constraint, and refuses a tool that is pinned as strict."""

    @property
    def strict_level(self) -> ToolStrictLevel:
        if super().strict_level >= ToolStrictLevel.PARAMETER:
            parser.warn_once(f'Tool parser "{self.tool_parser_name}" ignores --tool-strict-level.')
        return ToolStrictLevel.AUTO


def _arguments(
    stock: Callable[..., Format | None],
    field: ResponseTemplateField,
    parameters: Schema,
    *,
    strict: bool,
    **options: bool,
) -> Format | None:
    """vLLM's format for a tool's arguments, made fit for our compiler."""
    tool = marks.tool_of(parameters)
    try:
        form = stock(field, parameters, strict=strict, **options)
    except (AttributeError, TypeError, ValueError):  # it reads the schema without checks
        if tool is None or tool.strict:
            raise
        form = None
    if form is None and tool is not None and not tool.strict:
        parser.warn_once(
            'Tool parser "beam" cannot write the schema of some tools in this checkpoint\'s '
            "notation, and leaves their arguments free. Validate them in the client."
        )
        form = stock(field, {}, strict=False)

    def adapt(node: Format) -> Format:
        schema = node.get("json_schema")
        if node.get("type") != "json_schema" or not isinstance(schema, dict):
            return node
        # Without its `excludes`, which only xgrammar reads.
        return {"type": "json_schema", "json_schema": _marked(schema, tool)}

    adapted: Format | None = json.loads(json.dumps(form), object_hook=adapt)
    return adapted


def _marked(schema: Schema, tool: marks.Tool | None) -> Schema:
    """The schema may be that of one argument, which then needs the tool's mark too."""
    if tool is None or marks.tool_of(schema):
        return schema
    types = _schema_types(schema)
    # Of several types a mark would leave only the object, as it does for all the arguments.
    if len(types) == 1 or (types and "object" not in types):
        return marks.as_tool(schema, tool)
    if tool.strict:
        return schema
    return {"type": list(types)} if types else {}
