"""Reads a constraint out of vLLM's request parameters."""

from __future__ import annotations

import json
from typing import Any

from vllm_structured_plugin import marks
from vllm_structured_plugin.config import Options
from vllm_structured_plugin.constraint import Constraint, JsonStyle, Kind
from vllm_structured_plugin.errors import Problem, RefusalError, over_limit

ANY_OBJECT = '{"type": "object"}'
# What a request's `structured_outputs` may hold beside its constraint.
JSON_SETTINGS = ("disable_any_whitespace", "disable_additional_properties", "whitespace_pattern")
_KINDS: tuple[Kind, ...] = ("json", "regex", "choice", "grammar", "structural_tag")


def constraint_of(params: Any, config: Any, options: Options) -> Constraint:
    """From a request's StructuredOutputsParams and the server's StructuredOutputsConfig."""
    kind = next((kind for kind in _KINDS if getattr(params, kind) is not None), None)
    if kind is None and not params.json_object:
        reason = "must be true. For free text, leave structured_outputs out."
        raise RefusalError(Problem("invalid", reason, keyword="json_object"))
    text = _text(kind, getattr(params, kind), options) if kind else ANY_OBJECT
    return build(kind or "json", text, config, options, params)


def constraint_if_readable(params: object, config: object, options: Options) -> Constraint | None:
    """To name a refused request in the log. Pass the server's options: its own may be at fault."""
    try:
        return constraint_of(params, config, options)
    except RefusalError:
        return None


def build(kind: Kind, text: str, config: Any, options: Options, params: Any = None) -> Constraint:
    def is_set(name: str) -> bool:
        return bool(getattr(config, name, False) or getattr(params, name, False))

    has_schemas = kind in ("json", "structural_tag") or (kind == "grammar" and marks.has_mark(text))
    if not has_schemas:
        return Constraint(kind, text, steerable=options.finish_within_budget)
    pattern = getattr(params, "whitespace_pattern", None)
    if not isinstance(pattern, str | None):
        raise RefusalError(Problem("invalid", "must be a string.", keyword="whitespace_pattern"))
    style = JsonStyle(
        0 if is_set("disable_any_whitespace") else options.max_whitespace,
        pattern,
        closed_objects=is_set("disable_additional_properties"),
        relax=options.on_unsupported == "relax",
        strict_key_order=options.strict_key_order,
        intended=options.schema_reading == "intended",
        forgives_tools=options.on_unsupported != "refuse",
    )
    return Constraint(kind, text, style, options.finish_within_budget)


def _text(kind: Kind, value: Any, options: Options) -> str:
    if isinstance(value, str):
        return value
    if kind in ("regex", "grammar"):
        raise RefusalError(Problem("invalid", "must be a string.", keyword=kind))
    try:
        return json.dumps(value)
    except RecursionError:
        raise over_limit(
            f'"{kind}" is nested too deeply', "max_nesting", options.max_nesting
        ) from None
    except (TypeError, ValueError) as error:
        raise RefusalError(Problem("invalid", f"is not JSON: {error}.", keyword=kind)) from None
