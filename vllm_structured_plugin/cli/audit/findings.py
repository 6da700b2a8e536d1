"""Holds what an audit has found, and sums it up by schema and by field."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from vllm_structured_plugin.common.json_types import Json
from vllm_structured_plugin.confidence.scores import Wanted


class Schema(NamedTuple):
    kind: str  # "tool", or a field of `structured_outputs`
    name: str | None
    text: str

    @property
    def tool(self) -> str | None:
        return self.name if self.kind == "tool" else None


class Value(NamedTuple):
    field: str  # its JSON pointer, with "*" for each index
    value: Json
    probability: float
    wanted: Wanted | None  # if it was overruled


class Answer(NamedTuple):
    order: int  # of its request in the sources
    source: str
    schema: Schema
    values: list[Value]


class Example(NamedTuple):
    source: str
    value: Json
    probability: float
    wanted: Wanted


@dataclass
class FieldSummary:
    values: int = 0
    overruled: list[Example] = field(default_factory=list)

    @property
    def share(self) -> float:
        return len(self.overruled) / self.values

    @property
    def wanted(self) -> list[tuple[Wanted, int]]:
        """What the model wanted and how often, the most frequent first."""
        return Counter(example.wanted for example in self.overruled).most_common()


class SchemaSummary(NamedTuple):
    schema: Schema
    source: str  # of its first answer
    answers: int
    fields: dict[str, FieldSummary]  # the most overruled first

    @property
    def worst_share(self) -> float:
        return max(summary.share for summary in self.fields.values())


@dataclass
class Findings:
    requests: int = 0  # that could be replayed
    unconstrained_requests: int = 0
    sampled: int = 0
    replayed: int = 0
    without_call: int = 0  # requests with tools, to which the model replied in free text
    models: set[str] = field(default_factory=set)
    problems: dict[str, list[str]] = field(default_factory=dict)  # the sources, by reason
    is_interrupted: bool = False
    _answers: list[Answer] = field(default_factory=list)

    @property
    def is_complete(self) -> bool:
        return 0 < self.replayed == self.sampled and not self.problems

    def add(self, answers: list[Answer], model: str) -> None:
        """Add the answers to one request."""
        self.replayed += 1
        self.without_call += not answers
        self.models.add(model)
        self._answers += answers

    def add_problem(self, source: str, reason: str) -> None:
        self.problems.setdefault(reason, []).append(source)

    def schemas(self) -> list[SchemaSummary]:
        """Return a summary for each schema that has an answer, the most overruled first."""
        by_schema: dict[Schema, list[Answer]] = defaultdict(list)
        for answer in sorted(self._answers, key=lambda answer: answer.order):
            by_schema[answer.schema].append(answer)
        return sorted(map(_summary, by_schema.values()), key=lambda summary: -summary.worst_share)


def _summary(answers: list[Answer]) -> SchemaSummary:
    fields: dict[str, FieldSummary] = defaultdict(FieldSummary)
    for answer in answers:
        for name, value, probability, wanted in answer.values:
            fields[name].values += 1
            if wanted is not None:
                fields[name].overruled.append(Example(answer.source, value, probability, wanted))
    ranked = dict(sorted(fields.items(), key=lambda item: -item[1].share))
    return SchemaSummary(answers[0].schema, answers[0].source, len(answers), ranked)
