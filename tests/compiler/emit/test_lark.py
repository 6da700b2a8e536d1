"""Lark on the mask table, against the `lark` package's Earley parser with no lexer of its own."""

import itertools

import lark
import pytest

from harness.text import Language, tag
from tests.support.lark_judge import parses
from tests.support.seeds import seeded
from vllm_structured_plugin.compiler.grammar import lark_terminals
from vllm_structured_plugin.program.program import Program

# Each with the characters from which texts are made.
GRAMMARS = [
    ('start: "a" /.+/ "."', "ab."),
    ("start: /[ab]+/ /[ab]/", "abc"),
    ('start: "a" "b"+\n%import common.WS\n%ignore WS', "ab \n"),
    ('start: AB+\nAB: "a" "b"\n%ignore " "\n%ignore /#+/', "ab #"),
    ('start: "a"i /b./is', "aAB\n"),
    ('start: ("a".."c")~2..3 ["d"]', "acd"),
    ('?start: start "+" item -> add\n\n  // or\n  | item\n!item.2: "a" | "(" start ")"', "a+()"),
    ('start: root root |\nroot: "a" | _B\n_B: "b" C?\nC: "c"', "abc"),
    ("start: N (LF N)*\n%import common.INT -> N\n%import common (LF, CR)", "1\n-"),
    ('start: "\\x61\\u00e9" | "\\n\\"" | "\\d"', 'aé\n"\\d'),
    ('start: "x" | "a" more\nmore: "b" more', "abx"),
]


def texts_of(characters, most):
    for size in range(most + 1):
        yield from map("".join, itertools.product(characters, repeat=size))


@pytest.mark.parametrize("line_end", ["\n", "\r\n"], ids=["LF", "CRLF"])
@pytest.mark.parametrize(("grammar", "characters"), GRAMMARS)
def test_a_grammar_means_what_it_means_to_lark(grammar, characters, line_end):
    language = Language("grammar", "\ufeff" + grammar.replace("\n", line_end))
    judge = lark.Lark(grammar, lexer="dynamic_complete")
    texts = list(texts_of(characters, 7 if len(characters) == 2 else 4))
    ours = [text for text in texts if text in language]
    assert ours
    assert ours == [text for text in texts if parses(judge, text)]


@pytest.mark.parametrize("name", [name for name in lark_terminals.COMMON if "INNER" not in name])
def test_the_common_terminals_are_larks(name):
    grammar = f"start: T\n%import common.{name} -> T"
    language = Language("grammar", grammar)
    judge = lark.Lark(grammar, parser="lalr")
    rng = seeded()
    written = [text.decode() for _ in range(30) if (text := language.sample(rng))]
    written += ['"a\\"b"', "/* a * b **/"]
    for text in written:
        at = rng.randrange(len(text))
        for changed in (text, text[:at], text + text, text[:at] + rng.choice('."e1\n') + text[at:]):
            assert (changed in language) == parses(judge, changed), changed


def test_a_json_block_goes_through_the_schema_compiler():
    block = '%json {"type": "array", "items": {"format": "date"}, "uniqueItems": true}'
    grammar = f'start: "days: " {block} "!"'
    in_tag = tag({"type": "grammar", "grammar": grammar, "syntax": "lark"})
    for language in (Language("grammar", grammar), Language("structural_tag", in_tag)):
        assert 'days: ["2024-02-29", 1]!' in language
        assert 'days: ["2023-02-29"]!' not in language
        assert "days: [1, 1.0]!" not in language


@pytest.mark.parametrize(
    "grammar",
    [
        'start: text "!"\ntext[lazy]: /.*a/',
        'start: A\nA: /[a-z]+/ & ~"if"',
        'start: %regex {"substring_words": "a b"}',
        'start: "a"\n%llguidance {"no_forcing": true}',
        'start: %json {"x-guidance": {"whitespace_flexible": false}}',
    ],
)
def test_llguidance_keeps_its_own_additions(grammar):
    assert Language("grammar", grammar).program.library == "llguidance"


def test_lark_is_steered_within_a_budget(core):
    grammar = 'start: "Answer: " /.+/ " [end]"'
    assert isinstance(Language("grammar", grammar).program, Program)
    options = {"finish_within_budget": True}
    request = core.start({"grammar": grammar}, max_tokens=12, extra_args=options)
    assert core.walk(request, seeded()).endswith(" [end]")
