"""Counted repeats, above all ambiguous ones, on each of the ways that a regex can take."""

import itertools
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.text import Language, record, refused, tag
from tests.support.seeds import seeded
from vllm_structured_plugin.common.options import Options
from vllm_structured_plugin.compiler.emit import patterns
from vllm_structured_plugin.compiler.regex import expressions, regex, syntax
from vllm_structured_plugin.compiler.regex.dialect import Dialect
from vllm_structured_plugin.program.interpreter import Interpreter

TEXTS = [
    *("".join(text) for size in range(5) for text in itertools.product("ab", repeat=size)),
    *("a" * size for size in range(5, 11)),
    *("ab" * size for size in range(3, 6)),
    "aabaaab",
]
BOUNDS = st.sampled_from(["+", "?", "{2}", "{3,}", "{0,2}", "{1,3}", "{2,3}", "{3,5}", "{0,8}"])
BODIES = st.sampled_from(["a", "b", ".", "a|ab", "a|aaa", "a?b?", "a+b?", "a{1,2}b?", "a{2,3}"])
REPEATS = st.builds("(?:{}){}".format, BODIES, BOUNDS)
PLAIN = REPEATS | st.builds("{}{}".format, REPEATS, REPEATS)
LOOKING = st.builds("(?{}{}$){}".format, st.sampled_from("=!"), REPEATS, REPEATS)
SMALL = Options(max_expanded_size=150_000)


def string(pattern, **keywords):
    return {"type": "string", "pattern": pattern, **keywords}


def call(schema, style="qwen_xml"):
    return tag({"type": "json_schema", "style": style, "json_schema": record(a=schema)})


@given(PLAIN | LOOKING, st.none() | st.integers(0, 9))
def test_the_automaton_matches_what_re_does(pattern, within):
    texts = regex.language(pattern, Dialect.PYTHON, fullmatch=True, within=within)
    short = [text for text in TEXTS if within is None or len(text) <= within]
    assert list(filter(texts.holds, TEXTS)) == [t for t in short if re.fullmatch(pattern, t)]


@given(PLAIN, st.sampled_from(["{}", "^{}", "{}$", "^{}$"]))
def test_the_loops_match_what_re_does(pattern, anchors):
    pattern = anchors.format(pattern)
    expression = expressions.of_regex(
        syntax.parse(pattern), Dialect.BOTH, fullmatch=False, excluded=()
    )
    interpreter = Interpreter(patterns.as_loops(expression))

    def matches(text):
        state = interpreter.start
        for byte in text.encode():
            state = interpreter.step(state, byte)
        return interpreter.is_complete(state)

    assert list(filter(matches, TEXTS)) == [text for text in TEXTS if re.search(pattern, text)]


# `re` would take for ever to reject these, so each bad text is a good one with one part too many.
LIMITS = [
    (r"^(\S+\s*){1,300}$", "é<y ", 300),
    (r"^\s*(\S+\s+){0,499}\S*\s?$", "so ", 500),
    (r"^(\w+\s?){20,400}$", "so ", 400),
    (r"^(.{1,80}\n?){1,20}$", "x" * 80, 20),
    (r"^(.{0,200}\n){1,100}$", "a line\n", 100),
    (r"^(.{0,500}\n?){1,200}$", "a\n", 200),
    (r"^(- [\w ,.]{1,450}\n){3,10}$", "- a point\n", 10),
    (r"^(\b\w+\b\W*){1,100}$", "so, ", 100),
]


@pytest.mark.parametrize(("pattern", "part", "most"), LIMITS)
def test_a_limit_in_words_or_lines_is_exact_and_small(pattern, part, most):
    spellings = [
        ("regex", pattern, str),
        ("json", string(pattern), json.dumps),
        ("structural_tag", call(string(pattern)), "<parameter=a>\n{}\n</parameter>".format),
    ]
    for kind, spec, spell in spellings:
        language = Language(kind, spec, limits=SMALL)
        assert spell(part * most).replace("\\u00e9", "é") in language
        assert spell(part * (most + 1)).replace("\\u00e9", "é") not in language
        language.sample(seeded(), 40)


def test_a_limit_in_words_holds_beside_limits_on_the_length():
    language = Language("json", string(r"^(\S+\s*){1,100}$", minLength=20, maxLength=300))
    texts = ["a " * 100, "a " * 101, "a" * 19, "a" * 20, "ab " * 100, "abc " * 76]
    assert [json.dumps(text) in language for text in texts] == [1, 0, 0, 1, 1, 0]


def test_a_bound_that_the_length_keeps_out_of_reach_costs_nothing():
    language = Language("json", string(r"^(.{0,500}\n){1,500}$", maxLength=400), limits=SMALL)
    assert json.dumps("a\n" * 200) in language
    assert json.dumps("a\n" * 201) not in language


def test_a_high_lower_bound_counts_the_fewest_repetitions():
    language = Language("regex", r"(\S+\s*){300,500}")
    assert ["so " * words in language for words in (299, 300, 500, 501)] == [0, 1, 1, 0]


@pytest.mark.parametrize("pattern", [r"^(\S+\s*){1,400}$", r"^(.{0,200}\n?){1,100}$"])
@pytest.mark.parametrize("style", ["qwen_xml", "mimo_xml"])
def test_a_large_pattern_keeps_the_markers_out_of_an_argument(pattern, style):
    language = Language("structural_tag", call(string(pattern), style))
    padding = "\n" if style == "qwen_xml" else ""
    assert f"<parameter=a>{padding}some text{padding}</parameter>" in language
    assert f"<parameter=a>{padding}some <parameter=b>{padding}</parameter>" not in language


@pytest.mark.parametrize("kind", ["json", "structural_tag"])
def test_a_pattern_that_is_too_large_only_as_a_program_is_named_and_can_be_relaxed(kind):
    schema = string("^(?:[acegikmoqsuwy02468]-){300}$")
    spec = record(a=schema) if kind == "json" else call(schema)
    limits = Options(max_expanded_size=7000)
    (problem,) = refused(kind, spec, limits=limits).problems
    assert problem.pointer.endswith("/properties/a")
    assert (problem.category, problem.keyword) == ("limit", "pattern")
    assert Language(kind, spec, limits=limits, relax=True).dropped == (problem,)


LABEL = "[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
HOSTS = ["a.org", "a.org.", "-a.org", "a" * 63, "a" * 64, "a." * 126 + "b", "a." * 126 + "bc"]


@pytest.mark.parametrize(
    ("keywords", "texts"),
    [
        (string(rf"^(?=.{{1,253}}\.?$){LABEL}(?:\.{LABEL})*\.?$"), HOSTS),
        (string(rf"(?=^.{{4,253}}$)(^({LABEL}\.)+[a-z]{{1,63}}$)"), HOSTS),
        (string(r"^(?=.*\d)(?=.*[A-Z]).{8,4000}$"), ["A1" * 3, "A1" * 4, "a1" * 4, "A1" * 2001]),
        (string(r"^x[a-z]{2,5000}y$"), ["xay", "xaay", f"x{'a' * 5000}y", f"x{'a' * 5001}y"]),
        (string(r"^[0-2]\d:[0-5]\d(?::[0-5]\d)?$", format="time"), ["09:30", "09:30:00Z"]),
    ],
)
def test_patterns_that_validation_libraries_write_are_small(keywords, texts):
    language = Language("json", keywords, limits=Options(max_expanded_size=20_000), intended=True)
    written = [text for text in texts if json.dumps(text) in language]
    assert written == [text for text in texts if re.search(keywords["pattern"], text)]


def test_a_host_name_keeps_to_both_its_format_and_its_pattern():
    schema = string(rf"^(?=.{{1,253}}\.?$){LABEL}(?:\.{LABEL})*\.?$", format="hostname")
    language = Language("json", schema, limits=SMALL)
    assert [json.dumps(host) in language for host in HOSTS] == [1, 0, 0, 1, 0, 1, 0]


def test_a_high_lower_bound_is_narrowed_under_a_wide_upper_one_too():
    matcher = Language("regex", r"(\S+\s*){400,1400}").matcher()
    assert matcher.accept(b"word " * 399)
    assert not matcher.is_complete
    assert matcher.accept(b"last")
    assert matcher.is_complete
