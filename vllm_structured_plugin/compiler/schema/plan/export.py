"""Write a plan back as a schema, in the part of JSON Schema that xgrammar enforces.

It is given this, and not the client's schema, so that nothing is skipped in silence: what
it cannot enforce is left out here, and reported.
"""

from __future__ import annotations

import json
from fractions import Fraction
from typing import TypeAlias

from vllm_structured_plugin.common.errors import Problem
from vllm_structured_plugin.common.json_types import Json, JsonObject
from vllm_structured_plugin.common.meter import spend
from vllm_structured_plugin.compiler.regex.graph import START
from vllm_structured_plugin.compiler.schema import terms
from vllm_structured_plugin.compiler.schema.algebra import strings
from vllm_structured_plugin.compiler.schema.plan import forms
from vllm_structured_plugin.compiler.schema.plan.forms import Form, Plan
from vllm_structured_plugin.compiler.schema.terms import ANYTHING, Term

_ADVICE = "cannot be enforced in this kind of structural tag, which only xgrammar reads."

Exported: TypeAlias = tuple[JsonObject | bool, list[Problem]]  # the schema, and what it leaves out


def for_xgrammar(plan: Plan) -> Exported:
    return _Writer(plan).document()


class _Writer:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._definitions: JsonObject = {}
        self._left_out: list[str] = []
        self._names: dict[Term, str] = {}  # under "$defs"
        self._in_progress: set[Term] = set()

    def document(self) -> Exported:
        root = self._schema(self._plan.root)
        if self._definitions:
            root = {**root, "$defs": self._definitions}
        distinct = dict.fromkeys(self._left_out)
        left_out = [Problem("unsupported", f"{what} {_ADVICE}", "") for what in distinct]
        return root or True, left_out

    def _schema(self, term: Term) -> JsonObject:
        """Write the term inline, since some styles spell a value by its type. Name only cycles."""
        if term is ANYTHING:
            return {}
        if term in self._in_progress or term in self._names:
            name = self._names.setdefault(term, f"d{len(self._names)}")
            return {"$ref": f"#/$defs/{name}"}
        self._in_progress.add(term)
        options = [self._form(form) for form in self._plan.forms[term]]
        self._in_progress.remove(term)
        written = options[0] if len(options) == 1 else {"anyOf": options}
        if term in self._names:
            self._definitions[self._names[term]] = written
        return written

    def _form(self, form: Form) -> JsonObject:
        spend(8)
        if isinstance(form, forms.SetForm) or (isinstance(form, forms.ListForm) and form.is_set):
            self._left_out.append('"uniqueItems"')
        if isinstance(form, forms.Literals):
            return _literals(form.texts)
        if isinstance(form, terms.String):
            if form != terms.String():
                self._left_out.append('"pattern", "format", "minLength" and "maxLength"')
            return {"type": "string"}
        if isinstance(form, terms.Number):
            step_of_its_type = 1 if form.is_integer else None
            if form.step != step_of_its_type or form.avoided_steps:
                self._left_out.append('"multipleOf"')
            return _number(form)
        if isinstance(form, forms.SetForm):
            return _array(_literals(form.texts), form.min_length, form.max_length)
        if isinstance(form, forms.ListForm):
            return self._list(form)
        return self._object(form)

    def _list(self, form: forms.ListForm) -> JsonObject:
        shape = form.shape
        if not form.items.edges[START]:
            return _array({}, min_length=0, max_length=0)
        if shape.contains or shape.prefix:
            self._left_out.append('"contains" and "prefixItems"')
            return _array({}, shape.min_length, shape.max_length)
        return _array(self._schema(shape.rest), shape.min_length, shape.max_length)

    def _object(self, form: forms.ObjectForm) -> JsonObject:
        if form.last or form.min_properties or form.max_properties is not None:
            self._left_out.append("Counts of properties")
        if form.conditions:
            self._left_out.append("Conditions")
        additional = self._additional_properties(form)
        return {
            "type": "object",
            "properties": {member.name: self._schema(member.value) for member in form.members},
            "required": [member.name for member in form.members if member.required],
            "additionalProperties": additional,
        }

    def _additional_properties(self, form: forms.ObjectForm) -> JsonObject | bool:
        # xgrammar would let an unnamed key repeat a named one, so objects with both are closed.
        if not form.extras or form.members:
            return False
        any_other_key = strings.other_than(())
        if any(extra.key != any_other_key for extra in form.extras):
            self._left_out.append("Patterns for keys")
            return True
        return self._schema(form.extras[0].value) or True


def _array(items: JsonObject, min_length: int, max_length: int | None) -> JsonObject:
    written: JsonObject = {"type": "array", "items": items, "minItems": min_length}
    if max_length is not None:
        written["maxItems"] = max_length
    return written


def _literals(texts: tuple[str, ...]) -> JsonObject:
    values: list[Json] = [json.loads(text) for text in texts]
    if values == [None]:
        return {"type": "null"}
    if len(values) == 2 and all(isinstance(value, bool) for value in values):
        return {"type": "boolean"}
    if all(isinstance(value, str) for value in values):
        return {"type": "string", "enum": values}
    return {"enum": values}


def _number(shape: terms.Number) -> JsonObject:
    written: JsonObject = {"type": "integer" if shape.is_integer else "number"}
    if low := shape.low:
        written["exclusiveMinimum" if low.exclusive else "minimum"] = _as_json(low.value)
    if high := shape.high:
        written["exclusiveMaximum" if high.exclusive else "maximum"] = _as_json(high.value)
    return written


def _as_json(value: Fraction) -> int | float:
    return int(value) if value.denominator == 1 else float(value)
