"""Holds the mixins that come before each of vLLM's parsers among its bases.

So `super()` in these classes is the parser that vLLM has put together.
"""

from __future__ import annotations

import json
from contextlib import ExitStack
from typing import TYPE_CHECKING

from openai.types.responses import ToolChoiceAllowed
from vllm import envs
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.parser.abstract_parser import DelegatingParser, Parser, structured_outputs_to_format
from vllm.sampling_params import StructuredOutputsParams
from vllm.tool_parsers.tool_strict_level import ToolStrictLevel
from vllm.utils.mistral import is_mistral_tokenizer

from vllm_structured_plugin.common.errors import RefusalError
from vllm_structured_plugin.common.marks import Schema
from vllm_structured_plugin.compiler.tags import tag_syntax, tags
from vllm_structured_plugin.integration.frontend.tool_calls import (
    call_tags,
    formats,
    marking,
    readable,
    requests,
    unenforced,
)
from vllm_structured_plugin.integration.frontend.tool_calls.call_tags import FormatJson
from vllm_structured_plugin.integration.frontend.tool_calls.requests import Function, Request
from vllm_structured_plugin.integration.shared.messages import DroppedToken
from vllm_structured_plugin.integration.shared.params import JSON_SETTINGS

if TYPE_CHECKING:
    from vllm.entrypoints.generate.base.protocol import DeltaMessage, FunctionCall
    from vllm.tokenizers import TokenizerLike
    from vllm.tool_parsers.abstract_tool_parser import ToolParser
    from vllm.tool_parsers.utils import Tool

_ANY_ARGUMENTS: Schema = {"type": "object", "additionalProperties": True}
_MAX_GRAMMAR_LENGTH = 8192  # in characters, since it is parsed on the event loop


class EnforcingParser(Parser):
    """This shows a parser marked tools while it writes a constraint, and readable ones later."""

    tool_parser_name: str | None = None  # as given to --tool-call-parser
    # A stream's deltas all come with one request, which is made readable once.
    _streamed_request: Request | None = None
    _readable_request: Request

    def __init__(
        self,
        tokenizer: TokenizerLike,
        tools: list[Tool] | None = None,
        *args: object,
        **kwargs: object,
    ) -> None:
        if tools:
            tools = readable.tools_for_parser(tools, with_types=self._constrains_calls)
        super().__init__(tokenizer, tools, *args, **kwargs)

    @property
    def strict_level(self) -> ToolStrictLevel:
        """Return the level of --tool-strict-level, or else the tool parser's own."""
        if self.tool_strict_level is not None:
            return self.tool_strict_level
        if self.tool_parser is None:
            return ToolStrictLevel.AUTO
        return self.tool_parser.default_tool_strict_level

    @property
    def _constrains_calls(self) -> bool:
        """Return whether calls in the model's own notation follow our reading of the schemas."""
        tool_parser = self.tool_parser_cls
        if tool_parser is not None and tool_parser.structural_tag_model is not None:
            return True
        return self.tool_parser_name in formats.BY_PARSER or self.tool_parser_name == "mistral"

    def adjust_request(self, request: Request) -> Request:
        """Have the parser turn the marked tools into a constraint, and amend that."""
        asked = request.extract_structured_outputs()
        asked_text = request.text if isinstance(request, ResponsesRequest) else None
        has_allowed_tools = isinstance(request.tool_choice, ToolChoiceAllowed)
        tag_model = None if self.tool_parser is None else self.tool_parser.structural_tag_model

        with marking.marked_tools(request, self.strict_level, tag_model):
            adjusted = self._write_constraint(request, has_allowed_tools=has_allowed_tools)
            written = adjusted.extract_structured_outputs()
            if self.tool_parser is not None and request.tool_choice != "none":
                self.warn_if_unenforced(request, written)

        if adjusted is not request:  # then it is a copy, with the marked tools
            requests.copy_tools(request, adjusted)
        if isinstance(adjusted, ResponsesRequest) and adjusted.text not in (None, asked_text):
            # vLLM has put the tools' schemas there, and the response would echo their marks.
            adjusted._parser_structured_outputs = written
            adjusted.text = asked_text
        if written is not None and written != asked:
            self._amend_constraint(written, asked)
            if written.grammar is not None:
                # The client did not ask for a grammar, so the server's default must not refuse it.
                adjusted.vllm_xargs = {"finish_within_budget": False, **(adjusted.vllm_xargs or {})}
        return adjusted

    def warn_if_unenforced(self, request: Request, written: StructuredOutputsParams | None) -> None:
        unenforced.check(self.tool_parser_name, request, written)

    def _write_constraint(self, request: Request, *, has_allowed_tools: bool) -> Request:
        writes_grammar = is_mistral_tokenizer(self.model_tokenizer)
        with ExitStack() as stack:
            if writes_grammar and isinstance(request, ChatCompletionRequest):
                stack.enter_context(marking.marked_answer(request))
            if has_allowed_tools and requests.callable_functions(request):
                # At this level vLLM writes a tag even if no tool is strict.
                stack.callback(setattr, self, "tool_strict_level", self.tool_strict_level)
                self.tool_strict_level = max(self.strict_level, ToolStrictLevel.FUNCTION)
            return super().adjust_request(request)

    def _amend_constraint(
        self, written: StructuredOutputsParams, asked: StructuredOutputsParams | None
    ) -> None:
        """Amend the constraint in place, since parsers keep it in different fields."""
        if asked is not None:
            for setting in JSON_SETTINGS:
                setattr(written, setting, getattr(asked, setting))
        if written.structural_tag is None:
            return
        opener = formats.BARE_OPENERS.get(self.tool_parser_name or "")
        if opener is not None:
            tag = json.loads(written.structural_tag)
            tag["format"] = call_tags.excluding(tag["format"], opener)
            written.structural_tag = json.dumps(tag)
        written.structural_tag = marking.with_marked_answer(written.structural_tag, asked)

    def parse(
        self, model_output: str, request: Request, *args: object, **kwargs: object
    ) -> tuple[str | None, str | None, list[FunctionCall] | None]:
        request = readable.request_for_parser(request, with_types=self._constrains_calls)
        # vLLM's parser comes before the abstract one, and takes what we pass on unread.
        return super().parse(model_output, request, *args, **kwargs)  # type: ignore[arg-type, safe-super]

    def parse_delta(
        self,
        delta_text: str,
        delta_token_ids: list[int],
        request: Request,
        *args: object,
        **kwargs: object,
    ) -> DeltaMessage | None:
        if request is not self._streamed_request:
            self._streamed_request = request
            self._readable_request = readable.request_for_parser(
                request, with_types=self._constrains_calls
            )
        shown = [token for token in delta_token_ids if not isinstance(token, DroppedToken)]
        read = delta_text, shown, self._readable_request
        return super().parse_delta(*read, *args, **kwargs)  # type: ignore[arg-type, safe-super]


class TaggingParser(EnforcingParser, DelegatingParser):
    """This also writes a tag of our own, for a tool parser that has a row in `formats`."""

    def _apply_structural_tag(self, request: Request) -> Request:
        tag_format = self._own_tag_format(request)
        if tag_format is None:
            return super()._apply_structural_tag(request)
        requests.set_tag(request, tag_format)
        return request

    def _own_tag_format(self, request: Request) -> FormatJson | None:
        """Return the format of our tag, or None to leave the request to vLLM."""
        if self.tool_parser is None or not request.tools:
            return None
        call_format = formats.for_parser(self.tool_parser_name or "", self.tool_parser, request)
        if call_format is None or not envs.VLLM_ENFORCE_STRICT_TOOL_CALLING:
            return None
        functions = requests.callable_functions(request)
        if not functions or not self._needs_tag(self.tool_parser, request, functions):
            return None

        tools = {
            function.name: function.parameters if function.is_enforced else _ANY_ARGUMENTS
            for function in functions
        }
        only_one = requests.takes_one_call(request)
        asked = request.extract_structured_outputs()
        if requests.is_call_demanded(request):
            return call_tags.demanded(call_format, tools, only_one=only_one)
        answer = None if asked is None else structured_outputs_to_format(asked)
        if answer is None:
            return call_tags.offered(call_format, tools, only_one=only_one)
        if not _runs_on_table(answer.model_dump()):
            return None
        calls = call_tags.demanded(call_format, tools, only_one=only_one)
        return call_tags.one_of([calls, answer.model_dump()])

    def _needs_tag(
        self, tool_parser: ToolParser, request: Request, functions: list[Function]
    ) -> bool:
        if requests.is_call_demanded(request):
            return not tool_parser.supports_required_and_named  # else vLLM asks for plain JSON
        if request.tool_choice != "auto":
            return False
        if self.strict_level >= ToolStrictLevel.FUNCTION:
            return True
        return any(function.is_enforced for function in functions)


class TemplateParser(EnforcingParser):
    """The parser `hf` writes no constraint, and refuses a tool that is marked as strict."""

    @property
    def strict_level(self) -> ToolStrictLevel:
        if super().strict_level >= ToolStrictLevel.PARAMETER:
            unenforced.warn_once(
                f'Tool parser "{self.tool_parser_name}" ignores --tool-strict-level.'
            )
        return ToolStrictLevel.AUTO


def _runs_on_table(answer: FormatJson) -> bool:
    """Return whether our automaton runs the format. If not, xgrammar would get the whole tag."""
    try:
        root = tag_syntax.parse({"format": answer})
        size = sum(len(part.fields.get("grammar", "")) for part in root.walk())
        return size <= _MAX_GRAMMAR_LENGTH and tags.is_supported(root)
    except (RefusalError, RecursionError, UnicodeEncodeError):  # the backend will say why
        return False
