"""Gives an argument its type, if it may be a string or something else and is written bare.

A parser would take the first type that it can convert to: `007` becomes 7, and `12` a number that
the schema may rule out. So the parser is told that such an argument is a string. It becomes another
value only if it is exactly the JSON of one that the schema admits.
"""

from __future__ import annotations

import json
from contextlib import suppress
from typing import TYPE_CHECKING

from vllm.entrypoints.generate.base.protocol import DeltaFunctionCall, DeltaMessage, DeltaToolCall

from vllm_structured_plugin.common.json_types import Json, JsonObject
from vllm_structured_plugin.compiler.emit.arguments import styles
from vllm_structured_plugin.compiler.schema.read import argument_types

if TYPE_CHECKING:
    from vllm.entrypoints.generate.base.protocol import FunctionCall


class Unions:
    """This holds the tools of one request that have such arguments."""

    def __init__(self, style: str) -> None:
        self._style = style
        self._parameters: dict[str, JsonObject] = {}  # by the tool's name
        self._settled: dict[str, set[str]] = {}  # the arguments that the parser has given a type
        # In a stream, the arguments of such a tool are held back until they are whole.
        self._names: dict[int, str] = {}  # by the call's index
        self._held: dict[int, str] = {}

    def for_parser(self, name: str, parameters: JsonObject) -> JsonObject:
        """Return the parameters with their types spelled out, but for those of the unions."""
        spelled = argument_types.spelled_out(parameters)
        properties: JsonObject = spelled["properties"]
        if styles.tells_types(self._style):  # then a parser should convert no string
            plain = {key: value for key, value in properties.items() if not _holds_union(value)}
            return {**spelled, "properties": plain}
        unions = {key for key, schema in properties.items() if self._is_union(schema)}
        if unions or argument_types.of_unnamed(parameters) - {"string"}:
            self._parameters[name] = parameters
            self._settled[name] = properties.keys() - unions
        return {**spelled, "properties": properties | {key: {"type": "string"} for key in unions}}

    def convert(self, call: FunctionCall) -> None:
        if call.name in self._parameters:
            call.arguments = self._converted(call.name, call.arguments) or call.arguments

    def convert_delta(self, message: DeltaMessage | None, *, is_last: bool) -> DeltaMessage | None:
        for call in message.tool_calls if message and self._parameters else ():
            if call.function is None:
                continue
            name = self._names.setdefault(call.index, call.function.name or "")
            if name in self._parameters and call.function.arguments:
                text = self._held.pop(call.index, "") + call.function.arguments
                call.function.arguments = self._converted(name, text)
                if not call.function.arguments:
                    self._held[call.index] = text
        while is_last and self._held:  # the output was cut off
            index, text = self._held.popitem()
            message = message or DeltaMessage()
            rest = DeltaToolCall(index=index, function=DeltaFunctionCall(arguments=text))
            message.tool_calls = [*message.tool_calls, rest]
        return message

    def _is_union(self, schema: JsonObject) -> bool:
        others = _beside_string(schema) - {"null"}
        # Only its schema tells MiniMax's parser an array from an object.
        return bool(others) and not (
            self._style == "minimax_m3_xml" and others & {"array", "object"}
        )

    def _converted(self, name: str, text: str) -> str:
        """Return the arguments with their types, or no text if they are not whole."""
        if not text.rstrip().endswith("}"):
            return ""
        try:
            arguments = json.loads(text)
        except (ValueError, RecursionError):
            return ""
        for key in arguments.keys() - self._settled[name]:
            arguments[key] = _value(self._parameters[name], key, arguments[key])
        return json.dumps(arguments, ensure_ascii=False)


def _value(parameters: JsonObject, key: str, given: Json) -> Json:
    if isinstance(given, str):
        with suppress(ValueError, RecursionError):
            value = json.loads(given)
            json.dumps(value, allow_nan=False)
            is_padded = given != given.strip() and argument_types.admits(parameters, key, given)
            is_other = not isinstance(value, str) and argument_types.admits(parameters, key, value)
            if is_other and not is_padded:
                return value
    return given


def _beside_string(schema: JsonObject) -> set[str]:
    """Return the other types of a schema that allows a string."""
    types = schema.get("type")
    if isinstance(types, list) and "string" in types:
        return set(map(str, types)) - {"string"}
    return set()


def _holds_union(schema: Json) -> bool:
    if not isinstance(schema, dict):
        return False
    properties = schema.get("properties")
    children = [schema.get("items"), *(properties.values() if isinstance(properties, dict) else ())]
    return bool(_beside_string(schema)) or any(map(_holds_union, children))
