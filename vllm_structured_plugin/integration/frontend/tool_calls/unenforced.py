"""Tells the operator when a tool parser leaves the schemas of tools out of the constraint."""

from __future__ import annotations

import json
import logging
from functools import cache

from vllm.sampling_params import StructuredOutputsParams

from vllm_structured_plugin.common import marks
from vllm_structured_plugin.integration.frontend.tool_calls import requests
from vllm_structured_plugin.integration.frontend.tool_calls.requests import Request

logger = logging.getLogger("vllm.structured_plugin")


@cache
def warn_once(message: str) -> None:
    logger.warning("%s", message)


def check(
    parser_name: str | None, request: Request, written: StructuredOutputsParams | None
) -> None:
    """Warn if `written`, the parser's constraint for a request with marked tools, lacks them."""
    if not _is_unenforced(request, written):
        return
    choice = '"required"' if requests.is_call_demanded(request) else '"auto"'
    if requests.named_tool(request) is not None:
        choice = "a named tool"
    warn_once(
        f'Tool parser "{parser_name}" does not enforce the schemas of tools '
        f"when tool_choice is {choice}. Validate the arguments in the client."
    )


def _is_unenforced(request: Request, written: StructuredOutputsParams | None) -> bool:
    functions = requests.callable_functions(request)
    enforced = [function for function in functions if function.is_enforced]
    if written is None:
        return bool(functions if requests.is_call_demanded(request) else enforced)
    if not enforced:
        return False
    # A schema has reached the backend if its mark has.
    text = written.structural_tag or written.grammar or json.dumps(written.json)
    return not marks.has_mark_of(enforced[0].parameters, text)
