"""Reads a schema of draft 4 to 2020-12 into a term."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from functools import partial
from typing import Any

from vllm_structured_plugin.constraint import Change, JsonStyle
from vllm_structured_plugin.errors import Problem, RefusalError, over_limit, refusal
from vllm_structured_plugin.meter import spend
from vllm_structured_plugin.schema import intent, slips, unevaluated
from vllm_structured_plugin.schema.assertions import Assertions, constants
from vllm_structured_plugin.schema.document import Document, Place
from vllm_structured_plugin.schema.keywords import DEPENDENCIES, FORMS, REFERENCES
from vllm_structured_plugin.schema.terms import (
    ANYTHING,
    NOTHING,
    UNKNOWN,
    Deferred,
    Null,
    Object,
    Origin,
    Rule,
    Term,
    all_of,
    any_of,
    if_same_type,
    negate,
    one_of_shapes,
)
from vllm_structured_plugin.schema.unevaluated import Branch, Choice

_APPLICATORS = (*REFERENCES, *DEPENDENCIES, "allOf", "anyOf", "oneOf", "if")
_UNEVALUATED = ("unevaluatedProperties", "unevaluatedItems")
_COMBINED = frozenset(
    (*_APPLICATORS, *_UNEVALUATED, "not", "const", "enum", "patternProperties", "propertyNames")
)
_NEGATING = ("not", "if")
# Without one of these, it is no longer known which keys or items the author expects.
_NAMING = frozenset(
    (*REFERENCES, *DEPENDENCIES, *_UNEVALUATED, "allOf", "anyOf", "if", "then", "else")
) | {"additionalProperties", "propertyNames", "items", "additionalItems"}


class Reader:
    def __init__(
        self,
        document: Document,
        problems: dict[Origin, Problem],
        style: JsonStyle,
        max_choices: int,
        *,
        narrows: bool = True,
    ) -> None:
        """Keywords that have a problem are skipped, and malformed ones are added to them."""
        self._document = document
        self._problems = problems
        self._style = style
        self._max_choices = max_choices
        self._terms: dict[Hashable, Term] = {}
        self._narrows = narrows and (style.intended or style.closed_objects)
        self.changes: set[Change] = set()
        # A condition tests a value and does not describe it, so it has no intent.
        self._conditions = self
        if self._narrows:
            self._conditions = Reader(document, problems, style, max_choices, narrows=False)
            self._conditions.changes = self.changes

    def term(self, place: Place) -> Term:
        if isinstance(place.schema, bool):
            return ANYTHING if place.schema else NOTHING
        if not isinstance(place.schema, dict):
            raise refusal("invalid", "must lead to a schema: an object, true or false.")
        if FORMS.keys().isdisjoint(place.schema):
            return ANYTHING
        identity = self._document.identity(place)
        if identity not in self._terms:
            self._terms[identity] = Deferred(partial(self._read, place))
        return self._terms[identity]

    def assertions(self, place: Place) -> Assertions:
        node, keywords = id(place.schema), {}
        schema = place.schema if isinstance(place.schema, dict) else {}
        if self._style.intended:
            schema = self._mended(schema)
        ignores_siblings = place.is_old_draft and "$ref" in schema  # up to draft 7
        for keyword in ("$ref",) if ignores_siblings else schema:
            if keyword not in FORMS:
                continue
            origin, (is_well_formed, wanted) = Origin(node, keyword), FORMS[keyword]
            if not is_well_formed(schema[keyword]):
                self._problems[origin] = Problem("invalid", f"must be {wanted}.")
            elif place.is_old_draft and _loosens_old_drafts(keyword, schema):
                reason = (
                    'is from a later draft than "$schema" names. Name draft 2020-12, or remove it.'
                )
                self._problems[origin] = Problem("invalid", reason)
            elif keyword in REFERENCES and (problem := self._broken_reference(place, keyword)):
                self._problems[origin] = problem
            elif origin not in self._problems:
                keywords[keyword] = schema[keyword]
            elif keyword == "oneOf" and Origin(node, "anyOf") not in self._problems:
                keywords.setdefault("anyOf", schema[keyword])  # the most of it that can be kept
        if self._problems:
            self._widen_around_problems(node, schema, keywords)
        testing = _NEGATING if self._style.closed_objects else (*_NEGATING, "contains")
        conditions = {id(keywords[name]) for name in testing if name in keywords}

        def read(subschema: object) -> Term:
            reader = self._conditions if id(subschema) in conditions else self
            return reader.term(self._document.child(place, subschema))

        is_partial = any(Origin(node, name) in self._problems for name in _NAMING & schema.keys())
        return Assertions(node, keywords, read, is_partial=is_partial)

    def choices(self, place: Place, own: Assertions) -> Iterator[Choice]:
        """What the subschemas that apply to this same instance ask of it."""
        for keyword in own.keywords:
            if keyword in _APPLICATORS:
                yield from self._choices(place, own, keyword)

    def _broken_reference(self, place: Place, keyword: str) -> Problem | None:
        """Found here and not in the algebra, where each would cost another attempt."""
        try:
            self._document.follow(place, keyword)
        except RefusalError as error:
            return error.problems[0]
        return None

    def _tested_keys(self, condition: Place) -> tuple[str, ...]:
        names: list[str] = []
        places, seen = [condition], {id(condition.schema)}
        for place in places:
            own = self._conditions.assertions(place)
            names += [*own.keywords.get("properties", ()), *own.keywords.get("required", ())]
            branches = (
                b for choice in self._conditions.choices(place, own) for b in choice.branches
            )
            for inner in (inner for branch in branches for inner in branch.places):
                if id(inner.schema) not in seen:
                    seen.add(id(inner.schema))
                    places.append(inner)
        return tuple(names)

    def _mended(self, schema: dict[str, object]) -> dict[str, object]:
        mended = slips.mended(schema, partial(self._document.is_property, id(schema)))
        if mended != schema:
            self.changes.add(Change.SLIP)
        return mended

    def _widen_around_problems(
        self, node: int, schema: dict[str, object], keywords: dict[str, object]
    ) -> None:
        """Some keywords apply to what another leaves over, which grows when that one is dropped."""

        def is_dropped(keyword: str) -> bool:
            return Origin(node, keyword) in self._problems

        if is_dropped("patternProperties"):
            keywords["additionalProperties"] = True  # any key might have matched
        if is_dropped("prefixItems"):
            keywords.pop("items", None)
        if is_dropped("properties"):
            properties = schema.get("properties")
            if isinstance(properties, dict):  # keep the properties that do have a schema
                keywords["properties"] = {
                    name: value if isinstance(value, dict | bool) else True
                    for name, value in properties.items()
                }
            else:
                keywords["additionalProperties"] = True

    def _read(self, place: Place) -> Term:
        own = self.assertions(place)
        shapes = one_of_shapes(*own.shapes())
        # Terms keep the order of their keywords, since that is the order of the keys.
        parts = [] if "properties" in own.keywords else [shapes]
        for keyword in own.keywords:
            if keyword == "properties":
                parts.append(shapes)
            elif keyword in _COMBINED:
                read = partial(self._keyword, place, own, keyword)
                parts.append(Deferred(read, Origin(own.node, keyword)))
        if any(Origin(own.node, keyword) in self._problems for keyword in place.schema):
            parts.append(UNKNOWN)
        term = all_of(parts)
        if self._style.intended and place.schema.get("nullable") is True:
            self.changes.add(Change.NULLABLE)
            null = one_of_shapes(Null())
            term = any_of((term, intent.typed(null) if self._narrows else null))
        if not self._narrows:
            return term
        ignored = place.schema.get("properties")
        if "properties" not in own.keywords and isinstance(ignored, dict):  # beside an old `$ref`
            term = intent.listing(term, tuple(ignored))
        discriminator = place.schema.get("discriminator")
        is_root = place.schema is self._document.root.schema
        return intent.attach(term, own, self._style, discriminator, is_root=is_root)

    def _keyword(self, place: Place, own: Assertions, keyword: str) -> Term:
        value = own.keywords[keyword]
        if keyword in _APPLICATORS:
            return all_of(choice.term for choice in self._choices(place, own, keyword))
        if keyword in _UNEVALUATED:
            return unevaluated.term(self, place, keyword)
        if keyword == "not":
            return negate(own.read(value))
        if keyword == "propertyNames":
            return if_same_type(Object(rules=(Rule(negate(own.read(value)), NOTHING),)))
        if keyword == "patternProperties":
            rules = map(Rule, own.key_patterns(), map(own.read, value.values()))
            return if_same_type(Object(rules=tuple(rules)))
        if keyword == "enum" and len(value) > self._max_choices:
            raise over_limit(f"lists {len(value):,} values", "max_choices", self._max_choices)
        return constants(value if keyword == "enum" else [value])

    def _choices(self, place: Place, own: Assertions, keyword: str) -> Iterator[Choice]:
        def branch(*schemas: Any, condition: Term = ANYTHING) -> Branch:
            places = tuple(self._document.child(place, schema) for schema in schemas)
            return Branch(all_of((*map(self.term, places), condition)), places)

        value = own.keywords[keyword]
        if keyword in REFERENCES:
            target = self._document.follow(place, keyword)
            yield Choice([Branch(self.term(target), (target,))])
        elif keyword == "allOf":
            yield Choice([branch(*value)])
        elif keyword == "anyOf":
            yield Choice([branch(schema) for schema in value], overlapping=True)
        elif keyword == "oneOf":
            spend(len(value) ** 2 // 2)  # each branch rules out every other
            others = [negate(own.read(schema)) for schema in value]
            yield Choice(
                [
                    branch(schema, condition=all_of(others[:index] + others[index + 1 :]))
                    for index, schema in enumerate(value)
                ]
            )
        elif keyword == "if":
            test, holds = self._document.child(place, value), own.read(value)
            then = branch(own.keywords.get("then", True))
            fails = negate(holds)
            if self._narrows:  # the keys that it tests may also come where it fails
                fails = intent.listing(fails, self._tested_keys(test))
            otherwise = branch(own.keywords.get("else", True), condition=fails)
            yield Choice([Branch(all_of((holds, then.term)), (test, *then.places)), otherwise])
        else:
            for name, needs in value.items():
                absent = Branch(if_same_type(Object(fields=((name, NOTHING),))), ())
                names = (name, *needs) if isinstance(needs, list) else (name,)
                present = one_of_shapes(Object(required=names))
                schemas = () if isinstance(needs, list) else (needs,)
                yield Choice([absent, branch(*schemas, condition=present)])


def _loosens_old_drafts(keyword: str, schema: dict[str, Any]) -> bool:
    """Honouring a newer keyword usually only narrows a schema. These two would widen it."""
    if keyword == "prefixItems":
        return schema.get("items", True) not in (True, {})
    return keyword == "minContains" and not schema[keyword] and "contains" in schema
