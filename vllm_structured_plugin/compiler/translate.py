"""Choose what will run a constraint, and translate the constraint for it."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, replace

from vllm_structured_plugin.common.compile_limits import Limits
from vllm_structured_plugin.common.constraint import (
    Change,
    Constraint,
    JsonStyle,
    LibraryName,
    LoopEnding,
)
from vllm_structured_plugin.common.errors import Problem, RefusalError, over_limit, refusal
from vllm_structured_plugin.common.json_types import Json
from vllm_structured_plugin.common.meter import metered
from vllm_structured_plugin.common.vocabulary import Vocabulary
from vllm_structured_plugin.compiler.emit import gbnf, patterns, schemas
from vllm_structured_plugin.compiler.grammar import gbnf_syntax, lark_ends, lark_syntax
from vllm_structured_plugin.compiler.schema.plan import export
from vllm_structured_plugin.compiler.tags import parts, tag_syntax, tags, tool_calls
from vllm_structured_plugin.program import distances
from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.program.assembler import Assembler
from vllm_structured_plugin.program.program import Program

# The closing quote is optional and nothing backtracks, so that broken JSON takes linear time too.
_JSON_STRING = re.compile(r'"(?:[^"\\]+|\\.)*+"?', re.DOTALL)
_BRACKET = re.compile(r"[][{}]")


@dataclass(frozen=True)
class Source:
    """A source is a grammar for llguidance or xgrammar."""

    library: LibraryName
    syntax: str  # "lark", "gbnf" or "tag"
    text: str


@dataclass(frozen=True)
class Translation:
    """A translation is what will run a constraint, with what its user should be told."""

    target: Program | Source  # a Program runs on the mask table
    dropped: tuple[Problem, ...] = ()  # what is not enforced
    changes: frozenset[Change] = frozenset()  # what the intended reading changed
    cautions: tuple[Problem, ...] = ()  # what is enforced, but may make answers worse
    # The refusal to give in place of the library's own, if that cannot read the Source either.
    own_refusal: RefusalError | None = None


def translate(constraint: Constraint, limits: Limits, vocabulary: Vocabulary) -> Translation:
    """Translate the constraint, or raise RefusalError. The sandbox bounds time and memory."""
    try:
        with metered(limits.max_expanded_size):
            translation = _translate(constraint, limits, vocabulary)
    except RecursionError:
        raise with_field_name(constraint, _too_deep(limits)) from None
    except UnicodeEncodeError:
        broken = refusal("invalid", "holds half of a surrogate pair, which is not a character.")
        raise with_field_name(constraint, broken) from None
    except RefusalError as error:
        raise with_field_name(constraint, error) from None
    if isinstance(translation.target, Source):
        if constraint.steerable:
            raise _needs_table("finish_within_budget")
        if constraint.loop_ending is LoopEnding.REQUIRED:
            raise _needs_table("end_loops")
    elif constraint.steerable or constraint.loop_ending is not LoopEnding.OFF:
        return replace(translation, target=distances.measured(translation.target))
    return translation


def with_field_name(constraint: Constraint, error: RefusalError) -> RefusalError:
    """Blame the request's field, such as "regex", for each problem that has no location."""
    problems = []
    for problem in error.problems:
        has_location = problem.pointer is not None or problem.keyword is not None
        problems.append(problem if has_location else replace(problem, keyword=constraint.kind))
    return RefusalError(*problems)


def _translate(constraint: Constraint, limits: Limits, vocabulary: Vocabulary) -> Translation:
    match constraint.kind:
        case "regex":
            return Translation(patterns.for_regex(constraint.text))
        case "grammar":
            return _grammar(constraint.text, constraint.style, limits, vocabulary)
        case "choice":
            return _choice(_parse_json(constraint.text, limits), limits)
        case "json":
            return _schema(_parse_json(constraint.text, limits), constraint.style, limits)
        case "structural_tag":
            return _tag(_parse_json(constraint.text, limits), constraint.style, limits, vocabulary)


def _grammar(text: str, style: JsonStyle, limits: Limits, vocabulary: Vocabulary) -> Translation:
    text = text.removeprefix("\ufeff")
    if not gbnf_syntax.is_gbnf(text):
        return _lark(text, style, limits, vocabulary)
    if not gbnf_syntax.needs_xgrammar(text):
        return Translation(gbnf.for_grammar(text, vocabulary))
    return Translation(Source("xgrammar", "gbnf", gbnf_syntax.with_token_macros(text)))


def _lark(text: str, style: JsonStyle, limits: Limits, vocabulary: Vocabulary) -> Translation:
    if lark_syntax.needs_llguidance(text):
        lark_ends.check(text)
        return Translation(Source("llguidance", "lark", text))
    linker = schemas.Linker(limits)
    try:
        rules = lark_syntax.parse(text, lambda schema: linker.rule(schema, style))
    except RefusalError as error:
        if error.problems[0].category != "invalid":
            raise
        # It may have a regex in Rust's syntax. If llguidance refuses it too, our reason is given.
        return Translation(Source("llguidance", "lark", text), own_refusal=error)
    return _of_linked(linker.finish(gbnf.write(linker.asm, rules, vocabulary)))


def _choice(choices: Json, limits: Limits) -> Translation:
    are_strings = isinstance(choices, list) and all(isinstance(item, str) for item in choices)
    if not are_strings or not choices:
        raise refusal("invalid", "must be a list of one or more strings.")
    if len(choices) > limits.max_choices:
        raise over_limit(f"lists {len(choices):,} choices", "max_choices", limits.max_choices)
    assembler = Assembler()
    entry = assembler.one_of(op.VALUE, map(str.encode, choices), assembler.done)
    return Translation(assembler.finish(entry))


def _schema(schema: Json, style: JsonStyle, limits: Limits) -> Translation:
    if calls := tool_calls.recognise(schema):
        return _of_linked(tool_calls.for_calls(calls, style, limits))
    return _of_linked(schemas.for_schema(schema, style, limits))


def _tag(tag: Json, style: JsonStyle, limits: Limits, vocabulary: Vocabulary) -> Translation:
    root = tag_syntax.parse(tag)
    if parts.is_supported(root):
        return _of_linked(tags.for_tag(root, style, limits, vocabulary))
    return _tag_for_xgrammar(root, style, limits)


def _of_linked(linked: schemas.Linked) -> Translation:
    return Translation(linked.program, linked.dropped, linked.changes, linked.cautions)


def _tag_for_xgrammar(root: tag_syntax.Format, tag_style: JsonStyle, limits: Limits) -> Translation:
    """Rewrite the tag's schemas through our compiler: xgrammar skips what it does not know."""
    dropped: list[Problem] = []
    refused: list[Problem] = []
    changes: set[Change] = set()
    for part in root.walk():
        if part.kind == "any_text" and "pattern" in part.fields:
            reason = "cannot be enforced in a tag that needs xgrammar."
            refused.append(Problem("unsupported", reason, part.pointer, "pattern"))
        if part.kind != "json_schema":
            continue
        given = part.fields["json_schema"]
        style = schemas.style_for(given, parts.style_of(part, tag_style))
        with parts.located(part, part.schema_field):
            plan = schemas.plan_for(given, style, limits)
            exported, lost = export.for_xgrammar(plan)

        beyond_xgrammar = _located_in(part, schemas.named(given, lost))
        if style.whitespace_pattern is not None or style.max_whitespace == 0:
            reason = "cannot have its white space ruled out or patterned in this kind of tag."
            beyond_xgrammar.append(Problem("unsupported", reason, part.pointer, "json_schema"))
        if not (style.relax or style.is_best_effort):
            refused += beyond_xgrammar
        dropped += _located_in(part, plan.dropped)
        dropped += beyond_xgrammar
        changes |= plan.changes

        # These are the fields within `root.fields`, which is written out below.
        part.fields.update(
            json_schema=exported, any_order=False, max_whitespace_cnt=max(style.max_whitespace, 1)
        )
    if refused:
        raise RefusalError(*schemas.deduplicated(refused))
    text = json.dumps({"type": "structural_tag", "format": root.fields})
    source = Source("xgrammar", "tag", text)
    return Translation(source, schemas.deduplicated(dropped), frozenset(changes))


def _located_in(part: tag_syntax.Format, problems: tuple[Problem, ...]) -> list[Problem]:
    return [parts.within(part, part.schema_field, problem) for problem in problems]


def _parse_json(text: str, limits: Limits) -> Json:
    """Parse the text, but measure its depth first, since the parser recurses."""
    depth = 0
    for bracket in _BRACKET.findall(_JSON_STRING.sub("", text)):
        depth += 1 if bracket in "[{" else -1
        if depth > limits.max_nesting:
            raise _too_deep(limits)
    try:
        return json.loads(text)
    except ValueError as error:
        raise refusal("invalid", f"is not valid JSON: {error}.") from None


def _needs_table(option: str) -> RefusalError:
    reason = (
        f'"{option}" does not work with the grammars and structural tags that only llguidance or '
        "xgrammar reads. Set it to false for this request."
    )
    return refusal("unsupported", reason)


def _too_deep(limits: Limits) -> RefusalError:
    return over_limit("is nested too deeply", "max_nesting", limits.max_nesting)
