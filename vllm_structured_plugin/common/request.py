"""Makes a constraint of what a caller has sent. It leaves it to the compiler to judge the text."""

from __future__ import annotations

import json
from typing import NamedTuple

from vllm_structured_plugin.common.constraint import Constraint, JsonStyle, Kind
from vllm_structured_plugin.common.errors import Problem, RefusalError, over_limit
from vllm_structured_plugin.common.options import Options

ANY_OBJECT = '{"type": "object"}'


class JsonSettings(NamedTuple):
    """vLLM's own settings for JSON, which a request gives beside its constraint."""

    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None


def read_constraint(
    kind: Kind, value: object, options: Options, settings: JsonSettings
) -> Constraint:
    """Raise RefusalError if the value or a setting has the wrong type."""
    # This is checked even where it has no bearing, since vLLM could not send it to the engine.
    _check_characters("whitespace_pattern", settings.whitespace_pattern)
    text = _text(kind, value, options)
    # Settings that do not bear on the kind are left out, so that they do not split the cache.
    has_schemas = "%json" in text if kind == "grammar" else kind in ("json", "structural_tag")
    style = _json_style(options, settings) if has_schemas else JsonStyle()
    return Constraint(kind, text, style, options.finish_within_budget, options.loop_ending)


def _json_style(options: Options, settings: JsonSettings) -> JsonStyle:
    if not isinstance(settings.whitespace_pattern, str | None):
        raise _invalid("whitespace_pattern", "must be a string.")
    return JsonStyle(
        max_whitespace=0 if settings.disable_any_whitespace else options.max_whitespace,
        whitespace_pattern=settings.whitespace_pattern,
        closed_objects=settings.disable_additional_properties,
        relax=options.on_unsupported == "relax",
        key_order=options.key_order,
        intended=options.schema_reading == "intended",
        best_effort_tools=options.on_unsupported != "refuse",
    )


def _text(kind: Kind, value: object, options: Options) -> str:
    if isinstance(value, str):
        _check_characters(kind, value)
        return value
    if kind in ("regex", "grammar"):
        raise _invalid(kind, "must be a string.")
    try:
        return json.dumps(value)
    except RecursionError:
        what = f'"{kind}" is nested too deeply'
        raise over_limit(what, "max_nesting", options.max_nesting) from None
    except (TypeError, ValueError) as error:
        raise _invalid(kind, f"is not JSON: {error}.") from None


def _check_characters(field: str, value: object) -> None:
    if not isinstance(value, str) or value.isascii():
        return
    try:
        value.encode()
    except UnicodeEncodeError:
        raise _invalid(field, "holds half of a surrogate pair, which is not a character.") from None


def _invalid(field: str, reason: str) -> RefusalError:
    return RefusalError(Problem("invalid", reason, keyword=field))
