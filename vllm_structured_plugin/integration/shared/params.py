"""Reads a constraint out of a request's `structured_outputs`.

The `check` command reads its constraints here too, so this must not load vLLM.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm_structured_plugin.common.constraint import Constraint, Kind
from vllm_structured_plugin.common.errors import Problem, RefusalError
from vllm_structured_plugin.common.options import Options
from vllm_structured_plugin.common.request import ANY_OBJECT, JsonSettings, read_constraint

if TYPE_CHECKING:
    from types import SimpleNamespace

    from vllm.config import StructuredOutputsConfig
    from vllm.sampling_params import StructuredOutputsParams

    # The `check` command stands in for vLLM's objects, and leaves out the settings not given.
    _Request = StructuredOutputsParams | SimpleNamespace
    _Server = StructuredOutputsConfig | SimpleNamespace

JSON_SETTINGS = JsonSettings._fields


def constraint_of(structured: _Request, config: _Server, options: Options) -> Constraint:
    """Raise RefusalError if the request cannot be read."""
    settings = json_settings(config, structured)
    fields: dict[Kind, object] = {
        "json": structured.json,
        "regex": structured.regex,
        "choice": structured.choice,
        "grammar": structured.grammar,
        "structural_tag": structured.structural_tag,
    }
    for kind, value in fields.items():
        if value is not None:
            return read_constraint(kind, value, options, settings)
    if not structured.json_object:
        reason = "must be true. For free text, leave structured_outputs out."
        raise RefusalError(Problem("invalid", reason, keyword="json_object"))
    return read_constraint("json", ANY_OBJECT, options, settings)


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


def json_settings(config: _Server, structured: _Request | None = None) -> JsonSettings:
    """Combine the server's settings with a request's. Either of them may turn one on."""

    def is_set(setting: str) -> bool:
        return bool(getattr(config, setting, False) or getattr(structured, setting, False))

    return JsonSettings(
        is_set("disable_any_whitespace"),
        is_set("disable_additional_properties"),
        getattr(structured, "whitespace_pattern", None),
    )
