"""Holds the mixins that come before each of vLLM's parsers among its bases.

So `super()` in these classes is the parser that vLLM has put together.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from openai.types.responses import ToolChoiceAllowed
from vllm import envs
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.parser.abstract_parser import Parser
from vllm.sampling_params import StructuredOutputsParams
from vllm.tool_parsers.tool_strict_level import ToolStrictLevel
from vllm.utils.mistral import is_mistral_tokenizer

from vllm_structured_plugin.integration.frontend.tool_calls import (
    call_tags,
    checkpoints,
    formats,
    marking,
    readable,
    requests,
    unenforced,
)
from vllm_structured_plugin.integration.frontend.tool_calls.call_tags import CallFormat
from vllm_structured_plugin.integration.frontend.tool_calls.requests import Request
from vllm_structured_plugin.integration.frontend.tool_calls.unions import Unions
from vllm_structured_plugin.integration.shared.messages import MARKS, DroppedToken
from vllm_structured_plugin.integration.shared.params import JSON_SETTINGS

if TYPE_CHECKING:
    from vllm.entrypoints.generate.base.protocol import (
        DeltaMessage,
        FunctionCall,
    )
    from vllm.tokenizers import TokenizerLike
    from vllm.tool_parsers.utils import Tool


class EnforcingParser(Parser):
    """This shows a parser marked tools while it writes a constraint, and readable ones later."""

    always_adjust_request = True  # vLLM would skip a request whose `tool_choice` is "none"
    tool_parser_name: str | None = None  # as given to --tool-call-parser
    is_always_adjusted_by_vllm = False
    marks_every_tool = True  # whether each schema's mark must be found in the constraint
    # A stream's deltas all come with one request, which is made readable once.
    _given_request: Request | None = None
    _readable_request: Request
    _unions: Unions | None

    def __init__(
        self,
        tokenizer: TokenizerLike,
        tools: list[Tool] | None = None,
        *args: object,
        **kwargs: object,
    ) -> None:
        if tools:
            usual = formats.BY_PARSER.get(self.tool_parser_name or "")
            unions = usual and Unions(usual.style)
            tools = readable.tools_for_parser(tools, self.tool_parser_name, unions)
        super().__init__(tokenizer, tools, *args, **kwargs)
        checkpoints.keep_strings(self.tool_parser_name, self.tool_parser)

    @property
    def strict_level(self) -> ToolStrictLevel:
        """Return the level of --tool-strict-level, or else the tool parser's own."""
        if self.tool_strict_level is not None:
            return self.tool_strict_level
        if self.tool_parser is None:
            return ToolStrictLevel.AUTO
        return self.tool_parser.default_tool_strict_level

    def call_format(self, request: Request) -> CallFormat | None:
        if self.tool_parser is None:
            return None
        return checkpoints.call_format(self.tool_parser_name or "", self.tool_parser, request)

    def adjust_request(self, request: Request) -> Request:
        if request.tool_choice != "none" or self._is_adjusted_without_calls():
            request = self._constrained(request)
        if request.extract_structured_outputs() is None:
            self._forbid_calls(request)
        return request

    def _constrained(self, request: Request) -> Request:
        """Have the parser turn the marked tools into a constraint, and amend that."""
        asked = request.extract_structured_outputs()
        asked_text = request.text if isinstance(request, ResponsesRequest) else None

        with self.marked(request):
            adjusted = self._write_constraint(request)
            written = adjusted.extract_structured_outputs()
            is_checked = self.marks_every_tool or written == asked
            if self.tool_parser is not None and request.tool_choice != "none" and is_checked:
                unenforced.check(self.tool_parser_name, request, written)

        if adjusted is not request:  # then it is a copy, with the marked tools
            requests.copy_tools(request, adjusted)
        if isinstance(adjusted, ResponsesRequest) and adjusted.text not in (None, asked_text):
            # vLLM has put the tools' schemas there, and the response would echo their marks.
            adjusted._parser_structured_outputs = written
            adjusted.text = asked_text
        if written is not None and written != asked:
            self._amend_constraint(request, written, asked)
        return adjusted

    def _forbid_calls(self, request: Request) -> None:
        """Keep the model from opening a call under "none". The prompt still shows it the tools."""
        if not request.tools or requests.without_allowed_tools(request).tool_choice != "none":
            return
        call_format = self.call_format(request)
        if call_format is None or not envs.VLLM_ENFORCE_STRICT_TOOL_CALLING:
            return
        if request.ignore_eos:  # a constraint would allow nothing after the first stop token
            return
        if isinstance(request, ChatCompletionRequest) and request.continue_final_message:
            call_format = call_format._replace(turn=None)  # the prompt has the message's header
        tag_format = call_tags.forbidden(call_format, requests.callable_names(request))
        requests.set_tag(request, tag_format, call_format.turn)
        # To the client this is a plain chat, which is not steered to an end.
        request.vllm_xargs = {**(request.vllm_xargs or {}), **dict.fromkeys(MARKS, False)}

    def _is_adjusted_without_calls(self) -> bool:
        """Return whether vLLM itself has its parser adjust a request that allows no call."""
        return (
            self.is_always_adjusted_by_vllm
            or self.reasoning_parser is not None
            or self.tool_parser_name in ("mistral", "openai")
        )

    @contextmanager
    def marked(self, request: Request) -> Iterator[None]:
        has_allowed_tools = isinstance(request.tool_choice, ToolChoiceAllowed)
        tag_model = None if self.tool_parser is None else self.tool_parser.structural_tag_model
        with marking.marked_tools(request, self.strict_level, tag_model), ExitStack() as stack:
            if has_allowed_tools and requests.callable_functions(request):
                # At this level vLLM writes a tag even if no tool is strict.
                stack.callback(setattr, self, "tool_strict_level", self.tool_strict_level)
                self.tool_strict_level = max(self.strict_level, ToolStrictLevel.FUNCTION)
            yield

    def _write_constraint(self, request: Request) -> Request:
        writes_grammar = is_mistral_tokenizer(self.model_tokenizer)
        with ExitStack() as stack:
            if writes_grammar and isinstance(request, ChatCompletionRequest):
                stack.enter_context(marking.marked_answer(request))
            return super().adjust_request(request)

    def _amend_constraint(
        self,
        request: Request,
        written: StructuredOutputsParams,
        asked: StructuredOutputsParams | None,
    ) -> None:
        """Amend the constraint in place, since parsers keep it in different fields."""
        if asked is not None:
            for setting in JSON_SETTINGS:
                setattr(written, setting, getattr(asked, setting))
        if written.structural_tag is None:
            return
        if call_format := self.call_format(request):
            written.structural_tag = call_tags.amended(written.structural_tag, call_format)
        written.structural_tag = marking.with_marked_answer(written.structural_tag, asked)

    def start_reading(self, request: Request) -> None:
        call_format = self.call_format(request) if request.tools else None
        self._given_request = request
        self._unions = call_format and Unions(call_format.style)
        self._readable_request = readable.request_for_parser(
            request, self.tool_parser_name, self._unions
        )

    def parse(
        self, model_output: str, request: Request, *args: object, **kwargs: object
    ) -> tuple[str | None, str | None, list[FunctionCall] | None]:
        self.start_reading(request)
        read = model_output, self._readable_request
        # vLLM's parser comes before the abstract one, and takes what we pass on unread.
        reasoning, content, calls = super().parse(*read, *args, **kwargs)  # type: ignore[arg-type, safe-super]
        if self._unions:
            for call in calls or ():
                self._unions.convert(call)
        return reasoning, content, calls

    def parse_delta(
        self,
        delta_text: str,
        delta_token_ids: list[int],
        request: Request,
        *args: object,
        **kwargs: object,
    ) -> DeltaMessage | None:
        if request is not self._given_request:
            self.start_reading(request)
        shown = [token for token in delta_token_ids if not isinstance(token, DroppedToken)]
        read = delta_text, shown, self._readable_request
        message = super().parse_delta(*read, *args, **kwargs)  # type: ignore[arg-type, safe-super]
        for call in message.tool_calls if message else ():
            if call.function and call.function.name:  # Mistral's grammar allows blanks before it
                call.function.name = call.function.name.strip()
        is_last = bool(kwargs.get("finished"))
        if is_last:
            message = self.finish_reading(message)
        return self._unions.convert_delta(message, is_last=is_last) if self._unions else message

    def finish_reading(self, last: DeltaMessage | None) -> DeltaMessage | None:
        """Return the last message of a stream."""
        return last


class TemplateParser(EnforcingParser):
    """The parser `hf` writes no constraint, and refuses a tool that is marked as strict."""

    @property
    def strict_level(self) -> ToolStrictLevel:
        if super().strict_level >= ToolStrictLevel.PARAMETER:
            unenforced.warn_once(
                f'Tool parser "{self.tool_parser_name}" ignores --tool-strict-level.'
            )
        return ToolStrictLevel.AUTO
