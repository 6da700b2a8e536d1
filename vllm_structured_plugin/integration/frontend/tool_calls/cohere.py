"""Adapts Cohere's parser, which would make GBNF of tools with xgrammar and never demand a call."""

from __future__ import annotations

import json

from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.parser.cohere_command import CohereCommandParser

from vllm_structured_plugin.integration.frontend.tool_calls import call_tags, formats, requests
from vllm_structured_plugin.integration.frontend.tool_calls.call_tags import CallFormat, FormatJson
from vllm_structured_plugin.integration.frontend.tool_calls.parser import EnforcingParser
from vllm_structured_plugin.integration.frontend.tool_calls.requests import Request

# The model plans before it calls, and with no reasoning parser the constraint covers the plan.
_PLAN: FormatJson = {
    "type": "optional",
    "content": {
        "type": "tag",
        "begin": "<|START_THINKING|>",
        "content": {"type": "any_text"},
        "end": "<|END_THINKING|>",
    },
}


class CohereParser(EnforcingParser, CohereCommandParser):
    def call_format(self, request: Request) -> CallFormat | None:
        return formats.COHERE

    def _apply_structural_tags(self, request: Request) -> Request:
        """Write a tag that enforces every tool, strict or not, as vLLM's own does."""
        functions = requests.callable_functions(request)
        tools = {function.name: function.parameters for function in functions}
        only_one = requests.takes_one_call(request)
        if tools and requests.is_call_demanded(request):
            calls = call_tags.demanded(formats.COHERE, tools, only_one=only_one)
            requests.set_tag(request, call_tags.sequence([_PLAN, calls]))
            return request

        asked = request.extract_structured_outputs()
        if tools and asked is not None and isinstance(request, ResponsesRequest):
            request.structured_outputs = asked  # vLLM looks only there
            request.text = None
        with requests.with_tools_of(request, request.model_copy(update={"tools": []})):
            super()._apply_structural_tags(request)  # makes a tag of the answer's schema, if any
        if not tools:
            return request

        tag_format = call_tags.offered(formats.COHERE, tools, only_one=only_one)
        if asked is not None:
            written = request.extract_structured_outputs()
            if written is None or written.structural_tag is None or written == asked:
                return request  # the client's own regex, grammar or tag stands alone
            answer = json.loads(written.structural_tag)["format"]
            for field in ("triggers", "tags"):
                tag_format[field] = answer[field] + tag_format[field]
        requests.set_tag(request, tag_format)
        return request
