"""Reads a constraint out of a request's `structured_outputs`.

The `check` command reads its constraints here too, so this must not load vLLM.
"""

from __future__ import annotations

import json
from typing import TYPE_CHECKING

from vllm_structured_plugin.common.constraint import Constraint, JsonStyle, Kind
from vllm_structured_plugin.common.errors import Problem, RefusalError, over_limit
from vllm_structured_plugin.common.options import Options

if TYPE_CHECKING:
    from types import SimpleNamespace

    from vllm.config import StructuredOutputsConfig
    from vllm.sampling_params import StructuredOutputsParams

    # The `check` command stands in for vLLM's objects, and leaves out the settings not given.
    _Request = StructuredOutputsParams | SimpleNamespace
    _Server = StructuredOutputsConfig | SimpleNamespace

ANY_OBJECT = '{"type": "object"}'
# What a request's `structured_outputs` may hold beside its constraint.
JSON_SETTINGS = ("disable_any_whitespace", "disable_additional_properties", "whitespace_pattern")


def constraint_of(structured: _Request, config: _Server, options: Options) -> Constraint:
    """Raises RefusalError. Reads the text, and leaves it to the compiler to judge it."""
    # Even where it has no bearing, since vLLM could not send it to the engine.
    _check_characters("whitespace_pattern", getattr(structured, "whitespace_pattern", None))
    fields: dict[Kind, object] = {
        "json": structured.json,
        "regex": structured.regex,
        "choice": structured.choice,
        "grammar": structured.grammar,
        "structural_tag": structured.structural_tag,
    }
    for kind, value in fields.items():
        if value is not None:
            return build(kind, _text(kind, value, options), config, options, structured)
    if not structured.json_object:
        raise _invalid("json_object", "must be true. For free text, leave structured_outputs out.")
    return build("json", ANY_OBJECT, config, options, structured)


def constraint_if_readable(
    structured: _Request | None, config: _Server, options: Options
) -> Constraint | None:
    """To name a refused request in the log, pass the server's options: its own may be at fault."""
    if structured is None:
        return None
    try:
        return constraint_of(structured, config, options)
    except RefusalError:
        return None


def build(
    kind: Kind, text: str, config: _Server, options: Options, structured: _Request | None = None
) -> Constraint:
    """Settings that do not bear on the kind are left out, so that they do not split the cache."""
    style = _json_style(structured, config, options) if _has_schemas(kind, text) else JsonStyle()
    return Constraint(kind, text, style, options.finish_within_budget, options.loop_ending)


def _has_schemas(kind: Kind, text: str) -> bool:
    if kind == "grammar":
        return "%json" in text
    return kind in ("json", "structural_tag")


def _json_style(structured: _Request | None, config: _Server, options: Options) -> JsonStyle:
    def is_set(setting: str) -> bool:
        """For the whole server, or for this request."""
        return bool(getattr(config, setting, False) or getattr(structured, setting, False))

    pattern = getattr(structured, "whitespace_pattern", None)
    if not isinstance(pattern, str | None):
        raise _invalid("whitespace_pattern", "must be a string.")
    return JsonStyle(
        max_whitespace=0 if is_set("disable_any_whitespace") else options.max_whitespace,
        whitespace_pattern=pattern,
        closed_objects=is_set("disable_additional_properties"),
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
