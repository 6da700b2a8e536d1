"""Holds the mixin for the parsers that may get a tag of our own."""

from __future__ import annotations

import copy
from functools import partial
from typing import TYPE_CHECKING

from vllm import envs
from vllm.parser.abstract_parser import DelegatingParser, structured_outputs_to_format
from vllm.tool_parsers.tool_strict_level import ToolStrictLevel

from vllm_structured_plugin.common import marks
from vllm_structured_plugin.common.errors import RefusalError
from vllm_structured_plugin.common.marks import Schema
from vllm_structured_plugin.compiler.tags import parts, tag_syntax
from vllm_structured_plugin.integration.frontend.tool_calls import (
    call_tags,
    checkpoints,
    harmony,
    reading,
    requests,
)
from vllm_structured_plugin.integration.frontend.tool_calls.call_tags import CallFormat, FormatJson
from vllm_structured_plugin.integration.frontend.tool_calls.parser import EnforcingParser
from vllm_structured_plugin.integration.frontend.tool_calls.requests import Request

if TYPE_CHECKING:
    from vllm.entrypoints.generate.base.protocol import (
        DeltaMessage,
        ExtractedToolCallInformation,
    )

_MAX_GRAMMAR_LENGTH = 8192  # in characters, since it is parsed on the event loop


class TaggingParser(EnforcingParser, DelegatingParser):
    """This also writes a tag of our own, and reads its calls if the tool parser cannot."""

    _own_format: CallFormat | None = None  # of the output that is being read, if it has our tag
    _stream: reading.Stream | None = None

    def _apply_structural_tag(self, request: Request) -> Request:
        if self.tool_parser_name == "openai":
            return harmony.with_tag(request, super()._apply_structural_tag)
        call_format = self._format_of_own_tag(request)
        if call_format is not None and call_format.has_vllms_tag:
            call_format = None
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
        with self.marked(marked):
            self._own_format = self._format_of_own_tag(marked)
        if self._own_format is None:
            return
        if call_format.read_by == "plugin":
            self._stream = reading.CallStream(call_format, requests.callable_names(request))
        else:
            read = partial(self.extract_tool_calls, request=self._readable_request)
            self._stream = reading.HeldCalls(call_format, requests.callable_names(request), read)

    def extract_tool_calls(
        self, model_output: str, request: Request
    ) -> ExtractedToolCallInformation:
        if self._own_format is None or self._own_format.read_by != "plugin":
            return super().extract_tool_calls(model_output, request)
        stream = reading.CallStream(self._own_format, requests.callable_names(request))
        found = stream.read_whole(model_output)
        if self._own_format.has_channels and found.content:
            found.content = super().extract_tool_calls(found.content, request).content
        return found

    def extract_tool_calls_streaming(
        self,
        previous_text: str,
        current_text: str,
        delta_text: str,
        *args: object,
        **kwargs: object,
    ) -> DeltaMessage | None:
        if self._stream is None or self._own_format is None:
            texts = previous_text, current_text, delta_text
            return super().extract_tool_calls_streaming(*texts, *args, **kwargs)  # type: ignore[arg-type]
        message = self._stream.feed(delta_text)
        if self._own_format.has_channels and message and (text := message.content):
            request = self._readable_request
            read = super().extract_tool_calls_streaming("", text, text, [], [], [], request)
            message.content = read.content if read else None
            message.reasoning = read.reasoning if read else None
        return message

    def finish_reading(self, last: DeltaMessage | None) -> DeltaMessage | None:
        return last if self._stream is None else self._stream.finish(last)


def _tag_format(call_format: CallFormat, request: Request) -> FormatJson | None:
    """Return the format of our tag, or None if it cannot hold the request's own constraint."""
    tools = {
        function.name: _schema_of(function, call_format)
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
    if not _runs_on_table(copy.deepcopy(answer)):
        return None
    if not request._grammar_from_parser:  # or else a parser has made a whole turn of it
        answer = call_tags.as_answer(call_format, answer)
    return call_tags.one_of([call_tags.demanded(call_format, tools, only_one=only_one), answer])


def _schema_of(function: requests.Function, call_format: CallFormat) -> Schema:
    """A tool that is not enforced takes any arguments, but a notation may need their keys."""
    if function.is_enforced or call_format.style == "minimax_m3_xml":  # it writes only named keys
        return function.parameters
    properties = function.parameters.get("properties")
    keys = properties if isinstance(properties, dict) and call_format.style != "json" else ()
    free = {**call_tags.ANY_ARGUMENTS, "properties": dict.fromkeys(keys, True)}
    return marks.as_tool(free, marks.Tool(function.name, strict=False))


def _runs_on_table(answer: FormatJson) -> bool:
    """Return whether our automaton runs the format. If not, xgrammar would get the whole tag."""
    try:
        root = tag_syntax.parse({"format": answer})
        size = sum(len(part.fields.get("grammar", "")) for part in root.walk())
        return size <= _MAX_GRAMMAR_LENGTH and parts.is_supported(root)
    except (RefusalError, RecursionError, UnicodeEncodeError):  # the backend will say why
        return False
