"""Find some different values of a term, to show that it has enough for a set or a map.

Each is a JSON text, and equal values have the same. A list is shorter than was asked for if the
term has no more values, or none that are easy to find.
"""

from __future__ import annotations

import heapq
import itertools
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from fractions import Fraction

from vllm_structured_plugin.common.meter import spend
from vllm_structured_plugin.compiler.regex import charset
from vllm_structured_plugin.compiler.regex.charset import CharSet
from vllm_structured_plugin.compiler.regex.graph import START, Graph, Label
from vllm_structured_plugin.compiler.schema.algebra import numbers, strings
from vllm_structured_plugin.compiler.schema.lexical import numerals
from vllm_structured_plugin.compiler.schema.plan import forms
from vllm_structured_plugin.compiler.schema.plan.forms import Form
from vllm_structured_plugin.compiler.schema.terms import Number, String, Term

_SHORT_IN_JSON = charset.subtract(((0x20, 0x7E),), charset.of('"\\'))
_MAX_PLACES = 15  # after the point
as_json = json.JSONEncoder(ensure_ascii=False).encode  # `dumps` would make one for each value


def texts(shape: String, count: int) -> list[str]:
    """Return some of the shape's strings, unquoted and shortest first."""
    if strings.expression(shape) is not None:  # too large to write out, and so it has plenty
        return list(map(str, range(count)))
    language = strings.language(shape)
    paths = _paths(language.automaton, language.max_length, _characters, may_repeat=True)
    return _different(map("".join, paths), count)


def numerals_of(shape: Number, count: int) -> list[str]:
    """Return some of the shape's numerals, with those nearest to zero first."""
    return _different(map(numerals.spell, _numbers(shape, count)), count)


class Examples:
    def __init__(self, by_term: Mapping[Term, list[Form]], count: int) -> None:
        self._forms = by_term
        self._count = count
        self._known: dict[Term, list[str]] = {}

    def of(self, term: Term) -> list[str]:
        """Return some of the term's values, shortest first."""
        if term not in self._known:
            self._known[term] = []  # for a cycle to find
            each = [_different(self._of_form(form), self._count) for form in self._forms[term]]
            self._known[term] = _different(sorted(itertools.chain(*each), key=len), self._count)
        return self._known[term]

    def _of_form(self, form: Form) -> Iterable[str]:
        if isinstance(form, forms.Literals):
            return map(_canonical, form.texts)
        if isinstance(form, String):
            return map(as_json, texts(form, self._count))
        if isinstance(form, Number):
            return numerals_of(form, self._count)
        if isinstance(form, forms.SetForm):
            sizes = range(form.min_length, form.max_length + 1)
            picks = (pick for size in sizes for pick in itertools.permutations(form.texts, size))
            return map(_list, picks)
        if isinstance(form, forms.ListForm):
            return map(_list, self._item_lists(form))
        return self._objects(form)

    def _item_lists(self, form: forms.ListForm) -> Iterator[tuple[str, ...]]:
        items = form.items.restricted(self.of)
        if not form.is_set:
            return _paths(items, form.shape.max_length, self.of, may_repeat=True)
        # A set uses up an example for each of its items.
        more = Examples(self._forms, self._count + items.distances.get(START, 0))
        more._known = {term: [] for term, found in self._known.items() if not found}
        return _paths(items, form.shape.max_length, more.of, may_repeat=False)

    def _objects(self, form: forms.ObjectForm) -> Iterator[str]:
        """Yield objects with the first members that suffice, and with as many more as fit."""
        branches = [branch for condition in form.conditions for branch in condition]
        tested = {member.name for branch in branches for member in branch.members}
        named = [member for member in form.members if member.name not in tested]
        named += (member for first, *_ in form.conditions for member in first.members)
        needed = [(member.name, member.value) for member in named if member.required]
        others = [(member.name, member.value) for member in named if not member.required]
        for key, value in form.last[:1]:
            needed += ((name, value) for name in texts(key, 1))
        for key, value in form.extras:
            others += ((name, value) for name in texts(key, form.min_properties + self._count))
        others = [(name, value) for name, value in others if name not in dict(needed)]
        missing = max(form.min_properties - len(needed), 0)
        needed += others[:missing]
        room = len(others) if form.max_properties is None else form.max_properties - len(needed)

        optional = [["", *self._members(*member)] for member in others[missing:][:room]]
        certain = [self._members(*member) for member in needed]
        for members in itertools.product(*optional, *certain):
            yield "{" + ",".join(sorted(filter(None, members))) + "}"

    def _members(self, name: str, value: Term) -> list[str]:
        spend(len(self.of(value)) // 4)
        return [f"{as_json(name)}:{example}" for example in self.of(value)]


def _different(candidates: Iterable[str], count: int) -> list[str]:
    found: dict[str, None] = {}
    for candidate in candidates:
        spend(1 + len(candidate) // 64)
        found[candidate] = None
        if len(found) >= count:
            break
    return list(found)


def _list(items: Iterable[str]) -> str:
    return f"[{','.join(items)}]"


def _canonical(literal: str) -> str:
    is_number = literal[0] in "-0123456789"
    return numerals.spell(Fraction(literal)) if is_number else literal


def _characters(chars: CharSet) -> Iterator[str]:
    for part in (charset.intersect(chars, _SHORT_IN_JSON), charset.subtract(chars, _SHORT_IN_JSON)):
        for low, high in part:
            yield from map(chr, range(low, high + 1))


def _numbers(shape: Number, count: int) -> Iterator[Fraction]:
    """Yield numbers from zero outwards, with ever more decimal places if there is no step."""
    tenths = (Fraction(1, 10**places) for places in range(_MAX_PLACES))
    nearest = Fraction(0)
    if shape.low and shape.low.value > 0:
        nearest = shape.low.value
    elif shape.high and shape.high.value < 0:
        nearest = shape.high.value
    for step in [shape.step] if shape.step else tenths:
        middle = math.floor(nearest / step)
        for offset in range(8 * count):  # some may be multiples of a step that it avoids
            spend(1)
            for index in (middle + offset, middle - offset):
                if numbers.holds(shape, index * step):
                    yield index * step


def _paths(
    graph: Graph[Label],
    max_length: int | None,
    spellings: Callable[[Label], Iterable[str]],
    *,
    may_repeat: bool,
) -> Iterator[tuple[str, ...]]:
    """Yield the graph's paths, shortest first, with one of its spellings for each edge."""
    newest_first = itertools.count(step=-1)
    # Each is a path, the node that one more edge leads to, and that edge's spellings still to try.
    queue: list[tuple[int, int, tuple[str, ...], int, Iterator[str]]] = []

    def extend(path: tuple[str, ...], node: int) -> None:
        for label, target in graph.edges[node]:
            length = len(path) + 1 + graph.distances.get(target, math.inf)
            if length < math.inf and (max_length is None or length <= max_length):
                untried = iter(spellings(label))
                heapq.heappush(queue, (int(length), next(newest_first), path, target, untried))

    if graph.accepting[START]:
        yield ()
    extend((), START)
    while queue:
        *_, path, node, untried = queue[0]
        spend(1 + len(path) // 16)
        spelling = next(untried, None)
        if spelling is None:
            heapq.heappop(queue)
        elif may_repeat or spelling not in path:
            if graph.accepting[node]:
                yield (*path, spelling)
            extend((*path, spelling), node)
