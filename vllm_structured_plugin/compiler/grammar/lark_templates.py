"""Expand Lark's templates, such as `list{item, ","}`, into one rule for each use."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from vllm_structured_plugin.common.errors import RefusalError, excerpt, refusal
from vllm_structured_plugin.common.meter import spend
from vllm_structured_plugin.compiler.grammar import tree
from vllm_structured_plugin.compiler.grammar.tree import Expression, Items, Reference

_UNITS_PER_RULE = 50  # so that a template that uses itself on ever new arguments is soon refused


class _Use(NamedTuple):
    template: str
    arguments: tuple[str, ...]  # each is the name of a rule, a terminal, a parameter or another use
    line: int


class Templates:
    def __init__(self) -> None:
        self.bodies: dict[str, Expression] = {}
        self.parameters: dict[str, tuple[str, ...]] = {}
        self._uses: dict[str, _Use] = {}
        self._instances: dict[tuple[str, ...], str] = {}  # by a template's name and its arguments
        self._unwritten: list[tuple[str, ...]] = []

    def use(self, template: str, arguments: Sequence[str], line: int) -> Reference:
        """Return a placeholder, since the template may be defined later."""
        name = f"{{{len(self._uses)}}}"
        self._uses[name] = _Use(template, tuple(arguments), line)
        return Reference(name)

    def expanded(self, given: Mapping[str, Expression]) -> dict[str, Expression]:
        if not self._uses:
            return dict(given)
        rules = {name: self._filled(body, {}) for name, body in given.items()}
        while self._unwritten:
            template, *arguments = key = self._unwritten.pop()
            values = dict(zip(self.parameters[template], arguments, strict=True))
            rules[self._instances[key]] = self._filled(self.bodies[template], values)
        return rules

    def _filled(self, body: Expression, values: Mapping[str, str]) -> Expression:
        return tree.joined(tree.replacing(body, partial(self._leaf, values)))

    def _leaf(self, values: Mapping[str, str], leaf: Expression) -> Items:
        assert isinstance(leaf, Reference), "a rule's terminals have names"
        return (Reference(self._resolved(leaf.name, values)),)

    def _resolved(self, name: str, values: Mapping[str, str]) -> str:
        use = self._uses.get(name)
        if use is None:
            return values.get(name, name)
        if use.template not in self.bodies:
            raise _misuse(use, "is no template")
        if len(use.arguments) != len(self.parameters[use.template]):
            raise _misuse(use, "has another number of parameters")
        key = (use.template, *(self._resolved(argument, values) for argument in use.arguments))
        if key not in self._instances:
            spend(_UNITS_PER_RULE)
            self._instances[key] = f"{use.template}{{{len(self._instances)}}}"
            self._unwritten.append(key)
        return self._instances[key]


def _misuse(use: _Use, reason: str) -> RefusalError:
    name = excerpt(use.template)
    return refusal("invalid", f"is not valid Lark at line {use.line}: {name!r} {reason}.")
