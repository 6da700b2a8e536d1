"""The server's settings, from the flags of `check`."""

from __future__ import annotations

import argparse
from types import SimpleNamespace
from typing import NamedTuple

from vllm_structured_plugin.cli.files import InputError, parse_json
from vllm_structured_plugin.config import BACKEND, Options
from vllm_structured_plugin.errors import OptionError
from vllm_structured_plugin.integration.shared import near_misses

_VLLMS = ("disable_any_whitespace", "disable_additional_properties")
_NO_BEARING = ("backend", "reasoning_parser", "reasoning_parser_plugin", "enable_in_reasoning")


class Settings(NamedTuple):
    options: Options
    config: SimpleNamespace  # stands for vLLM's StructuredOutputsConfig
    sends_every_tool: bool


def read(arguments: argparse.Namespace) -> Settings:
    """Raises OptionError. `--options` takes vLLM's two settings for JSON beside the plugin's."""
    given = _object("--options", arguments.options)
    additional_config = _object("--additional-config", arguments.additional_config)
    near_misses.check_config(additional_config, is_selected=True)
    additional = additional_config.get(BACKEND, {})
    config = _object("--structured-outputs-config", arguments.structured_outputs_config)
    config |= {name: given.pop(name) for name in _VLLMS if name in given}
    for name, value in config.items():
        if name not in (*_VLLMS, *_NO_BEARING):
            raise OptionError(f'--structured-outputs-config has no setting "{name}".')
        if name in _VLLMS and not isinstance(value, bool):
            raise OptionError(f'"{name}" must be true or false, not {value!r}.')
    if near_misses.is_near_backend(backend := config.get("backend")):
        raise OptionError(f'vLLM has no backend "{backend}". Did you mean "{BACKEND}"?')
    options = Options.parse(additional | given if isinstance(additional, dict) else additional)
    return Settings(options, SimpleNamespace(**config), arguments.tool_strict_level == "parameter")


def _object(flag: str, text: str) -> dict[str, object]:
    try:
        value = parse_json(text)
    except InputError as error:
        raise OptionError(f"{flag}: {error}") from None
    if not isinstance(value, dict):
        raise OptionError(f"{flag} must be a JSON object.")
    return value
