"""Says for each field of an answer how sure the model was, and whether the mask overruled it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeVar

from pydantic import BaseModel, TypeAdapter

from vllm_structured_plugin.api.arguments import read_schema
from vllm_structured_plugin.common.errors import OptionError
from vllm_structured_plugin.common.json_types import Json, JsonObject
from vllm_structured_plugin.confidence import locate, replies, scores
from vllm_structured_plugin.confidence.allowed import SchemaTrace

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class FieldConfidence:
    """What the logprobs from before the mask say of one value."""

    value: Json
    probability: float  # that the model would have written this value by itself
    overruled: bool  # whether the mask forbade a token that the model liked best
    wanted: str | None  # if so, the value up to and with that token


def field_confidence(
    reply: object,
    answer: str | None = None,
    *,
    schema: JsonObject | bool | str | type[BaseModel] | TypeAdapter[_Value] | None = None,
) -> dict[str, FieldConfidence]:
    """Return a record for each JSON pointer of an answer. Raises OptionError or RefusalError.

    `reply` has logprobs from before the mask. `answer` is by default the arguments of its first
    tool call, or else its text. Give the `schema` if the reply was sampled or had penalties, so
    that their choices are not taken for the mask's.
    """
    if not isinstance(answer, str | None):
        raise OptionError(
            f"answer takes a text, such as call.function.arguments, not {type(answer).__name__}."
        )
    read = replies.read(reply)
    replies.check_logprobs(read.tokens)
    span = locate.find(read, answer)
    trace = None if schema is None else SchemaTrace(read_schema("schema", schema), span, read.text)
    scorer = scores.Scorer(read, trace.allows if trace else None)
    return {scores.pointer(path): _record(score) for path, score in scorer.scores(span).items()}


def _record(score: scores.Score) -> FieldConfidence:
    overruling = score.overruling
    wanted = overruling.wanted(overruling.favourite).text if overruling else None
    return FieldConfidence(score.value, score.probability, overruling is not None, wanted)
