import itertools
import re

import pytest
import regex
from hypothesis import given
from hypothesis import strategies as st

from harness.text import Language, refused
from tests.support.strategies import REGEXES
from vllm_structured_plugin.common.errors import RefusalError
from vllm_structured_plugin.compiler.regex import automata, nfa, syntax
from vllm_structured_plugin.compiler.regex.dialect import Dialect
from vllm_structured_plugin.compiler.regex.subsets import Subsets

TEXTS = ["".join(text) for size in range(4) for text in itertools.product("ab1é ", repeat=size)]


@given(REGEXES)
def test_a_regex_allows_what_re_matches(pattern):
    try:
        language = Language("regex", pattern)
    except RefusalError:
        language = ()
    assert [t for t in TEXTS if t in language] == [t for t in TEXTS if re.fullmatch(pattern, t)]


@given(REGEXES)
def test_the_non_deterministic_automaton_matches_the_same(pattern):
    graph = Subsets(
        nfa.build(syntax.parse(pattern), Dialect.PYTHON, fullmatch=True)
    ).non_deterministic()
    matched = [text for text in TEXTS if automata.matches(graph, text)]
    assert matched == [text for text in TEXTS if re.fullmatch(pattern, text)]


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        ("[^а-я]+", ["añ", "日本"], ["aж"]),
        ("^(|yes)$", ["", "yes"], ["y", "yes\n"]),
        (r"(?i)ok\.", ["Ok."], ["ok"]),
        (r"\p{Lu}\P{Lu}", ["Éa"], ["aÉ"]),
        (r"(?<year>\d{4})\u{1F600}\z", ["2024😀"], ["٢٠٢٤😀"]),
        (r"[\w-.]+[[:punct:]]", ["a-.!"], ["a-b"]),
        ("(.{1,50}), (.{1,50}), (.{1,50})", ["a, b, c, d"], ["a, b", f"a, b, {'c' * 51}"]),
        (r"(\S+\s*){1,100}", ["a " * 100], ["a " * 101]),
        (r"(?=.{3,9}$)([a-z]+\.)+io", ["abc.de.io"], ["abcd.de.io"]),
        ("[ab]*a[ab]{30}", ["ba" + "b" * 30], ["ab" + "b" * 30]),
        (r"a[^]b", ["a\nb"], ["ab"]),
        (r"[]a]\]", ["]]", "a]"], ["a"]),
        (r"[\x4e00-\x9fff]+", ["中文"], ["a", "N"]),
        (r"[\x4e00-\x9fff\x3002]+", ["中。"], ["02"]),
        (r"[\x20-\xD7FF]", ["中", "a"], ["😀"]),
        (r"\x412-\x423", ["A2-B3"], ["\u0412-\u0423"]),
        (r"[\x00-\x1fa-f]", ["\n", "a"], ["g"]),
        (r"[\w.]+(?<!\.tmp|~|\bold)", ["a.md", "tmp", "gold"], ["a.tmp", "a.old"]),
        (r"(?s).{2,5000}", ["a\n", "x" * 5000], ["a", "x" * 5001]),
    ],
)
def test_regexes_as_people_write_them(pattern, good, bad):
    language = Language("regex", pattern)
    assert [text for text in good + bad if text in language] == good


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("(a", "not a valid"),
        (r"(a)\1", "back-reference"),
        (r"ab(?<=ab\b)", "also looks ahead"),
        ("a^b", "no text"),
    ],
)
def test_a_regex_is_refused_with_the_cause(pattern, cause):
    assert cause in str(refused("regex", pattern))


@given(st.lists(st.text('a"\\\n|é\0.*', max_size=3), min_size=1), st.text('a"\\\n|é', max_size=3))
def test_choices_stay_text(choices, other):
    language = Language("choice", choices)
    assert all(choice in language for choice in choices)
    assert (other in language) == (other in choices)


@pytest.mark.parametrize("choices", [[], ["a", 1], ["\ud800"]])
def test_bad_choices_are_refused(choices):
    assert refused("choice", choices).problems[0].keyword == "choice"


@pytest.mark.parametrize(
    "pattern",
    ["^(?i)(a|b)$", "a(?i)b|a", "(a(?i)b|a)b", "a(?s).(?-s).", "(?i)a(?-i)b", "a[(?i)]b"],
)
def test_an_inline_flag_holds_to_the_end_of_its_group(pattern):
    language = Language("regex", pattern)
    for size in range(4):
        for text in map("".join, itertools.product("aAbB\n?", repeat=size)):
            assert (text in language) == bool(regex.fullmatch(pattern, text, regex.V1)), text
