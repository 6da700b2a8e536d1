"""GBNF and Lark, through the manager, since some of them run on llguidance and xgrammar."""

import itertools

import pytest
import xgrammar
from hypothesis import given
from hypothesis import strategies as st
from xgrammar.testing import _is_grammar_accept_string

from harness.text import Language
from tests.support.constraints import for_llguidance
from tests.support.seeds import seeded
from vllm_structured_plugin.compiler.grammar import lark_lexer
from vllm_structured_plugin.runtime.table.bits import allows

SUMS = 'root ::= root "+" term | term\nterm ::= [0-9]+ | "(" root ")"'
MUTUAL = 'root ::= other "a" | "c"\nother ::= root "b"'
IN_TOKENS = "root ::= Token(83) (Token(82) Token(81))*"  # "c", "b" and "a"


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        ('# note\nroot ::= ([^;] | ";" [^;])* ";;" [0-9]{2}', ["a;b;;12"], ["a;;b", ";;1"]),
        ('root ::= (\n  "a" |\n  [^а-я\\]]\n)+ "\\x21"', ["aé!"], ["ж!", "]!"]),
        (SUMS, ["1+(22+3)"], ["1+", "(1"]),
        (MUTUAL, ["cbaba"], ["cb"]),
        ('root ::= "x" | loop\nloop ::= "y" loop', ["x"], ["y"]),
        ('root ::= "<repo_name>" [a-z]+', ["<repo_name>ab"], ["ab"]),
        ('root ::= TagDispatch(("<repo_name>", n))\nn ::= "1"', ["a<repo_name>1"], ["<repo_name>"]),
        ("root ::= <repo_name> [a-z]+", ["<repo_name>ab"], ["ab"]),
        ('root ::= <[3]> "a" | !<repo_name> "b"', ["<repo_name>a", "!b"], ["<repo_name>b", "!a"]),
        ('root ::= a.b a.a\na.b ::= "x"\na ::= "y"', ["xy-y"], ["xyy"]),
        ("root ::= [\\x4e00-\\x9fff]+", ["中文"], ["a"]),
        (for_llguidance("start: 'it\\'s' \"a\"~2..3"), ["it'saa"], ["it'sa"]),
        (for_llguidance('start: "<repo_name>x" /[a-z]+/'), ["<repo_name>xab"], ["ab"]),
        ('start: NUMBER ("," NUMBER)*\n%import common.NUMBER', ["1.5,2"], ["1,"]),
        ('start: "a"~2..3', ["aa", "aaa"], ["a", "aaaa"]),
        ("start: 'it\\'s' | 'a\"b'", ["it's", 'a"b'], ["its"]),
        ("start: '<repo_name>' T # it's\nT: \"<repo_name>\"?", ["<repo_name>"], [""]),
        ('start: "<repo_name>x" /[a-z]+/', ["<repo_name>xab"], ["ab"]),
        ('start: <repo_name> %json {"enum": ["<a>"]}', ['<repo_name>"<a>"'], ['"<a>"']),
    ],
)
def test_grammars_as_people_write_them(core, grammar, good, bad):
    assert [text for text in good + bad if core.takes({"grammar": grammar}, text)] == good


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ("root ::= root", "never end"),
        ('root ::= "a" root', "never end"),
        ('root ::= "a"\n  missing', "line 2, column 3"),
        ('top ::= "a"', '"root"'),
        ('root ::= Regex("a", "b")', "column 10: write it as Regex"),
        ('root ::= TagDispatch(("a", missing))', "'missing' is not defined"),
        ("start: start", "never end"),
        ('start: b | "a" more\nmore: "b" more\nb[lazy]: "b"', "never end: more"),
        ('%import common.INT -> N\n?start: [N] start -> again // "x" | "y"', "never end"),
        ("start: missing", "missing"),
        ("", "Lark"),
        ('start: "a"\n  | ("b"', "line 2: this bracket is never closed"),
        ("start: A\n%import other.A", 'line 2: only terminals of "common"'),
        ("start: t{a}", "line 1: 'a' is not defined"),
        ("root ::= !<no_such_token>", '"<no_such_token>", which this model does not have'),
    ],
)
def test_a_grammar_is_refused_with_the_cause(core, grammar, cause):
    with pytest.raises(core.RefusalError, match=cause):
        core.start({"grammar": grammar})


@pytest.mark.parametrize(
    "grammar",
    [
        'root ::= "a" root "b" | ""',
        'root ::= item{2,3} "c"?\nitem ::= "a"* "b" | ""',
        'root ::= root root | "a" | "b" root "c"',
        'root ::= "a" root "b" | "a" root "c" | "a"',
        MUTUAL,
        'root ::= "c"? root "a" | "b"',
        'root ::= first "b" | "c"\nfirst ::= "a"+ (="b")',
        'root ::= Regex("(a|b.)+") "c"',
        'root ::= Regex("A[^a]", flags="i") | Regex("b.", json_string=true)',
        'root ::= Substring("ab", "c", "a") "b"?',
        'root ::= "c" TagDispatch(("ab", rest), excludes=("cc",))\nrest ::= "c" | "aa"',
        'root ::= TagDispatch(("a", rest), ("bc", rest), loop_after_dispatch=false)\nrest ::= "b"',
    ],
)
def test_gbnf_means_what_it_means_to_xgrammar(grammar):
    language = Language("grammar", grammar)
    judge = xgrammar.Grammar.from_ebnf(grammar)
    for size in range(6):
        for text in map("".join, itertools.product("abc", repeat=size)):
            assert (text in language) == _is_grammar_accept_string(judge, text), text


OPERATORS = ["+", "-", "*", "/", "%", "=", "<", ">", "<=", ">=", "<>", "AND", "OR", "LIKE", "||"]
ATOMS = 'e15 ::= [a-z_]+ | [0-9]+ | "(" e0 ")"\nws ::= [ \\n]*\nroot ::= e0 ";"'
# The rules of one operator: {0} is its level, and {1} the next.
WAYS_TO_WRITE_EXPRESSIONS = {
    "left": 'e{0} ::= e{0} ws "{2}" ws e{1} | e{1}',
    "right": 'e{0} ::= e{1} ws "{2}" ws e{0} | e{1}',
    "indirect": 'e{0} ::= b{0} | e{1}\nb{0} ::= e{0} ws "{2}" ws e{1}',
    "ambiguous": 'e{0} ::= b{0} | e{1}\nb{0} ::= e0 ws "{2}" ws e0',
}


@pytest.mark.parametrize("way", WAYS_TO_WRITE_EXPRESSIONS.values(), ids=WAYS_TO_WRITE_EXPRESSIONS)
def test_a_long_expression_over_many_operators_is_served(core, way):
    levels = [way.format(level, level + 1, operator) for level, operator in enumerate(OPERATORS)]
    request = core.start({"grammar": "\n".join([*levels, ATOMS])})
    text = "".join(f"(price {operator} 2) {operator} " for operator in OPERATORS * 4)
    for token in core.encode(f"{text}tax;"):
        assert allows(core.rows(request)[0], token)
        assert core.commit(request, [token])
    assert core.allowed(request) == [core.eos]


@pytest.mark.parametrize("grammar", [for_llguidance('start: "a" ("b" | "cd")+ "."'), IN_TOKENS])
def test_random_outputs_end_and_match(core, grammar):
    rng = seeded()
    for _ in range(10):
        text = core.walk(core.start({"grammar": grammar}), rng, ".")
        assert text.replace("cd", "b").replace("b", "") == "a." or text.replace("ba", "") == "c"


LARK_PIECES = ["start", "%json ", '{"a": 1}', "%ignore", "->", "..", *"\"'/\\#<>[]{}~:i2 \r\n"]


@given(st.lists(st.sampled_from(LARK_PIECES)).map("".join))
def test_lark_lexemes_add_up_to_the_text(text):
    assert "".join(lexeme.text for lexeme in lark_lexer.lexemes(text)) == text
