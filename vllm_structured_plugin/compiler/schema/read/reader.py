"""Read a schema of draft 4 to 2020-12 into a term.

Reading is lazy. Each schema location has one `Deferred` term, which is read when the algebra first
needs it. So a `$ref` that leads back is a cycle among terms.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

from vllm_structured_plugin.common.constraint import Change, JsonStyle
from vllm_structured_plugin.common.errors import RefusalError, over_limit, refusal
from vllm_structured_plugin.common.json_types import Json
from vllm_structured_plugin.common.meter import spend
from vllm_structured_plugin.compiler.schema import intent, keywords, logic, terms
from vllm_structured_plugin.compiler.schema.diagnostics.blame import Origin, Problems
from vllm_structured_plugin.compiler.schema.read import (
    assertions,
    draft_differences,
    repairs,
    screening,
    unevaluated,
)
from vllm_structured_plugin.compiler.schema.read.document import Document, Location
from vllm_structured_plugin.compiler.schema.read.subschema import Branch, Choice, Subschema
from vllm_structured_plugin.compiler.schema.terms import ANYTHING, NOTHING, Term

# These apply other schemas to the same value. `_choices_of` reads them.
_APPLICATORS = frozenset(
    (*keywords.REFERENCES, *keywords.DEPENDENCIES, "allOf", "anyOf", "oneOf", "if")
)
# These get a term of their own from `_read_keyword`. `assertions` reads the rest into shapes.
_WITH_OWN_TERM = _APPLICATORS.union(
    keywords.UNEVALUATED, ("not", "const", "enum", "patternProperties", "propertyNames")
)
_NOT_ANNOTATIONS = frozenset((*keywords.KEYWORDS, "nullable"))
_REMARKS = {"$comment", "default", "description", "examples", "markdownDescription", "title"}
_INTENDED_SCALARS = {name: intent.typed(term) for name, term in assertions.SCALARS.items()}


class Reader:
    def __init__(
        self,
        document: Document,
        problems: Problems,
        style: JsonStyle,
        max_choices: int,
        *,
        reads_conditions: bool = False,
    ) -> None:
        """The reader skips the keywords in `problems`, and adds malformed ones to them."""
        self._document = document
        self._problems = problems
        self._style = style
        self._max_choices = max_choices
        self._terms: dict[Hashable, Term] = {}
        self._one_ofs: dict[Hashable, Choice] = {}
        self.changes: set[Change] = set()

        # A condition tests a value and does not describe it, so it has no intent. One location can
        # serve as both, so conditions have their own reader and terms.
        self._adds_intent = (style.intended or style.closed_objects) and not reads_conditions
        self._condition_keywords = ["not", "if"]
        if not style.closed_objects:  # vLLM's flag closes the objects under `contains` too
            self._condition_keywords.append("contains")
        self._condition_reader = self
        if self._adds_intent:
            self._condition_reader = Reader(
                document, problems, style, max_choices, reads_conditions=True
            )
            self._condition_reader.changes = self.changes

    def term(self, location: Location) -> Term:
        if isinstance(location.schema, bool):
            return ANYTHING if location.schema else NOTHING
        if not isinstance(location.schema, dict):
            raise refusal("invalid", "must lead to a schema: an object, true or false.")
        present = _NOT_ANNOTATIONS.intersection(location.schema)
        if keywords.KEYWORDS.keys().isdisjoint(present):
            return ANYTHING
        if len(present) == 1 and (plain := self._plain_scalar(location)):
            return plain
        identity = self._identity(location)
        if identity not in self._terms:
            self._terms[identity] = terms.Deferred(partial(self._read, location))
        return self._terms[identity]

    def subschema(self, location: Location) -> Subschema:
        written = location.schema if isinstance(location.schema, dict) else {}
        if self._style.intended:
            repaired = repairs.repaired(
                written, lambda: self._document.pointers.is_property(location.node)
            )
            if repaired != written:
                self.changes.add(Change.REPAIR)
            written = repaired
        screened, targets, is_partial = screening.screen(
            self._document, location, written, self._problems
        )
        conditions = {id(screened[name]) for name in self._condition_keywords if name in screened}

        def read(child: Json) -> Term:
            reader = self._condition_reader if id(child) in conditions else self
            return reader.term(self._document.child(location, child))

        return Subschema(location, screened, targets, is_partial, read)

    def choices(self, schema: Subschema) -> Iterator[Choice]:
        """Yield the choices of the applicators, which apply other schemas to the same value."""
        for keyword in schema.keywords:
            if keyword in _APPLICATORS:
                yield from self._choices_of(schema, keyword)

    def _identity(self, location: Location) -> Hashable:
        """All plain references to one schema are one term, which is then compiled only once."""
        schema = location.schema
        is_plain = schema.keys() - _REMARKS == {"$ref"} and isinstance(schema["$ref"], str)
        if is_plain and Origin(location.node, "$ref") not in self._problems:
            with suppress(RefusalError):  # screening will report it
                return "$ref", self._document.identity(self._document.follow(location, "$ref"))
        return self._document.identity(location)

    def _plain_scalar(self, location: Location) -> Term | None:
        """Return a shared term if the subschema only names a scalar type, as most do."""
        name = location.schema.get("type")
        if not isinstance(name, str) or Origin(location.node, "type") in self._problems:
            return None
        is_intended = self._adds_intent and self._style.intended
        return (_INTENDED_SCALARS if is_intended else assertions.SCALARS).get(name)

    def _read(self, location: Location) -> Term:
        schema = self.subschema(location)
        term = self._all_keywords(schema)
        foreign = draft_differences.of_other_drafts(
            location, schema.keywords, intended=self._style.intended
        )
        if foreign or draft_differences.tests_text(schema.keywords):
            over = terms.Deferred(partial(self._over_approximation, schema, foreign))
            term = terms.Approximation(under=term, over=over)
        if self._style.intended and location.schema.get("nullable") is True:
            self.changes.add(Change.NULLABLE)
            null = logic.one_of_shapes(terms.Null())
            term = logic.any_of((term, intent.typed(null) if self._adds_intent else null))
        if not self._adds_intent:
            return term
        is_root = location.node == self._document.root.node
        return intent.attach(term, schema, self._style, is_root=is_root)

    def _over_approximation(self, schema: Subschema, foreign: set[str]) -> Term:
        """Return what a validator may accept, whether or not it knows the foreign keywords."""
        knowing = self._all_keywords(replace(schema, over_approximates=True))
        if not foreign:
            return knowing
        own = {name: value for name, value in schema.keywords.items() if name not in foreign}
        return logic.any_of(
            (knowing, self._all_keywords(replace(schema, keywords=own, over_approximates=True)))
        )

    def _all_keywords(self, schema: Subschema) -> Term:
        """Intersect the keywords' terms, in an order that decides that of an object's keys."""
        node = schema.location.node
        shapes = ANYTHING
        if not _WITH_OWN_TERM.issuperset(schema.keywords):
            shapes = logic.one_of_shapes(*assertions.shapes(schema))
        parts = [] if "properties" in schema.keywords or shapes is ANYTHING else [shapes]
        for keyword in schema.keywords:
            if keyword == "properties":
                parts.append(shapes)
            elif keyword in _WITH_OWN_TERM:
                read = partial(self._read_keyword, schema, keyword)
                parts.append(terms.Deferred(read, Origin(node, keyword)))
        written = schema.location.schema
        if self._problems and any(Origin(node, keyword) in self._problems for keyword in written):
            parts.append(terms.UNKNOWN)
        return parts[0] if len(parts) == 1 else logic.all_of(parts)

    def _read_keyword(self, schema: Subschema, keyword: str) -> Term:
        value = schema.keywords[keyword]
        if keyword in _APPLICATORS:
            return logic.all_of(choice.term for choice in self._choices_of(schema, keyword))
        if keyword in keywords.UNEVALUATED:
            return unevaluated.term(self, schema.location, keyword)
        if keyword == "not":
            return logic.negate(schema.read(value))
        if keyword == "propertyNames":
            no_other_keys = terms.Rule(keys=logic.negate(schema.read(value)), value=NOTHING)
            return logic.if_same_type(terms.Object(rules=(no_other_keys,)))
        if keyword == "patternProperties":
            children = schema.by_pattern().values()
            rules = map(terms.Rule, schema.key_patterns(), map(schema.read, children))
            return logic.if_same_type(terms.Object(rules=tuple(rules)))
        if keyword == "const":
            return assertions.constants([value])
        assert keyword == "enum"
        if len(value) > self._max_choices:
            raise over_limit(f"lists {len(value):,} values", "max_choices", self._max_choices)
        return assertions.constants(value)

    def _choices_of(self, schema: Subschema, keyword: str) -> Iterator[Choice]:
        value = schema.keywords[keyword]
        if keyword in keywords.REFERENCES:
            target = schema.targets[keyword]
            yield Choice([Branch(self.term(target), (target,))])
        elif keyword == "allOf":
            yield Choice([self._branch(schema, value)])
        elif keyword == "anyOf":
            yield Choice([self._branch(schema, [child]) for child in value], may_overlap=True)
        elif keyword == "oneOf":
            # `unevaluated` asks again, and the algebra must see that the branches are the same.
            identity = self._document.identity(schema.location)
            if identity not in self._one_ofs:
                self._one_ofs[identity] = self._one_of(schema, value)
            yield self._one_ofs[identity]
        elif keyword == "if":
            yield self._if_then_else(schema, value)
        else:
            assert keyword in keywords.DEPENDENCIES
            for name, needs in value.items():
                yield self._dependency(schema, name, needs)

    def _branch(
        self, schema: Subschema, children: list[Json], condition: Term = ANYTHING
    ) -> Branch:
        """Return a branch in which all of the children hold, and the condition too."""
        locations = tuple(self._document.child(schema.location, child) for child in children)
        return Branch(logic.all_of((*map(self.term, locations), condition)), locations)

    def _one_of(self, schema: Subschema, children: list[Json]) -> Choice:
        if len(children) == 1:
            return Choice([self._branch(schema, children)])
        spend(len(children))
        parent = self.term(schema.location) if self._adds_intent and self._style.intended else None
        every = terms.Branches(tuple(map(schema.read, children)), parent)
        return Choice(
            [
                self._branch(schema, [child], terms.Not(terms.AnyOther(every, own=index)))
                for index, child in enumerate(children)
            ]
        )

    def _if_then_else(self, schema: Subschema, condition: Json) -> Choice:
        location = self._document.child(schema.location, condition)
        holds = schema.read(condition)
        then = self._branch(schema, [schema.keywords.get("then", True)])
        fails = logic.negate(holds)
        if self._adds_intent:  # the keys that it tests may also come where it fails
            fails = intent.listing(fails, self._condition_reader._tested_keys(location))
        otherwise = self._branch(schema, [schema.keywords.get("else", True)], fails)
        if_holds = Branch(logic.all_of((holds, then.term)), (location, *then.locations))
        return Choice([if_holds, otherwise])

    def _dependency(self, schema: Subschema, name: str, needs: Json) -> Choice:
        """Either the key is absent, or it comes with what it needs: other keys, or a schema."""
        absent = Branch(logic.if_same_type(terms.Object(fields=(terms.Field(name, NOTHING),))), ())
        if isinstance(needs, list):
            present = self._branch(
                schema, [], logic.one_of_shapes(terms.Object(required=(name, *needs)))
            )
        else:
            present = self._branch(
                schema, [needs], logic.one_of_shapes(terms.Object(required=(name,)))
            )
        return Choice([absent, present])

    def _tested_keys(self, condition: Location) -> tuple[str, ...]:
        """Return the keys that a condition names, also through `$ref`, `allOf` and the like."""
        names: list[str] = []
        queue = [condition]
        seen = {condition.node}
        for location in queue:
            schema = self.subschema(location)
            names.extend(schema.keywords.get("properties", ()))
            names.extend(schema.keywords.get("required", ()))
            for choice in self.choices(schema):
                for inner in choice.locations:
                    if inner.node not in seen:
                        seen.add(inner.node)
                        queue.append(inner)
        return tuple(names)
