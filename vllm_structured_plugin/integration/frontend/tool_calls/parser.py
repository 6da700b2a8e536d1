"""Holds the mixins that come before each of vLLM's parsers among its bases.

So `super()` in these classes is the parser that vLLM has put together.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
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
    checkpoints,
    formats,
    harmony,
    marking,
    readable,
    reading,
    requests,
    unenforced,
)
from vllm_structured_plugin.integration.frontend.tool_calls.call_tags import CallFormat, FormatJson
from vllm_structured_plugin.integration.frontend.tool_calls.requests import Request
from vllm_structured_plugin.integration.frontend.tool_calls.unions import Unions
from vllm_structured_plugin.integration.shared.messages import DroppedToken
from vllm_structured_plugin.integration.shared.params import JSON_SETTINGS

if TYPE_CHECKING:
    from vllm.entrypoints.generate.base.protocol import (
        DeltaMessage,
        ExtractedToolCallInformation,
        FunctionCall,
    )
    from vllm.tokenizers import TokenizerLike
    from vllm.tool_parsers.utils import Tool

_ANY_ARGUMENTS: Schema = {"type": "object", "additionalProperties": True}
_MAX_GRAMMAR_LENGTH = 8192  # in characters, since it is parsed on the event loop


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
        """Have the parser turn the marked tools into a constraint, and amend that."""
        asked = request.extract_structured_outputs()
        if asked is None:
            self._forbid_calls(request)
        if request.tool_choice == "none" and not self._is_adjusted_without_calls():
            return request
        asked_text = request.text if isinstance(request, ResponsesRequest) else None

        with self._marked(request):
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
            if written.grammar is not None:
                # The client did not ask for a grammar, so the server's default must not refuse it.
                adjusted.vllm_xargs = {"finish_within_budget": False, **(adjusted.vllm_xargs or {})}
        return adjusted

    def _forbid_calls(self, request: Request) -> None:
        """Keep the model from opening a call under "none". The prompt still shows it the tools."""
        if not request.tools or requests.without_allowed_tools(request).tool_choice != "none":
            return
        call_format = self.call_format(request)
        if call_format is None or not envs.VLLM_ENFORCE_STRICT_TOOL_CALLING:
            return
        if checkpoints.gets_mistrals_grammar(self.tool_parser_name, self.model_tokenizer, request):
            return
        tag_format = call_tags.forbidden(call_format, _names(request))
        requests.set_tag(request, tag_format, call_format.turn)

    def _is_adjusted_without_calls(self) -> bool:
        """Return whether vLLM itself has its parser adjust a request that allows no call."""
        return (
            self.is_always_adjusted_by_vllm
            or self.reasoning_parser is not None
            or self.tool_parser_name in ("mistral", "openai")
        )

    @contextmanager
    def _marked(self, request: Request) -> Iterator[None]:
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
        call_format = self.call_format(request)
        if call_format is not None and call_format.bare_openers:
            tag = json.loads(written.structural_tag)
            tag["format"] = call_tags.excluding(tag["format"], call_format.bare_openers)
            written.structural_tag = json.dumps(tag)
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


class TaggingParser(EnforcingParser, DelegatingParser):
    """This also writes a tag of our own, and reads its calls if the tool parser cannot."""

    _own_format: CallFormat | None = None  # of the output that is being read, if it has our tag
    _stream: reading.Stream | None = None

    def _apply_structural_tag(self, request: Request) -> Request:
        if self.tool_parser_name == "openai":
            return harmony.with_tag(request, super()._apply_structural_tag)
        call_format = self._format_of_own_tag(request)
        tag_format = call_format and _tag_format(call_format, request)
        if call_format is None or tag_format is None:
            return super()._apply_structural_tag(request)
        requests.set_tag(request, tag_format, call_format.turn)
        return request

    def _format_of_own_tag(self, request: Request) -> CallFormat | None:
        """Return how the marked request's calls are written, or None to leave that to vLLM."""
        if self.tool_parser is None or not envs.VLLM_ENFORCE_STRICT_TOOL_CALLING:
            return None
        functions = requests.callable_functions(request)
        call_format = self.call_format(request) if functions else None
        if call_format is None or not call_format.call:
            return None
        if checkpoints.gets_mistrals_grammar(self.tool_parser_name, self.model_tokenizer, request):
            return None
        if requests.is_call_demanded(request):  # vLLM may ask for plain JSON instead
            return None if self.tool_parser.supports_required_and_named else call_format
        is_needed = self.strict_level >= ToolStrictLevel.FUNCTION or any(
            function.is_enforced for function in functions
        )
        # Here vLLM raises the level itself, if it has a tag for the parser.
        if request.parallel_tool_calls is False and self.tool_parser.structural_tag_model:
            is_needed = True
        return call_format if request.tool_choice == "auto" and is_needed else None

    def start_reading(self, request: Request) -> None:
        super().start_reading(request)
        self._own_format = self._stream = None
        call_format = self.call_format(request) if request.tools else None
        if call_format is None or call_format.read_by == "stream":
            return
        marked = request.model_copy()
        with self._marked(marked):
            self._own_format = self._format_of_own_tag(marked)
        if self._own_format is None:
            return
        if call_format.read_by == "plugin":
            self._stream = reading.CallStream(call_format, _names(request))
        else:
            read = partial(self.extract_tool_calls, request=self._readable_request)
            self._stream = reading.HeldCalls(call_format, read)

    def extract_tool_calls(
        self, model_output: str, request: Request
    ) -> ExtractedToolCallInformation:
        if self._own_format is None or self._own_format.read_by != "plugin":
            return super().extract_tool_calls(model_output, request)
        return reading.CallStream(self._own_format, _names(request)).read_whole(model_output)

    def extract_tool_calls_streaming(
        self,
        previous_text: str,
        current_text: str,
        delta_text: str,
        *args: object,
        **kwargs: object,
    ) -> DeltaMessage | None:
        if self._stream is not None:
            return self._stream.feed(delta_text)
        texts = previous_text, current_text, delta_text
        return super().extract_tool_calls_streaming(*texts, *args, **kwargs)  # type: ignore[arg-type]

    def finish_reading(self, last: DeltaMessage | None) -> DeltaMessage | None:
        return last if self._stream is None else self._stream.finish(last)


class TemplateParser(EnforcingParser):
    """The parser `hf` writes no constraint, and refuses a tool that is marked as strict."""

    @property
    def strict_level(self) -> ToolStrictLevel:
        if super().strict_level >= ToolStrictLevel.PARAMETER:
            unenforced.warn_once(
                f'Tool parser "{self.tool_parser_name}" ignores --tool-strict-level.'
            )
        return ToolStrictLevel.AUTO


def _names(request: Request) -> list[str]:
    return [function.name for function in requests.callable_functions(request)]


def _tag_format(call_format: CallFormat, request: Request) -> FormatJson | None:
    """Return the format of our tag, or None if it cannot hold the request's own constraint."""
    tools = {
        function.name: function.parameters if function.is_enforced else _ANY_ARGUMENTS
        for function in requests.callable_functions(request)
    }
    only_one = requests.takes_one_call(request)
    if requests.is_call_demanded(request):
        return call_tags.demanded(call_format, tools, only_one=only_one)
    asked = request.extract_structured_outputs()
    given = None if asked is None else structured_outputs_to_format(asked)
    if given is None:
        return call_tags.offered(call_format, tools, only_one=only_one)
    answer = given.model_dump()
    if not _runs_on_table(given.model_dump()):
        return None
    if not request._grammar_from_parser:  # or else a parser has made a whole turn of it
        answer = call_tags.as_answer(call_format, answer)
    return call_tags.one_of([call_tags.demanded(call_format, tools, only_one=only_one), answer])


def _runs_on_table(answer: FormatJson) -> bool:
    """Return whether our automaton runs the format. If not, xgrammar would get the whole tag."""
    try:
        root = tag_syntax.parse({"format": answer})
        size = sum(len(part.fields.get("grammar", "")) for part in root.walk())
        return size <= _MAX_GRAMMAR_LENGTH and tags.is_supported(root)
    except (RefusalError, RecursionError, UnicodeEncodeError):  # the backend will say why
        return False
