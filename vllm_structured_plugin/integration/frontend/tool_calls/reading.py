"""Reads the calls that our tag has had written, where vLLM's parser would lose or garble some.

Those parsers fail on a bracket in a string, on a value of no declared type, or in a stream on a
step of several tokens.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection

import regex
from vllm.entrypoints.generate.base.protocol import (
    DeltaFunctionCall,
    DeltaMessage,
    DeltaToolCall,
    ExtractedToolCallInformation,
    FunctionCall,
    ToolCall,
)

from vllm_structured_plugin.integration.frontend.tool_calls import call_tags
from vllm_structured_plugin.integration.frontend.tool_calls.arguments import Arguments
from vllm_structured_plugin.integration.frontend.tool_calls.call_tags import CallFormat


class Stream:
    """This passes an output's text on as it comes, and holds back what is in a block of calls."""

    def __init__(self, call_format: CallFormat, names: Collection[str]) -> None:
        self._format = call_format
        self._block_start = regex.compile(call_tags.start_pattern(call_format, names))
        self._output = ""
        self._sent = 0
        self._is_in_block = False

    def feed(self, text: str) -> DeltaMessage | None:
        self._output += text
        message = DeltaMessage()
        self._read(message)
        return message if message.content or message.tool_calls else None

    def finish(self, last: DeltaMessage | None) -> DeltaMessage | None:
        """Add what was held back to the stream's last message."""
        held = self._output[self._sent :]
        if not held:
            return last
        self._sent = len(self._output)
        message = last or DeltaMessage()
        self._release(held, message)
        return message

    def _read(self, message: DeltaMessage) -> None:
        """Add the text up to what is, or may become, the start of a block."""
        if self._is_in_block:
            return
        found = self._block_start.search(self._output, self._sent, partial=True)
        self._is_in_block = found is not None and not found.partial
        end = found.start() if found else len(self._output)
        _add_content(message, self._output[self._sent : end])
        self._sent = end

    def _release(self, held: str, message: DeltaMessage) -> None:
        _add_content(message, held)


class HeldCalls(Stream):
    """This has vLLM's parser read the calls whole, at the end of the output."""

    def __init__(
        self,
        call_format: CallFormat,
        names: Collection[str],
        read: Callable[[str], ExtractedToolCallInformation],
    ) -> None:
        super().__init__(call_format, names)
        self._read_whole = read

    def _release(self, held: str, message: DeltaMessage) -> None:
        calls = self._read_whole(held).tool_calls if self._is_in_block else []
        if not calls:
            super()._release(held, message)
        message.tool_calls = [
            _opening(index, call, call.function.arguments) for index, call in enumerate(calls)
        ]


class CallStream(Stream):
    """This reads the calls itself, and passes their arguments on as they come."""

    def __init__(self, call_format: CallFormat, names: Collection[str]) -> None:
        super().__init__(call_format, names)
        self._before_arguments = re.compile(call_tags.name_pattern(call_format, names))
        self._block_end = re.compile(call_tags.end_pattern(call_format))
        self._calls: list[ToolCall] = []
        self._arguments: Arguments | None = None  # of the latest call of the open block
        self._is_after_block = False

    def read_whole(self, output: str) -> ExtractedToolCallInformation:
        """A call that was cut off is left out, or is content if it is alone."""
        message = self.finish(self.feed(output)) or DeltaMessage()
        is_cut_off = self._arguments is not None and not self._arguments.is_whole
        calls = self._calls[:-1] if is_cut_off else self._calls
        content = (message.content or "").strip() or None if calls else output
        return ExtractedToolCallInformation(
            tools_called=bool(calls), tool_calls=calls, content=content
        )

    def _read(self, message: DeltaMessage) -> None:
        while True:
            if self._is_after_block:  # the line end between two calls is no content
                self._sent = len(self._output) - len(self._output[self._sent :].lstrip())
                self._is_after_block = self._sent == len(self._output)
            super()._read(message)
            start = self._sent
            if self._is_in_block:
                self._read_in_block(message)
            if self._sent == start:
                return

    def _read_in_block(self, message: DeltaMessage) -> None:
        arguments = self._arguments
        if arguments and not arguments.is_whole:
            if more := self._read_arguments(arguments):
                function = DeltaFunctionCall(arguments=more)
                delta = DeltaToolCall(index=len(self._calls) - 1, function=function)
                message.tool_calls = [*message.tool_calls, delta]
        elif found := arguments and self._end_of_block():
            self._sent = found.end()
            self._is_in_block = False
            self._is_after_block = True
            self._arguments = None
        elif found := self._before_arguments.search(self._output, self._sent):
            call = ToolCall(function=FunctionCall(name=found[1], arguments=""))
            if self._format.id_length:
                call.id = call.id[-self._format.id_length :]
            self._calls.append(call)
            self._arguments = Arguments(self._format.style, found.end())
            delta = _opening(len(self._calls) - 1, call, self._read_arguments(self._arguments))
            message.tool_calls = [*message.tool_calls, delta]

    def _end_of_block(self) -> re.Match[str] | None:
        return None if self._format.is_last else self._block_end.match(self._output, self._sent)

    def _read_arguments(self, arguments: Arguments) -> str:
        """Return the new part of the latest call's arguments."""
        function = self._calls[-1].function
        known = len(function.arguments)
        arguments.read(self._output)
        self._sent = arguments.position
        function.arguments = arguments.json
        return arguments.json[known:]

    def _release(self, held: str, message: DeltaMessage) -> None:
        if not (self._is_in_block and self._calls):
            super()._release(held, message)


def _add_content(message: DeltaMessage, text: str) -> None:
    if text:
        message.content = (message.content or "") + text


def _opening(index: int, call: ToolCall, arguments: str) -> DeltaToolCall:
    function = DeltaFunctionCall(name=call.function.name, arguments=arguments)
    return DeltaToolCall(index=index, id=call.id, type="function", function=function)
