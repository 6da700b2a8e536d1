"""Refuses a strict tool that a parser leaves out of the constraint, and logs any other."""

from __future__ import annotations

import json
import logging
from functools import cache

from vllm import envs
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import StructuredOutputsParams

from vllm_structured_plugin.common import marks
from vllm_structured_plugin.common.errors import excerpt
from vllm_structured_plugin.common.marks import Schema
from vllm_structured_plugin.common.stats import Stats
from vllm_structured_plugin.integration.frontend.tool_calls import requests
from vllm_structured_plugin.integration.frontend.tool_calls.requests import Request
from vllm_structured_plugin.integration.shared import metrics

logger = logging.getLogger("vllm.structured_plugin")


@cache
def warn_once(message: str) -> None:
    logger.warning("%s", message)


def check(
    parser_name: str | None, request: Request, written: StructuredOutputsParams | None
) -> None:
    """Refuse or warn if `written`, the constraint for a request with marked tools, lacks any."""
    functions = requests.callable_functions(request)
    # A schema has reached the backend if its mark has.
    found = set() if written is None else marks.tools_in(_text_of(written))
    lost = [
        function for function in functions if function.is_enforced and function.name not in found
    ]
    for function in lost:
        refuse_if_strict(function.parameters, _cause(parser_name, request, written))
    if lost or (functions and written is None and requests.is_call_demanded(request)):
        choice = '"required"' if requests.is_call_demanded(request) else '"auto"'
        if requests.named_tool(request) is not None:
            choice = "a named tool"
        warn_once(
            f'Tool parser "{parser_name}" does not enforce the schemas of tools '
            f"when tool_choice is {choice}. Validate the arguments in the client."
        )


def refuse_if_strict(parameters: Schema, cause: str) -> None:
    """Refuse a request whose tool has these marked parameters, if its client has demanded them.

    An operator may turn `strict` off for the whole server, but not a custom tool's grammar.
    """
    tool = marks.tool_of(parameters)
    if tool is None or not tool.strict:
        return
    if marks.custom_tool_of(parameters):
        remedy = 'Leave out its "format" to allow any text.'
    elif envs.VLLM_ENFORCE_STRICT_TOOL_CALLING:
        remedy = 'Leave out its "strict" to have it served all the same.'
    else:
        return
    stats = Stats()
    stats.count("refusals/unsupported")
    metrics.publish(stats.drain(), metrics.FRONT_END)
    reason = f'The tool "{excerpt(tool.name)}" cannot be enforced, since {cause}. {remedy}'
    raise VLLMValidationError(f"Structured output refused. {reason}", parameter="tools")


def _text_of(written: StructuredOutputsParams) -> str:
    return written.structural_tag or written.grammar or json.dumps(written.json)


def _cause(
    parser_name: str | None, request: Request, written: StructuredOutputsParams | None
) -> str:
    if not envs.VLLM_ENFORCE_STRICT_TOOL_CALLING:
        return "the server runs with VLLM_ENFORCE_STRICT_TOOL_CALLING=0"
    if written is not None and not requests.is_call_demanded(request):
        return "calls cannot be offered beside this request's own constraint"
    return f'the tool parser "{parser_name}" has no constraint for such a call'
