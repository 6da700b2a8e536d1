"""Streams the calls that our tag has had written, where vLLM's parser would garble them."""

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
from vllm_structured_plugin.integration.frontend.tool_calls.call_tags import CallFormat

_JSON_SYNTAX = re.compile(r'\\.|["{}]')  # with every escape, so that none is split


class CallStream:
    """This streams an output's text, and then its calls.

    Arguments in JSON are passed on as they come. Any others are read at the end of the output.
    """

    def __init__(
        self,
        call_format: CallFormat,
        names: Collection[str],
        read: Callable[[str], ExtractedToolCallInformation],
    ) -> None:
        self._block = regex.compile(call_tags.start_pattern(call_format))
        self._before_json = re.compile(call_tags.name_pattern(call_format, names) + "(?={)")
        self._is_json = call_format.style == "json"
        self._read = read
        self._text = ""
        self._sent = 0
        self._is_in_block = False
        self._call_count = 0
        self._depth = 0  # of the braces in the arguments that are being passed on
        self._is_in_string = False

    def feed(self, text: str) -> DeltaMessage | None:
        self._text += text
        content = None if self._is_in_block else self._new_content()
        calls = self._new_json_calls() if self._is_in_block and self._is_json else []
        if not (content or calls):
            return None
        return DeltaMessage(content=content or None, tool_calls=calls)

    def finish(self, last: DeltaMessage | None) -> DeltaMessage | None:
        """Add what was held back to the stream's last message."""
        held = self._text[self._sent :]
        if self._call_count or not held:
            return last
        self._sent = len(self._text)
        message = last or DeltaMessage()
        calls = self._read(held).tool_calls if self._is_in_block else []
        if calls:
            functions = [call.function for call in calls]
            message.tool_calls = [self._opened(call.name, call.arguments) for call in functions]
        else:
            message.content = (message.content or "") + held
        return message

    def _new_content(self) -> str:
        """Return the text up to what is, or may become, the start of a block."""
        found = self._block.search(self._text, self._sent, partial=True)
        self._is_in_block = found is not None and not found.partial
        start = self._sent
        self._sent = found.start() if found else len(self._text)
        return self._text[start : self._sent]

    def _new_json_calls(self) -> list[DeltaToolCall]:
        calls = []
        if self._depth:
            more = DeltaFunctionCall(arguments=self._new_arguments())
            calls.append(DeltaToolCall(index=self._call_count - 1, function=more))
        while not self._depth and (found := self._before_json.search(self._text, self._sent)):
            self._sent = found.end()
            calls.append(self._opened(found[1], self._new_arguments()))
        return calls

    def _new_arguments(self) -> str:
        """Return the text up to the end of the arguments, less half an escape."""
        start = self._sent
        for found in _JSON_SYNTAX.finditer(self._text, start):
            self._sent = found.end()
            if found[0] == '"':
                self._is_in_string = not self._is_in_string
            elif not self._is_in_string:
                self._depth += 1 if found[0] == "{" else -1
                if not self._depth:
                    return self._text[start : self._sent]
        self._sent += len(self._text[self._sent :].removesuffix("\\"))
        return self._text[start : self._sent]

    def _opened(self, name: str, arguments: str) -> DeltaToolCall:
        self._call_count += 1
        return DeltaToolCall(
            index=self._call_count - 1,
            id=ToolCall(function=FunctionCall(name=name, arguments=arguments)).id,
            type="function",
            function=DeltaFunctionCall(name=name, arguments=arguments),
        )
