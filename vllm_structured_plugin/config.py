"""The plugin's options. docs/options.md describes each."""

from __future__ import annotations

import dataclasses
import difflib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from vllm_structured_plugin.errors import OptionError

BACKEND = "structured_plugin"
DRAFT_METHOD = "grammar"
PER_REQUEST = (
    "schema_reading",
    "on_unsupported",
    "finish_within_budget",
    "max_whitespace",
    "strict_key_order",
)
_MIB = 2**20
_CHOICES = {"schema_reading": ("intended", "literal"), "on_unsupported": ("refuse", "relax")}
_FLAGS = ("finish_within_budget", "strict_key_order", "align_all_streams")
_RANGES = {
    "max_whitespace": (0, 2**20),
    "cache_bytes": (32 * _MIB, 8192 * _MIB),
    "compile_memory_bytes": (64 * _MIB, 2**40),
    "max_nesting": (1, 400),
    "max_reference_depth": (1, 5000),
}


@dataclass(frozen=True)
class Options:
    schema_reading: str = "intended"
    on_unsupported: str | None = None  # unset, only tools that are not strict are relaxed
    finish_within_budget: bool = False
    max_whitespace: int = 128
    strict_key_order: bool | None = None  # unset, it follows `schema_reading`
    align_all_streams: bool = False
    cache_bytes: int = 256 * _MIB
    compile_timeout_s: float = 10.0
    compile_memory_bytes: int = 2048 * _MIB
    mask_budget_ms: float = 10.0
    max_constraint_bytes: int = 4 * _MIB
    max_nesting: int = 128
    max_reference_depth: int = 512
    max_choices: int = 100_000
    max_expanded_size: int = 1_000_000

    @property
    def compile_cache_bytes(self) -> int:
        return self.cache_bytes // 4

    @property
    def side_table_bytes(self) -> int:
        """For work that happens off the scheduler thread: budgets and beam search."""
        return self.cache_bytes // 8

    @property
    def table_bytes(self) -> int:
        return self.cache_bytes - self.compile_cache_bytes - self.side_table_bytes

    @classmethod
    def parse(cls, given: object) -> Options:
        """Read the server-wide options."""
        if not isinstance(given, Mapping):
            raise OptionError(f'additional_config["{BACKEND}"] must be an object, not {given!r}.')
        for name in given:
            if name not in _DEFAULTS:
                close = difflib.get_close_matches(str(name), _DEFAULTS, n=1)
                hint = f'Did you mean "{close[0]}"?' if close else f"Known: {', '.join(_DEFAULTS)}."
                raise OptionError(f'Unknown {BACKEND} option "{name}". {hint}')
        return cls(**{name: _checked(name, value) for name, value in given.items()})

    def for_request(self, extra_args: Mapping[str, Any] | None) -> Options:
        """Apply a request's own options. Other plugins' keys share `extra_args` with ours."""
        given = {name: value for name, value in (extra_args or {}).items() if name in _DEFAULTS}
        for name, value in given.items():
            if name not in PER_REQUEST:
                raise OptionError(f'Option "{name}" is set for the whole server, not per request.')
            # Over HTTP, `true` arrives as 1.
            if name in _FLAGS and value in (0, 1):
                value = bool(value)
            given[name] = _checked(name, value)
        return dataclasses.replace(self, **given) if given else self


_DEFAULTS = dataclasses.asdict(Options())


def _checked(name: str, value: Any) -> Any:
    if name in _FLAGS:
        fits, wanted = isinstance(value, bool), "true or false"
    elif name in _CHOICES:
        fits, wanted = value in _CHOICES[name], " or ".join(f'"{c}"' for c in _CHOICES[name])
    elif isinstance(_DEFAULTS[name], float):
        fits, wanted = type(value) in (int, float) and 0 < value < math.inf, "a positive number"
    else:
        low, high = _RANGES.get(name, (1, 2**31 - 1))
        fits = type(value) is int and low <= value <= high
        wanted = f"an integer from {low:,} to {high:,}"
    if not fits:
        raise OptionError(f'{BACKEND} option "{name}" must be {wanted}, not {value!r}.')
    return value
