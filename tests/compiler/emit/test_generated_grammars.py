"""Well-formed GBNF grammars allow just the texts that can be derived from them.

Each grammar is made together with its meaning: a function that lists its short texts.
"""

from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

from harness.text import END, Language, allowed, mask
from tests.support.yields import Yield, seeded_generators
from vllm_structured_plugin.common.errors import RefusalError
from vllm_structured_plugin.common.vocabulary import Vocabulary
from vllm_structured_plugin.runtime.runtime import Runtime
from vllm_structured_plugin.runtime.table import Table

ALPHABET = "abé"
LONGEST = 4  # characters in the texts that are judged
RULE_NAMES = ["root", "item", "other-item"]
# Each spelling, and the texts over ALPHABET that it stands for.
LITERALS = {
    '"a"': {"a"},
    '"b"': {"b"},
    '"ab"': {"ab"},
    '"é"': {"é"},
    '""': {""},
    r'"\x61"': {"a"},
    r'"\u00e9b"': {"éb"},
}
CLASSES = {
    "[a-b]": {"a", "b"},
    "[^a]": {"b", "é"},
    "[bé]": {"b", "é"},
    r"[^\x00-\x7f]": {"é"},
    ".": {"a", "b", "é"},
}
# How often each lets its item stand. More than LONGEST times adds no short text.
QUANTIFIERS = {
    "?": range(2),
    "*": range(LONGEST + 1),
    "+": range(1, LONGEST + 1),
    "{2}": [2],
    "{0,2}": range(3),
    "{1,3}": range(1, 4),
    "{2,}": range(2, LONGEST + 1),
}


class Expression(NamedTuple):
    spelling: str
    # Its texts of up to LONGEST characters, given those of each rule by its name.
    texts: Callable[[dict[str, set[str]]], set[str]]


def concatenations(parts):
    texts = {""}
    for part in parts:
        texts = {head + tail for head in texts for tail in part if len(head + tail) <= LONGEST}
    return texts


def sequence(items):
    spelling = " ".join(item.spelling for item in items)
    return Expression(spelling, lambda rules: concatenations(item.texts(rules) for item in items))


def alternatives(options):
    spelling = " | ".join(option.spelling for option in options)
    return Expression(spelling, lambda rules: set().union(*(each.texts(rules) for each in options)))


def repetition(item, quantifier):
    def texts(rules):
        once = item.texts(rules)
        return set().union(*(concatenations([once] * count) for count in QUANTIFIERS[quantifier]))

    return Expression(item.spelling + quantifier, texts)


def reference(name):
    return Expression(name, lambda rules: rules[name])


class GrammarMaker:
    """Makes one random grammar, and remembers the kinds of its parts."""

    def __init__(self, rng):
        self._rng = rng
        self._names = RULE_NAMES[: rng.randint(1, len(RULE_NAMES))]
        self.kinds = set()

    def rules(self):
        return {name: self._rule(position) for position, name in enumerate(self._names)}

    def _rule(self, position):
        """The first alternative calls only later rules, so every rule can end."""
        name = self._names[position]
        later = self._names[position + 1 :]
        options = [self._sequence(later, depth=1)]
        if self._rng.random() < 0.6:
            self.kinds.add("recursion")
            call = reference(self._rng.choice(self._names[: position + 1]))
            options.append(sequence([self._item(later, 0), call, self._item(self._names, 0)]))
        if self._rng.random() < 0.2:
            self.kinds.add("left recursion")
            options.append(sequence([reference(name), self._sequence(later, depth=0)]))
        self._rng.shuffle(options)
        return alternatives(options)

    def _sequence(self, callable_rules, depth):
        return sequence([self._item(callable_rules, depth) for _ in range(self._rng.randint(1, 2))])

    def _item(self, callable_rules, depth):
        item = self._atom(callable_rules, depth)
        if self._rng.random() < 0.7:
            return item
        quantifier = self._rng.choice(list(QUANTIFIERS))
        self.kinds.add(quantifier)
        return repetition(item, quantifier)

    def _atom(self, callable_rules, depth):
        rng = self._rng
        if callable_rules and rng.random() < 0.35:
            self.kinds.add("reference")
            return reference(rng.choice(callable_rules))
        if depth > 0 and rng.random() < 0.3:
            self.kinds.add("group")
            group = alternatives([self._sequence(callable_rules, depth - 1) for _ in range(2)])
            return Expression(f"({group.spelling})", group.texts)
        spelling, texts = rng.choice([*LITERALS.items(), *CLASSES.items()])
        self.kinds.add(spelling)
        return Expression(spelling, lambda rules: texts)


class TangleMaker(GrammarMaker):
    """Any rule may call any other at any position, and a rule may be empty or never end."""

    def rules(self):
        self._names = RULE_NAMES
        return {name: self._tangled_rule() for name in RULE_NAMES}

    def _tangled_rule(self):
        rng = self._rng
        options = [self._sequence([], depth=0) for _ in range(rng.random() < 0.8)]
        for _ in range(rng.randint(1, 2)):
            call = reference(rng.choice(RULE_NAMES))
            before = [self._item(RULE_NAMES, 1) for _ in range(rng.random() < 0.3)]
            after = [self._item(RULE_NAMES, 0) for _ in range(rng.random() < 0.8)]
            if rng.random() < 0.2:
                after.append(call)
            options.append(sequence([*before, call, *after]))
        return alternatives(options)


def spelled(rules):
    return "\n".join(f"{name} ::= {body.spelling}" for name, body in rules.items())


def derivable(rules):
    """The short texts of `root`: apply the rules until that gives nothing new."""
    known = {name: set() for name in rules}
    while True:
        grown = {name: body.texts(known) for name, body in rules.items()}
        if grown == known:
            return known["root"]
        known = grown


def producible(matcher, text=""):
    """The short texts that the masks let a model write, from a matcher that has read `text`."""
    candidates = allowed(mask(matcher))
    assert candidates, f"dead end after {text!r}"
    if END in candidates:
        yield text
    if len(text) == LONGEST:
        return
    for character in ALPHABET:
        tokens = list(character.encode())
        if tokens[0] in candidates:
            assert matcher.accept(tokens), f"the mask allows {text + character!r} in vain"
            yield from producible(matcher, text + character)
            matcher.rollback(len(tokens))


def test_a_grammar_allows_just_the_texts_that_it_derives():
    every_text = sum(len(ALPHABET) ** length for length in range(LONGEST + 1))
    seen = Yield()
    for rng in seeded_generators(2):
        maker = GrammarMaker(rng)
        rules = maker.rules()
        grammar = spelled(rules)
        seen.note("example")
        language = Language("grammar", grammar)  # none may be refused
        expected = derivable(rules)
        assert set(producible(language.matcher())) == expected, grammar
        seen.note("compiled", *maker.kinds)
        if 0 < len(expected) < every_text:
            seen.note("some texts but not all")
    seen.require({"compiled": 0.6, "some texts but not all": 0.5, "recursion": 0.4})
    parts = ["left recursion", "reference", "group", *LITERALS, *CLASSES, *QUANTIFIERS]
    seen.require(dict.fromkeys(parts, 0.1))


def test_so_does_one_with_any_kind_of_left_recursion():
    # Some of these are too ambiguous for a server's work limit.
    patient_table = Table(Vocabulary.of_bytes(), 2**26, 1000)
    seen = Yield()
    for rng in islice(seeded_generators(), 0, None, 4):  # each takes long to judge
        rules = TangleMaker(rng).rules()
        grammar = spelled(rules)
        expected = derivable(rules)
        seen.note("example")
        try:
            language = Language("grammar", grammar)
        except RefusalError as error:
            assert not expected and "never end" in str(error), grammar
            continue
        matcher = Runtime(patient_table).matcher(language.program, frozenset({END}))
        assert set(producible(matcher)) == expected, grammar
        seen.note("may be empty" if "" in expected else "is never empty")
        if 1 < len(expected) < 100:
            seen.note("some texts but not all")
    seen.require({"may be empty": 0.05, "is never empty": 0.3, "some texts but not all": 0.4})
