"""The plugin's options. docs/options.md describes each."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, PrivateAttr, ValidationError

from vllm_structured_plugin.common.compile_limits import Limits
from vllm_structured_plugin.common.constraint import DEFAULT_MAX_WHITESPACE, KeyOrder, LoopEnding
from vllm_structured_plugin.common.errors import OptionError, excerpt

BACKEND = "structured_plugin"
DRAFT_METHOD = "grammar"
PER_REQUEST = (
    "schema_reading",
    "on_unsupported",
    "finish_within_budget",
    "answer_share",
    "end_loops",
    "max_whitespace",
    "strict_key_order",
    "any_key_order",
    "logprobs_before_mask",
)

_MIB = 2**20
_INT32_MAX = 2**31 - 1
_PositiveNumber = Annotated[float, Field(gt=0, allow_inf_nan=False)] | PositiveInt


class Options(BaseModel):
    """What a user gives goes through `parse` or `for_request`, which word the errors for them."""

    model_config = ConfigDict(frozen=True, strict=True, extra="forbid")

    schema_reading: Literal["intended", "literal"] = "intended"
    # Unset, only tools that are not strict are relaxed.
    on_unsupported: Literal["refuse", "relax"] | None = None
    finish_within_budget: bool = False
    answer_share: float = Field(default=0.25, ge=0, le=1)
    end_loops: bool = False
    max_whitespace: int = Field(default=DEFAULT_MAX_WHITESPACE, ge=0, le=2**20)
    # Unset, it follows `schema_reading`.
    strict_key_order: bool | None = None
    any_key_order: bool = False
    logprobs_before_mask: bool = False

    align_all_streams: bool = False
    cache_bytes: int = Field(default=256 * _MIB, ge=32 * _MIB, le=8192 * _MIB)
    send_masks_as: Literal["ids", "rows"] = "ids"
    device_table_bytes: int = Field(default=32 * _MIB, ge=_MIB, le=1024 * _MIB)
    guide_drafts: bool = False
    compile_timeout_s: _PositiveNumber = 10.0
    compile_memory_bytes: int = Field(default=2048 * _MIB, ge=64 * _MIB, le=2**40)
    mask_budget_ms: _PositiveNumber = 10.0
    max_constraint_bytes: int = Field(default=4 * _MIB, ge=1, le=_INT32_MAX)
    max_nesting: int = Field(default=128, ge=1, le=400)
    max_reference_depth: int = Field(default=512, ge=1, le=5000)
    max_choices: int = Field(default=100_000, ge=1, le=_INT32_MAX)
    max_expanded_size: int = Field(default=1_000_000, ge=1, le=_INT32_MAX)

    _set_by_request: frozenset[str] = PrivateAttr(default=frozenset())

    @property
    def key_order(self) -> KeyOrder:
        if self.any_key_order:
            return KeyOrder.ANY
        if self.strict_key_order is not None:
            return KeyOrder.DECLARED if self.strict_key_order else KeyOrder.FREE
        return KeyOrder.OPTIONAL_LATE if self.schema_reading == "intended" else KeyOrder.FREE

    @property
    def loop_ending(self) -> LoopEnding:
        if not self.end_loops:
            return LoopEnding.OFF
        is_asked_for = "end_loops" in self._set_by_request
        return LoopEnding.REQUIRED if is_asked_for else LoopEnding.IF_POSSIBLE

    @property
    def set_by_request(self) -> frozenset[str]:
        """The names of the options that are not merely the server's defaults."""
        return self._set_by_request

    @property
    def compile_cache_bytes(self) -> int:
        return self.cache_bytes // 4

    @property
    def side_table_bytes(self) -> int:
        """The size of the table for token budgets and beam search, off the scheduler thread."""
        return self.cache_bytes // 8

    @property
    def table_bytes(self) -> int:
        return self.cache_bytes - self.compile_cache_bytes - self.side_table_bytes

    @property
    def compile_limits(self) -> Limits:
        return Limits(
            compile_timeout_s=self.compile_timeout_s,
            compile_memory_bytes=self.compile_memory_bytes,
            max_nesting=self.max_nesting,
            max_reference_depth=self.max_reference_depth,
            max_choices=self.max_choices,
            max_expanded_size=self.max_expanded_size,
        )

    @classmethod
    def parse(cls, given: object) -> Options:
        """Read the server-wide options. Raises OptionError."""
        if not isinstance(given, Mapping):
            raise OptionError(f'additional_config["{BACKEND}"] must be an object, not {given!r}.')
        cls.check_names(given)
        return cls()._with(given)

    @staticmethod
    def check_names(names: Iterable[object]) -> None:
        """Raise OptionError for a name that is no option's."""
        for name in names:
            if name not in _FIELDS:
                raise _unknown_option(name)

    def for_request(self, extra_args: Mapping[str, object] | None) -> Options:
        """Apply a request's own options. Raises OptionError."""
        if not extra_args:
            return self
        given: dict[str, object] = {}
        for name, value in extra_args.items():
            if name not in _FIELDS:
                continue  # other plugins' keys share `extra_args` with ours
            if name not in PER_REQUEST:
                raise OptionError(f'Option "{name}" is set for the whole server, not per request.')
            if name in _FLAGS and value in (0, 1):
                value = bool(value)  # over HTTP, `true` arrives as 1
            given[name] = value
        if not given:
            return self
        if "strict_key_order" in given:  # the request's own choice outranks the server's
            given.setdefault("any_key_order", False)
        options = self._with(given)
        options._set_by_request = frozenset(given)
        return options

    def _with(self, given: Mapping[str, object]) -> Options:
        for name, value in given.items():
            # Even a strict model takes None for "unset", and whatever has `__float__` for a float.
            if type(value) not in (bool, int, float) and not isinstance(value, str):
                raise _wrong_value(name, value)
        try:
            return self.model_validate({**vars(self), **given})
        except ValidationError as error:
            name = str(error.errors()[0]["loc"][0])
            raise _wrong_value(name, given[name]) from None


_FIELDS = Options.model_fields
_FLAGS = {name for name, field in _FIELDS.items() if field.annotation in (bool, bool | None)}


def _unknown_option(name: object) -> OptionError:
    close = difflib.get_close_matches(str(name), _FIELDS, n=1)
    hint = f'Did you mean "{close[0]}"?' if close else f"Known: {', '.join(_FIELDS)}."
    return OptionError(f'Unknown {BACKEND} option "{name}". {hint}')


def _wrong_value(name: str, value: object) -> OptionError:
    given = excerpt(repr(value))
    return OptionError(f'{BACKEND} option "{name}" must be {_allowed_values(name)}, not {given}.')


@cache
def _allowed_values(name: str) -> str:
    """Describe all that the option takes, since pydantic names only the check that failed."""
    schema = Options.model_json_schema()["properties"][name]
    first_alternative = schema.get("anyOf", [schema])[0]
    match first_alternative:
        case {"type": "boolean"}:
            return "true or false"
        case {"enum": choices}:
            return " or ".join(f'"{choice}"' for choice in choices)
        case {"type": "integer", "minimum": low, "maximum": high}:
            return f"an integer from {low:,} to {high:,}"
        case {"type": "number", "minimum": low, "maximum": high}:
            return f"a number from {low} to {high}"
        case {"type": "number", "exclusiveMinimum": 0}:
            return "a positive number"
    raise NotImplementedError(f'There are no words for the values of "{name}".')
