"""Writes a plan back as a schema, in the part of JSON Schema that a grammar library enforces."""

from __future__ import annotations

import json
import re
from typing import Any

from vllm_structured_plugin.errors import Problem
from vllm_structured_plugin.meter import spend
from vllm_structured_plugin.schema.forms import Form, ListForm, Literals, ObjectForm, Plan, SetForm
from vllm_structured_plugin.schema.terms import ANYTHING, Number, String, Term, TextTest, tighter

_LLGUIDANCE_FORMATS = "date date-time duration email hostname ipv4 ipv6 time uri uuid".split()
_LOOKS_AROUND = re.compile(r"\(\?<?[=!]|\\[bB]")  # which llguidance's regexes cannot do


def for_xgrammar(plan: Plan) -> tuple[Any, list[Problem]]:
    """The schema, and what had to be left out of it."""
    advice = "cannot be enforced in this kind of structural tag, which only xgrammar reads."
    return _Writer(plan).document(advice)


def for_llguidance(plan: Plan, *, plain: bool = False) -> tuple[object, list[Problem]]:
    """The same. A `plain` schema has only keywords that llguidance takes with any value."""
    writer = _Writer(plan) if plain else _LlguidanceWriter(plan)
    return writer.document("cannot be enforced in this Lark grammar.")


class _Writer:
    # xgrammar would let an unnamed key repeat a named one, so objects with both are closed.
    _mixes_keys = False

    def __init__(self, plan: Plan) -> None:
        self.definitions: dict[str, Any] = {}
        self.left_out: dict[str, None] = {}
        self._plan = plan
        self._names: dict[Term, str] = {}
        self._open: set[Term] = set()

    def document(self, advice: str) -> tuple[object, list[Problem]]:
        root = self.schema(self._plan.root)
        schema = {**root, "$defs": self.definitions} if self.definitions else root or True
        return schema, [Problem("unsupported", f"{what} {advice}", "") for what in self.left_out]

    def schema(self, term: Term) -> dict[str, Any]:
        """Written in place, since some styles spell a value by its type. Only cycles are named."""
        if term is ANYTHING:
            return {}
        if term in self._open or term in self._names:
            return {"$ref": f"#/$defs/{self._names.setdefault(term, f'd{len(self._names)}')}"}
        self._open.add(term)
        options = [self._form(form) for form in self._plan.forms[term]]
        self._open.remove(term)
        written = options[0] if len(options) == 1 else {"anyOf": options}
        if term in self._names:
            self.definitions[self._names[term]] = written
        return written

    def _holds(self, condition: bool, otherwise_left_out: str) -> bool:
        if not condition:
            self.left_out[otherwise_left_out] = None
        return condition

    def _form(self, form: Form) -> dict[str, Any]:
        spend(8)
        if isinstance(form, Literals):
            return _literals([json.loads(text) for text in form.texts])
        if isinstance(form, String):
            self._holds(form == String(), '"pattern", "format", "minLength" and "maxLength"')
            return {"type": "string"}
        if isinstance(form, Number):
            plain = form.step == (1 if form.whole else None) and not form.avoided_steps
            self._holds(plain, '"multipleOf"')
            return _number(form)
        if isinstance(form, SetForm):
            self._holds(False, '"uniqueItems"')
            return _array(_literals([*map(json.loads, form.texts)]), form.shortest, form.longest)
        return self._list(form) if isinstance(form, ListForm) else self._object(form)

    def _list(self, form: ListForm) -> dict[str, Any]:
        shape = form.shape
        if not form.items.edges[0]:
            return _array({}, 0, 0)
        plain = self._holds(not shape.contains and not shape.prefix, '"contains" and "prefixItems"')
        return _array(self.schema(shape.rest) if plain else {}, shape.shortest, shape.longest)

    def _object(self, form: ObjectForm) -> dict[str, Any]:
        self._holds(not (form.last or form.fewest) and form.most is None, "Counts of properties")
        extras = form.extras if self._mixes_keys or not form.members else ()
        plain = self._holds(
            all(_is_any_other(extra.key, form) for extra in extras), "Patterns for keys"
        )
        unnamed = self.schema(extras[0].value) if extras and plain else {}
        return {
            "type": "object",
            "properties": {member.name: self.schema(member.value) for member in form.members},
            "required": [member.name for member in form.members if member.required],
            "additionalProperties": unnamed or bool(extras),
        }


class _LlguidanceWriter(_Writer):
    """Adds lengths, formats, patterns, multiples and tuples."""

    _mixes_keys = True

    def _form(self, form: Form) -> dict[str, object]:
        if isinstance(form, String):
            return self._string(form)
        if isinstance(form, Number) and form.step is not None and not form.avoided_steps:
            step = int(form.step) if form.step.denominator == 1 else float(form.step)
            return {**_number(form), "multipleOf": step}
        if isinstance(form, ListForm) and form.shape.prefix and self._is_plain_tuple(form):
            shape = form.shape
            has_rest = bool(self._plan.forms.get(shape.rest))
            longest = shape.longest if has_rest else tighter(shape.longest, len(shape.prefix))
            array = _array(self.schema(shape.rest) if has_rest else {}, shape.shortest, longest)
            return {**array, "prefixItems": [self.schema(item) for item in shape.prefix]}
        return super()._form(form)

    def _is_plain_tuple(self, form: ListForm) -> bool:
        return not form.shape.contains and all(map(self._plan.forms.get, form.shape.prefix))

    def _string(self, shape: String) -> dict[str, object]:
        written: dict[str, object] = {"type": "string", "minLength": shape.shortest}
        if shape.longest is not None:
            written["maxLength"] = shape.longest
        if tests := [{test.kind: test.argument} for test in shape.tests if self._takes(test)]:
            written["allOf"] = tests
        return written

    def _takes(self, test: TextTest) -> bool:
        if not test.wanted or test.kind == "among":
            return self._holds(False, "A string that is ruled out")
        if test.kind == "format":
            return self._holds(test.argument in _LLGUIDANCE_FORMATS, f'Format "{test.argument}"')
        return self._holds(not _LOOKS_AROUND.search(test.argument), "A pattern that looks around")


def _is_any_other(key: String, form: ObjectForm) -> bool:
    """Whether the shape holds every key but those of the members."""
    names = tuple(member.name for member in form.members)
    return key == String(tests=(TextTest("among", names, wanted=False),) if names else ())


def _array(items: dict[str, Any], shortest: int, longest: int | None) -> dict[str, Any]:
    bound = {} if longest is None else {"maxItems": longest}
    return {"type": "array", "items": items, "minItems": shortest, **bound}


def _literals(values: list[Any]) -> dict[str, Any]:
    if values == [None]:
        return {"type": "null"}
    if len(values) == 2 and all(isinstance(value, bool) for value in values):
        return {"type": "boolean"}
    is_text = all(isinstance(value, str) for value in values)
    return {"type": "string", "enum": values} if is_text else {"enum": values}


def _number(shape: Number) -> dict[str, Any]:
    written: dict[str, Any] = {"type": "integer" if shape.whole else "number"}
    for bound, name in ((shape.low, "Minimum"), (shape.high, "Maximum")):
        if bound:
            value = int(bound.value) if bound.value.denominator == 1 else float(bound.value)
            written[f"exclusive{name}" if bound.exclusive else name.lower()] = value
    return written
