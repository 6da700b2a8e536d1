"""Holds a constraint as it is found in a source, before the server's settings are applied."""

from __future__ import annotations

import json
from collections.abc import Mapping
from types import SimpleNamespace
from typing import NamedTuple

from vllm_structured_plugin.common.json_types import Json, JsonObject
from vllm_structured_plugin.integration.shared.params import JSON_SETTINGS

# A request's `structured_outputs` sets exactly one of these.
CONSTRAINT_FIELDS = ("json", "json_object", "regex", "choice", "grammar", "structural_tag")
ALL_FIELDS = (*CONSTRAINT_FIELDS, *JSON_SETTINGS)


class GivenTool(NamedTuple):
    name: str
    parameters: Json
    grammar: JsonObject | None  # the `format` of a custom tool that has one
    strict: Json
    is_demanded: bool  # whether its request demands a call. Outside a request, that is assumed.
    is_custom_in_chat: bool


class Found(NamedTuple):
    params: SimpleNamespace  # stands for vLLM's StructuredOutputsParams
    label: str = ""  # which part of the source, if it has several
    extra_args: JsonObject | None = None  # the request's own options
    tool: GivenTool | None = None  # if set, `params` is empty, since it depends on the server

    @classmethod
    def of_fields(cls, fields: Mapping[str, object]) -> Found:
        """Make one from the fields of `structured_outputs` that are set."""
        return cls(SimpleNamespace(**{name: fields.get(name) for name in ALL_FIELDS}))

    @classmethod
    def of_schema(cls, schema: Json) -> Found:
        text = schema if isinstance(schema, str) else json.dumps(schema)
        return cls.of_fields({"json": text})
