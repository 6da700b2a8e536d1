"""Adapts the parser `beam`, which writes its tag from a checkpoint's `response_template`."""

from __future__ import annotations

import json
from collections.abc import Callable

from vllm.parser.chat_parsing.response_parser import _schema_types

from vllm_structured_plugin.common import marks
from vllm_structured_plugin.common.marks import Schema
from vllm_structured_plugin.integration.compat import patch_points, patching
from vllm_structured_plugin.integration.frontend.tag_validation import skip_probe
from vllm_structured_plugin.integration.frontend.tool_calls import call_tags, unenforced
from vllm_structured_plugin.integration.frontend.tool_calls.call_tags import FormatJson
from vllm_structured_plugin.integration.frontend.tool_calls.parser import EnforcingParser


class BeamParser(EnforcingParser):
    marks_every_tool = False  # a tag that spells out each argument holds no mark


@patching.replaces(patch_points.BEAM_PROBE)
@patching.replaces(patch_points.BEAM_SCHEMA_PROBE)
@patching.replaces(patch_points.BEAM_REGEX_PROBE)
def _skip_probe(stock: Callable[[], bool | None]) -> bool:
    return skip_probe(stock)


@patching.replaces(patch_points.BEAM_ARGUMENTS)
def _arguments_format(
    stock: Callable[[Schema, bool], FormatJson | None], parameters: Schema, strict: bool
) -> FormatJson | None:
    """Make vLLM's format for a tool's arguments fit for our compiler.

    vLLM gives None if the checkpoint's notation cannot hold the schema.
    """
    tool = marks.tool_of(parameters)
    is_lenient = tool is not None and not tool.strict
    try:
        arguments = stock(parameters, strict)
    except (AttributeError, TypeError, ValueError):  # it reads the schema without checks
        if not is_lenient:
            raise
        arguments = None
    has_lost_grammar = marks.custom_tool_of(parameters) and not marks.tools_in(
        json.dumps(arguments)
    )
    if arguments is None or has_lost_grammar:
        unenforced.refuse_if_strict(parameters, "this checkpoint's notation cannot hold it")
    if arguments is None and is_lenient:
        unenforced.warn_once(
            'Tool parser "beam" cannot write the schema of some tools in this checkpoint\'s '
            "notation, and leaves their arguments free. Validate them in the client."
        )
        arguments = stock({}, False)

    def adapt(part: FormatJson, schema: Schema) -> FormatJson:
        # This drops the part's `excludes`, which only xgrammar reads.
        return {"type": "json_schema", "json_schema": _marked(schema, tool)}

    adapted: FormatJson | None = call_tags.replacing_schemas(json.dumps(arguments), adapt)
    return adapted


def _marked(schema: Schema, tool: marks.Tool | None) -> Schema:
    """Add the tool's mark to a schema that lacks it, such as that of a single argument."""
    if tool is None or marks.tool_of(schema):
        return schema
    types = _schema_types(schema)
    # Of several types a mark would leave only the object, as it does for all the arguments.
    if len(types) == 1 or (types and "object" not in types):
        return marks.as_tool(schema, tool)
    if tool.strict:
        return schema
    return {"type": list(types)} if types else {}
