"""Cohere's parser would turn tools into GBNF with xgrammar, and never demands a call."""

from __future__ import annotations

import json

from vllm.entrypoints.openai.responses.protocol import ResponsesRequest

from vllm_structured_plugin.integration.frontend.tool_calls import formats, marking, parser
from vllm_structured_plugin.integration.frontend.tool_calls.formats import Format
from vllm_structured_plugin.integration.frontend.tool_calls.marking import Request

MODULE = "vllm.parser.cohere_command"

# The model plans before it calls, and with no reasoning parser the constraint covers the plan.
_PLAN: Format = {
    "type": "optional",
    "content": {
        "type": "tag",
        "begin": "<|START_THINKING|>",
        "content": {"type": "any_text"},
        "end": "<|END_THINKING|>",
    },
}


class CohereParser(parser.EnforcingParser):
    def _apply_structural_tag(self, request: Request) -> Request:
        return request  # as in vLLM, the next method has done it

    def _apply_structural_tags(self, request: Request) -> Request:
        """As in vLLM, every tool is enforced."""
        tools = {f.name: f.parameters for f in marking.callable_functions(request)}
        only_one = parser.takes_one_call(request)
        if tools and marking.is_call_demanded(request):
            calls = formats.demanded(formats.COHERE, tools, only_one=only_one)
            parser.set_tag(request, {"type": "sequence", "elements": [_PLAN, calls]})
            return request

        asked = request.extract_structured_outputs()
        if tools and asked and isinstance(request, ResponsesRequest):
            request.structured_outputs, request.text = asked, None  # vLLM looks only there
        offered, request.tools = request.tools, []
        super()._apply_structural_tags(request)  # wraps the answer's schema, if there is one
        request.tools = offered
        if not tools or (asked and asked == request.extract_structured_outputs()):
            return request  # the client's own regex, grammar or tag stands alone
        form = formats.offered(formats.COHERE, tools, only_one=only_one)
        if asked:
            answer = json.loads(request.structured_outputs.structural_tag)["format"]
            for field in ("triggers", "tags"):
                form[field] = answer[field] + form[field]
        parser.set_tag(request, form)
        return request
