"""Holds all that the plugin carries on vLLM's own objects, within a process or between two.

| what                     | from            | to               | travels in                |
| ------------------------ | --------------- | ---------------- | ------------------------- |
| a serialized grammar     | front end       | engine core      | `extra_args`              |
| a budget for reasoning   | front end       | engine core      | `extra_args`              |
| who drops repeats        | front end       | engine core      | `extra_args`              |
| changes to the text      | engine core     | front end        | an output's `stop_reason` |
| the core's metrics       | engine core     | front end        | `SchedulerStats`          |
| a step's masks and nodes | engine core     | worker           | `GrammarOutput`           |
| who gets which logprobs  | engine core     | worker           | `GrammarOutput`           |
| how to show an output    | input processor | output processor | `extra_args`              |
| a request's own objects  | front end       | front end        | an `Attachment`           |
"""

from __future__ import annotations

import copy
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import NegativeInt, NonNegativeInt, TypeAdapter

from vllm_structured_plugin.common.options import BACKEND
from vllm_structured_plugin.device.drafting.step import DraftUpdate
from vllm_structured_plugin.device.step import MaskStep
from vllm_structured_plugin.runtime.dropping.dropper import Drops, Position
from vllm_structured_plugin.runtime.stop_strings import Hit
from vllm_structured_plugin.serving.serialization import SerializedGrammar

if TYPE_CHECKING:
    from vllm.sampling_params import BeamSearchParams, SamplingParams

_Attached = TypeVar("_Attached")


# Our keys in `extra_args`, to which a client can write too. Each function here gives the parameters
# a new dictionary, since theirs may be shared with the caller's.

_PRIVATE = f"_{BACKEND}_"


def drop_private_keys(params: SamplingParams) -> None:
    """Remove a client's keys that look like ours. Call it before adding any of our own."""
    given = params.extra_args or {}
    kept = {key: value for key, value in given.items() if not str(key).startswith(_PRIVATE)}
    if len(kept) < len(given):
        params.extra_args = kept


# The serialized grammar. It goes with every request: which engine gets the request, and what that
# engine still has cached, the front end cannot know.

_GRAMMAR = f"{_PRIVATE}compiled"


def attach_grammar(params: SamplingParams, serialized: SerializedGrammar) -> None:
    params.extra_args = {**(params.extra_args or {}), _GRAMMAR: tuple(serialized)}


def read_grammar(params: SamplingParams) -> SerializedGrammar | None:
    """Return the attached grammar, if any. It is made of bytes, so no client's JSON can match."""
    match (params.extra_args or {}).get(_GRAMMAR):
        case [bytes(key), bytes(identity), bool(is_program), bytes(contents), tokens_needed, drops]:
            return SerializedGrammar(key, identity, is_program, contents, tokens_needed, drops)
    return None


def without_grammar(params: SamplingParams) -> SamplingParams:
    """Return the parameters without the grammar. Samples may share them, so this copies."""
    if not params.extra_args or _GRAMMAR not in params.extra_args:
        return params
    lighter = copy.copy(params)
    others = {key: value for key, value in params.extra_args.items() if key != _GRAMMAR}
    lighter.extra_args = others or None
    return lighter


# Who leaves repeats out of a request's text. Where nobody can, the masks forbid them. The values
# are bytes, which JSON lacks, so no client can set one.

_DROPPED_BY = f"{_PRIVATE}dropped_by"
BY_NOBODY = b"nobody"
BY_OUTPUT_PROCESSOR = b"output processor"
BY_DERENDER = b"derender"


def set_dropped_by(params: SamplingParams, who: bytes) -> None:
    params.extra_args = {**(params.extra_args or {}), _DROPPED_BY: who}


def dropped_by(params: SamplingParams) -> bytes | None:
    """Return who drops repeats. The engine core sees a value only if there may be any to drop."""
    who = (params.extra_args or {}).get(_DROPPED_BY)
    return who if isinstance(who, bytes) else None


# The stop reason. Only the engine core knows what the constraint makes of an output, and only the
# front end has the text to cut.

# The *marks*: the stop reasons that a client sees for a shortened output.
STEERED = "finish_within_budget"
LOOP_ENDED = "end_loops"
MARKS = (STEERED, LOOP_ENDED)
_PACKED = "\0text:"


class TextUpdate(NamedTuple):
    """This says how one step changes an output's text. Positions count all of its tokens."""

    stop_reason: int | str | None = None  # the one to show to the client
    hit: Hit | None = None  # the stop string at which to end the text
    is_cut_short: bool = False  # whether to report it as an output that reached its limit
    drops: Drops | None = None  # the repeats to leave out
    certain_tokens: int | None = None  # if later tokens may yet be cut, and so must wait


def pack(update: TextUpdate) -> int | str | None:
    if not (update.hit or update.is_cut_short or update.drops or update.certain_tokens is not None):
        return update.stop_reason
    return _PACKED + json.dumps(update)


@lru_cache(maxsize=4096)
def pack_certain_tokens(count: int | None) -> int | str | None:
    """Pack an update that says nothing else, as most of a stream with a set do."""
    return pack(TextUpdate(certain_tokens=count))


def unpack(stop_reason: int | str | None) -> TextUpdate:
    if not (isinstance(stop_reason, str) and stop_reason.startswith(_PACKED)):
        return TextUpdate(stop_reason)
    shown, hit, is_cut_short, drops, certain_tokens = json.loads(stop_reason.removeprefix(_PACKED))
    if drops:
        cuts, edits = drops
        drops = Drops(
            [(Position(*start), Position(*end)) for start, end in cuts], [*map(tuple, edits)]
        )
    return TextUpdate(shown, hit and Hit(*hit), is_cut_short, drops, certain_tokens)


class DroppedToken(int):
    """This token's text is left out of a stream, so a parser must not look for it."""


# The edits for `derender`, by each token's index from the end of its chunk. They pass through the
# client, which may send anything back.

_FOR_DERENDER = "repeats_dropped:"
_DERENDER_EDITS = TypeAdapter(tuple[int | str | None, dict[NegativeInt, list[NonNegativeInt]]])


def pack_for_derender(
    stop_reason: int | str | None, edits: dict[int, list[int]]
) -> int | str | None:
    if not edits:
        return stop_reason
    return _FOR_DERENDER + json.dumps([stop_reason, edits], separators=(",", ":"))


def unpack_for_derender(
    stop_reason: int | str | None, tokens: list[int]
) -> tuple[int | str | None, list[int]]:
    """Return the real stop reason, and the tokens without repeats, or raise ValueError."""
    if not (isinstance(stop_reason, str) and stop_reason.startswith(_FOR_DERENDER)):
        return stop_reason, tokens
    shown, edits = _DERENDER_EDITS.validate_json(stop_reason.removeprefix(_FOR_DERENDER))
    from_end = enumerate(tokens, -len(tokens))
    return shown, [kept for index, token in from_end for kept in edits.get(index, [token])]


# What a step needs beside its masks. It goes where vLLM would send bitmasks, and only to workers
# that have said that they can take it.


@dataclass(eq=False)
class StepMessage:
    masks: MaskStep | NDArray[np.int32]
    draft_update: DraftUpdate | None = None
    logprobs_before_mask: Sequence[str] = ()  # the ids of the requests that get them


# A constrained request's `thinking_token_budget`, which the masks enforce instead of the sampler.

_THINKING_BUDGET = f"{_PRIVATE}thinking_budget"


def take_over_thinking_budget(params: SamplingParams) -> None:
    budget = params.thinking_token_budget
    if budget is not None:
        params.extra_args = {**(params.extra_args or {}), _THINKING_BUDGET: budget}
        params.thinking_token_budget = None


def thinking_budget(params: SamplingParams) -> int | None:
    budget = (params.extra_args or {}).get(_THINKING_BUDGET)
    return budget if isinstance(budget, int) else None


# How to show an output. vLLM copies the parameters for each of a request's `n` samples, and
# `extra_args` goes with them. Write only to the copy that the input processor has made.

_ALIGN = f"{_PRIVATE}align"
_HIDDEN = f"{_PRIVATE}hidden"


def ask_for_alignment(params: SamplingParams) -> None:
    """Ask that each chunk of an unconstrained stream hold the text of just its own tokens."""
    params.extra_args = {**(params.extra_args or {}), _ALIGN: True}


def asks_for_alignment(params: SamplingParams) -> bool:
    return _ALIGN in (params.extra_args or {})


def hide_tokens(params: SamplingParams, tokens: list[int]) -> None:
    """Keep these special tokens out of a text that shows the others."""
    params.extra_args = {**(params.extra_args or {}), _HIDDEN: tokens}


def hidden_tokens(params: SamplingParams) -> list[int]:
    tokens: list[int] = (params.extra_args or {}).get(_HIDDEN, [])
    return tokens


class Attachment(Generic[_Attached]):
    """This is an attribute of ours on a request's parameters, for our next patch to find.

    It is no field of theirs, so it is neither copied with them nor sent to the engine core.
    """

    def __init__(self, name: str) -> None:
        self._attribute = f"_{BACKEND}_{name}"

    def put(self, params: SamplingParams | BeamSearchParams, value: _Attached) -> None:
        """Attach the value. No other request may use these parameters."""
        setattr(params, self._attribute, value)

    def get(self, params: SamplingParams | BeamSearchParams) -> _Attached | None:
        return getattr(params, self._attribute, None)
