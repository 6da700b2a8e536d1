"""Compiles schemas, and remembers them: the same tool appears in many different tool lists."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from dataclasses import replace
from threading import Lock
from typing import NamedTuple, TypeVar

from cachetools import LRUCache, cached

from vllm_structured_plugin import marks
from vllm_structured_plugin.codegen import json_value, xml_arguments
from vllm_structured_plugin.config import Options
from vllm_structured_plugin.constraint import Change, JsonStyle
from vllm_structured_plugin.errors import Problem, RefusalError
from vllm_structured_plugin.meter import metered
from vllm_structured_plugin.program.assembler import Assembler
from vllm_structured_plugin.program.instructions import Fragment, Program
from vllm_structured_plugin.schema import planner
from vllm_structured_plugin.schema.forms import ObjectForm, Plan
from vllm_structured_plugin.schema.terms import Term

Result = TypeVar("Result")

_HURRIED_SHARE = 20  # of the default limit, a twentieth takes well under a second
_ANY_ARGUMENTS = {"type": "object"}
_UNREADABLE = Problem("invalid", "is nested too deeply, or holds half of a surrogate pair.", "")


class Linked(NamedTuple):
    program: Program
    dropped: tuple[Problem, ...]
    changes: frozenset[Change]
    cautions: tuple[Problem, ...]


class _Compiled(NamedTuple):
    fragment: Fragment
    changes: frozenset[Change]
    dropped: tuple[Problem, ...]
    cautions: tuple[Problem, ...]
    source_bytes: int


class Linker:
    """Gathers the schemas of one constraint into one program."""

    def __init__(self, limits: Options) -> None:
        self.asm = Assembler()
        self._limits = limits
        self._changes: set[Change] = set()
        # A tag may hold the same tool several times, and each problem is told once.
        self._dropped: dict[Problem, None] = {}
        self._cautions: dict[Problem, None] = {}
        self._refused: dict[Problem, None] = {}

    def rule(
        self,
        schema: object,
        style: JsonStyle,
        notation: str = "json",
        locate: Callable[[Problem], Problem] = lambda problem: problem,
    ) -> int:
        try:
            compiled = _compile(schema, style, self._limits, notation)
        except RefusalError as error:  # go on, so that one refusal names every tool at fault
            self._refused.update(dict.fromkeys(map(locate, error.problems)))
            return self.asm.done
        self._dropped.update(dict.fromkeys(map(locate, compiled.dropped)))
        self._cautions.update(dict.fromkeys(map(locate, compiled.cautions)))
        self._changes |= compiled.changes
        return self.asm.include(compiled.fragment)

    def finish(self, entry: int) -> Linked:
        if self._refused:
            raise RefusalError(*self._refused)
        program = self.asm.finish(entry)
        return Linked(
            program, tuple(self._dropped), frozenset(self._changes), tuple(self._cautions)
        )


def for_schema(schema: object, style: JsonStyle, limits: Options) -> Linked:
    linker = Linker(limits)
    return linker.finish(linker.rule(schema, style))


def plan_for(schema: object, style: JsonStyle, limits: Options) -> Plan:
    """For a schema that a grammar library will enforce."""
    return _planned(schema, style, limits, lambda plan, style: plan)


def style_for(schema: object, style: JsonStyle) -> JsonStyle:
    if not (tool := marks.tool_of(schema)):
        return style
    return replace(style, is_arguments=True, is_forgiven=style.forgives_tools and not tool.strict)


def named(schema: object, problems: Iterable[Problem]) -> tuple[Problem, ...]:
    """The problems of a schema, with its tool's name if it has one."""
    tool = marks.tool_of(schema)
    return tuple(replace(p, tool=tool.name) if tool else p for p in problems)


@cached(
    LRUCache(2**25, getsizeof=lambda entry: entry.fragment.size + entry.source_bytes),
    key=lambda schema, *settings: (json.dumps(schema), *settings),
    lock=Lock(),
)
def _compile(schema: object, style: JsonStyle, limits: Options, notation: str) -> _Compiled:
    if style.is_hurried and style_for(schema, style).is_forgiven:
        limits = replace(limits, max_expanded_size=limits.max_expanded_size // _HURRIED_SHARE)

    def write(plan: Plan, style: JsonStyle) -> _Compiled:
        with metered(limits.max_expanded_size):
            if notation == "json":
                written = json_value.for_plan(plan, style)
            else:
                written = xml_arguments.for_plan(plan, style, notation)
        return _Compiled(
            *written, plan.dropped, named(schema, plan.cautions), len(json.dumps(schema))
        )

    return _planned(schema, style, limits, write)


def _planned(
    schema: object, style: JsonStyle, limits: Options, use: Callable[[Plan, JsonStyle], Result]
) -> Result:
    """A forgiven tool that fails even when relaxed takes any object."""
    style = style_for(schema, style)
    try:
        plan = planner.plan(schema, style, limits)
        if marks.tool_of(schema):
            plan = _objects_only(plan)
        return use(replace(plan, dropped=named(schema, plan.dropped)), style)
    except RefusalError as error:
        if not style.is_forgiven:
            raise RefusalError(*named(schema, error.problems)) from None
        problems = error.problems
    except (RecursionError, UnicodeEncodeError):
        if not style.is_forgiven:
            raise
        problems = (_UNREADABLE,)
    plan = planner.plan(_ANY_ARGUMENTS, style, limits)
    return use(replace(plan, dropped=named(schema, problems)), style)


def _objects_only(plan: Plan) -> Plan:
    """A call's arguments are an object, even if its schema would take other values too."""
    objects = [form for form in plan.forms[plan.root] if isinstance(form, ObjectForm)]
    if not objects:
        return plan
    root = Term()  # a term of its own, since a value within may refer to the old root
    return replace(plan, root=root, forms={**plan.forms, root: [*objects]})
