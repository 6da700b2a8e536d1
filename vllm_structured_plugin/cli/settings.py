"""The server's settings, from the flags of `check`."""

from __future__ import annotations

import argparse
from types import SimpleNamespace
from typing import NamedTuple

from vllm_structured_plugin.cli.files import InputError, parse_json
from vllm_structured_plugin.common.errors import OptionError
from vllm_structured_plugin.common.json_types import JsonObject
from vllm_structured_plugin.common.options import BACKEND, Options
from vllm_structured_plugin.integration.shared import near_misses

# The fields of vLLM's StructuredOutputsConfig: those that bear on a constraint, and the rest.
_JSON_FLAGS = ("disable_any_whitespace", "disable_additional_properties")
_OTHER_SETTINGS = ("backend", "reasoning_parser", "reasoning_parser_plugin", "enable_in_reasoning")


class Settings(NamedTuple):
    options: Options
    config: SimpleNamespace  # stands for vLLM's StructuredOutputsConfig
    sends_every_tool: bool
    tool_parser: str | None


def read(arguments: argparse.Namespace) -> Settings:
    """Read the flags. Raises OptionError."""
    options = _json_object("--options", arguments.options)
    additional_config = _json_object("--additional-config", arguments.additional_config)
    near_misses.check_config(additional_config, is_selected=True)
    config = _json_object("--structured-outputs-config", arguments.structured_outputs_config)
    for name in _JSON_FLAGS:  # `--options` takes these two beside the plugin's own
        if name in options:
            config[name] = options.pop(name)
    _check_config(config)

    server_options = additional_config.get(BACKEND, {})
    if isinstance(server_options, dict):  # if not, `parse` says so
        server_options |= options
    return Settings(
        options=Options.parse(server_options),
        config=SimpleNamespace(**{name: config.get(name, False) for name in _JSON_FLAGS}),
        sends_every_tool=arguments.tool_strict_level == "parameter",
        tool_parser=arguments.tool_call_parser,
    )


def _check_config(config: JsonObject) -> None:
    for name, value in config.items():
        if name not in (*_JSON_FLAGS, *_OTHER_SETTINGS):
            raise OptionError(f'--structured-outputs-config has no setting "{name}".')
        if name in _JSON_FLAGS and not isinstance(value, bool):
            raise OptionError(f'"{name}" must be true or false, not {value!r}.')
    backend = config.get("backend")
    if near_misses.is_near_backend(backend):
        raise OptionError(f'vLLM has no backend "{backend}". Did you mean "{BACKEND}"?')


def _json_object(flag: str, text: str) -> JsonObject:
    try:
        value = parse_json(text)
    except InputError as error:
        raise OptionError(f"{flag}: {error}") from None
    if not isinstance(value, dict):
        raise OptionError(f"{flag} must be a JSON object.")
    return value
