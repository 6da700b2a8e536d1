"""Turn the JSON Schemas of one constraint into rules of one program.

`schema.planner` makes a plan of each schema, and one of `arguments.styles` emits it. The result is
cached, since the same tool appears in many different lists of tools.

A tool that is not strict may be compiled on a best-effort basis: what cannot be enforced of its
schema is dropped, and is no reason to refuse the request.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple, TypeVar

from vllm_structured_plugin.common import marks
from vllm_structured_plugin.common.compile_limits import Limits
from vllm_structured_plugin.common.constraint import Change, JsonStyle
from vllm_structured_plugin.common.errors import Problem, RefusalError, refusal
from vllm_structured_plugin.common.json_types import Json
from vllm_structured_plugin.common.meter import metered, spend
from vllm_structured_plugin.compiler.emit import json_value
from vllm_structured_plugin.compiler.emit.arguments import styles
from vllm_structured_plugin.compiler.regex import wide_escapes
from vllm_structured_plugin.compiler.schema import planner
from vllm_structured_plugin.compiler.schema.algebra import strings
from vllm_structured_plugin.compiler.schema.plan.forms import Plan
from vllm_structured_plugin.compiler.schema.terms import String, Term, TextTest
from vllm_structured_plugin.program.assembler import Assembler
from vllm_structured_plugin.program.cache import ProgramCache
from vllm_structured_plugin.program.instructions import Address
from vllm_structured_plugin.program.program import Program

_Result = TypeVar("_Result")

ANY_ARGUMENTS = {"type": "object"}  # for a best-effort tool that cannot be compiled
_REDUCED_SHARE = 20  # of the default limit, a twentieth takes well under a second
_CACHE_BYTES = 2**26  # some 30,000 tools of eight arguments
_ENTRY_BYTES = 512  # an allowance for the objects of an entry, its program aside
_UNREADABLE = Problem("invalid", "is nested too deeply, or holds half of a surrogate pair.", "")


class Linked(NamedTuple):
    program: Program
    dropped: tuple[Problem, ...]
    changes: frozenset[Change]
    cautions: tuple[Problem, ...]


_cache: ProgramCache[Linked] = ProgramCache(_CACHE_BYTES)


class Linker:
    """A linker gathers the schemas of one constraint into one program."""

    def __init__(self, limits: Limits) -> None:
        self.asm = Assembler()
        self._limits = limits
        self._changes: set[Change] = set()
        self._dropped: list[Problem] = []
        self._cautions: list[Problem] = []
        self._refused: list[Problem] = []
        self._counted: set[Program] = set()

    def rule(
        self,
        schema: Json,
        style: JsonStyle,
        notation: str = "json",
        locate: Callable[[Problem], Problem] = lambda problem: problem,
    ) -> Address:
        """Link the schema in one of `styles`. `locate` points its problems into the request."""
        try:
            compiled = _compile(schema, style, self._limits, notation)
        except RefusalError as error:  # go on, so that one refusal names every tool at fault
            self._refused += map(locate, error.problems)
            return self.asm.done
        self._dropped += map(locate, compiled.dropped)
        self._cautions += map(locate, compiled.cautions)
        self._changes |= compiled.changes
        # Each schema has a meter of its own. The constraint's meter bounds the code of them all.
        for program in compiled.program.with_imports():
            if program not in self._counted:
                self._counted.add(program)
                spend(program.length)
        return self.asm.link(compiled.program)

    def finish(self, entry: Address) -> Linked:
        """Return the program, or raise RefusalError if any of the schemas was refused."""
        if self._refused:
            raise RefusalError(*deduplicated(self._refused))
        return Linked(
            self.asm.finish(entry),
            dropped=deduplicated(self._dropped),
            changes=frozenset(self._changes),
            cautions=deduplicated(self._cautions),
        )


def for_schema(schema: Json, style: JsonStyle, limits: Limits) -> Linked:
    compiled = _compile(schema, style, limits, "json")
    spend(sum(rule.length for rule in compiled.program.with_imports()))
    dropped = deduplicated(compiled.dropped)
    return Linked(compiled.program, dropped, compiled.changes, deduplicated(compiled.cautions))


def plan_for(schema: Json, style: JsonStyle, limits: Limits) -> Plan:
    """Return the plan of a schema that a grammar library will enforce."""
    return _with_plan(schema, style_for(schema, style), limits, use=lambda plan: plan)


def style_for(schema: Json, style: JsonStyle) -> JsonStyle:
    """Return the constraint's style, adjusted if the schema is a tool's."""
    tool = marks.tool_of(schema)
    if tool is None:
        return style
    return replace(
        style, is_arguments=True, is_best_effort=style.best_effort_tools and not tool.strict
    )


def named(schema: Json, problems: Iterable[Problem]) -> tuple[Problem, ...]:
    """Add the name of the schema's tool, if it has one, to each problem."""
    tool = marks.tool_of(schema)
    if tool is None:
        return tuple(problems)
    return tuple(replace(problem, tool=tool.name) for problem in problems)


def deduplicated(problems: Iterable[Problem]) -> tuple[Problem, ...]:
    """Keep each problem once, since a constraint may hold the same tool several times."""
    return tuple(dict.fromkeys(problems))


def _compile(schema: Json, style: JsonStyle, limits: Limits, notation: str) -> Linked:
    key = hashlib.sha256(repr((json.dumps(schema), style, limits, notation)).encode()).digest()
    compiled = _cache.get(key)
    if compiled is None:
        compiled = _compile_anew(schema, style, limits, notation)
        other_bytes = _ENTRY_BYTES + len(str(compiled.dropped + compiled.cautions))
        _cache.put(key, compiled, compiled.program, other_bytes)
    return compiled


def _compile_anew(schema: Json, style: JsonStyle, limits: Limits, notation: str) -> Linked:
    style = style_for(schema, style)
    if style.has_reduced_limits and style.is_best_effort:
        limits = replace(limits, max_expanded_size=limits.max_expanded_size // _REDUCED_SHARE)

    def write(plan: Plan) -> Linked:
        with metered(limits.max_expanded_size):
            written = styles.for_plan(plan, style, notation)
        return Linked(written.program, plan.dropped, written.changes, named(schema, plan.cautions))

    return _with_plan(schema, style, limits, use=write)


def _with_plan(
    schema: Json, style: JsonStyle, limits: Limits, use: Callable[[Plan], _Result]
) -> _Result:
    """Plan the schema and use the plan. If either fails, a best-effort tool takes any object."""

    custom = marks.custom_tool_of(schema)
    if custom:  # a parser may have changed the rest of the schema
        schema = marks.as_custom_tool(custom)

    def use_as_given(plan: Plan) -> _Result:
        if marks.tool_of(schema):
            plan = _objects_only(plan)
        if custom:
            return _with_grammar(plan, custom, use)
        return use(replace(plan, dropped=named(schema, plan.dropped)))

    try:
        return planner.plan(schema, style, limits, use_as_given)
    except RefusalError as error:
        if not style.is_best_effort:
            raise RefusalError(*named(schema, error.problems)) from None
        problems = error.problems
    except (RecursionError, UnicodeEncodeError):
        if not style.is_best_effort:
            raise
        problems = (_UNREADABLE,)
    dropped = named(schema, problems)
    return planner.plan(
        ANY_ARGUMENTS, style, limits, lambda plan: use(replace(plan, dropped=dropped))
    )


def _with_grammar(plan: Plan, tool: marks.CustomTool, use: Callable[[Plan], _Result]) -> _Result:
    """Use the plan of a custom tool, with the grammar on its input."""
    (arguments,) = json_value.root_objects(plan)
    text = Term()
    members = (arguments.members[0]._replace(value=text),)
    grammar = wide_escapes.repaired(tool.grammar) if tool.syntax == "regex" else tool.grammar
    shape = String(tests=(TextTest(tool.syntax, grammar),))
    by_term = dict(plan.forms)
    by_term[plan.root] = [replace(arguments, members=members)]
    by_term[text] = [shape]
    try:
        if strings.is_empty(shape):
            raise refusal("unsatisfiable", "matches no text at all.")
        return use(replace(plan, forms=by_term))
    except RefusalError as error:
        problems = (
            replace(found, pointer="/format", keyword="definition") for found in error.problems
        )
        raise RefusalError(*problems) from None


def _objects_only(plan: Plan) -> Plan:
    """Restrict the root to objects, since a call's arguments are always one."""
    objects = json_value.root_objects(plan)
    if not objects:
        return plan
    root = Term()  # a term of its own, since a value within may refer to the old root
    return replace(plan, root=root, forms={**plan.forms, root: [*objects]})
