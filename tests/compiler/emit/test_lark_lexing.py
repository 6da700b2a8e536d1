"""Where a Lark grammar's terminals end, against the default parser of the `lark` package."""

import itertools
from pathlib import Path

import lark
import pytest

from harness.text import END, Language, allowed, mask, refused, tag, tokens_needed
from tests.support.lark_judge import parses
from tests.support.seeds import seeded
from tests.support.yields import Yield, seeded_generators
from vllm_structured_plugin.common.errors import RefusalError
from vllm_structured_plugin.program.interpreter import Interpreter

ALPHABET = "ab1. #\n"
LONGEST = 4
# In each, Python's match is the longest one, and none goes on with a space.
TERMINALS = [
    *('"a"', '"ab"', '"1"', '"."', '".."', '"\\n"', '"#"'),
    *("/[ab]+/", "/[ab][ab1]*/", "/1+/", r"/1+(\.1+)?/", r"/a{1,2}/", r"/\.[^ ]*?\./"),
    *(r"/a\b/", r"/\bb+/", "/a(?!1)/", r"/(?<!\.)1/"),
]
IGNORED = ['" "', "/ +/", r"/[ \n]+/"]
COMMENTS = [r"/#[^\n]*/", "/#.*?#/"]


def random_grammar(rng, ignored):
    def item(depth):
        atoms = [*rng.sample(TERMINALS, 3), *["other"] * (depth > 0)]
        if depth:
            atoms.append(f"({sequence(depth - 1)} | {sequence(depth - 1)})")
        return rng.choice(atoms) + rng.choice(["", "", "", "?", "*", "+"])

    def sequence(depth):
        return " ".join(item(depth) for _ in range(rng.randint(1, 2)))

    recursion = rng.choice(["", f"| other {item(0)}", f"| {item(0)} other {item(0)}"])
    rules = [f"start: {sequence(1)} {item(1)}", f"other: {sequence(0)} {recursion}"]
    return "\n".join([*rules, *(f"%ignore {one}" for one in ignored)])


def short_texts(matcher, text=""):
    """Yield what the masks allow. Steering must find a way to the end from every prefix."""
    candidates = allowed(mask(matcher))
    assert tokens_needed(matcher) and not matcher.failure, f"dead end after {text!r}"
    if END in candidates:
        yield text
    for character in ALPHABET * (len(text) < LONGEST):
        if ord(character) in candidates:
            assert matcher.accept([ord(character)])
            yield from short_texts(matcher, text + character)
            matcher.rollback(1)


def some_texts(rng):
    for size in range(LONGEST + 1):
        texts = list(map("".join, itertools.product(ALPHABET, repeat=size)))
        yield from rng.sample(texts, min(len(texts), 60))


def test_with_ignored_blanks_the_texts_are_larks():
    seen = Yield()
    for rng in seeded_generators():
        grammar = random_grammar(rng, [rng.choice(IGNORED[:2]), *rng.sample(COMMENTS, 1)])
        judge = lark.Lark(grammar)
        ours = sorted(short_texts(Language("grammar", grammar, steerable=True).matcher()))
        for text in [*rng.sample(ours, min(len(ours), 40)), *some_texts(rng)]:
            assert (text in ours) == parses(judge, text), (grammar, text)
        seen.note("example", *["has texts"] * bool(ours))
    seen.require({"has texts": 0.7})


def test_any_text_that_lark_parses_is_allowed_and_none_is_a_dead_end():
    seen = Yield()
    for rng in seeded_generators():
        grammar = random_grammar(rng, rng.sample([*IGNORED, *COMMENTS], rng.randint(0, 1)))
        seen.note("example")
        try:
            language = Language("grammar", grammar, steerable=True)
        except RefusalError as error:
            assert "can never end" in str(error), grammar
            continue
        print(grammar)  # pytest shows it if the test fails
        ours = set(short_texts(language.matcher()))
        judge = lark.Lark(grammar)
        assert not [text for text in some_texts(rng) if text not in ours and parses(judge, text)]
        interpreter = Interpreter(language.program)
        for text in itertools.islice(some_texts(rng), 100):
            state = interpreter.start
            for byte in text.encode():
                state = interpreter.step(state, byte)
            assert interpreter.is_complete(state) == (text in ours), (grammar, text)
        seen.note("compiled")
    seen.require({"compiled": 0.6})


WITH_SPACE = "\n%import common (INT, CNAME, WS, C_COMMENT, SQL_COMMENT)\n%ignore WS"


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        ('start: "go" INT INT' + WITH_SPACE, ["go 4 12", "go4\n12 "], ["go 412"]),
        ('start: CNAME "x"' + WITH_SPACE, ["a x"], ["ax"]),
        ('start: "a" "b"\n%ignore SQL_COMMENT' + WITH_SPACE, ["a--b\nb--"], ["a-- b"]),
        ('start: "a" "b"\n%ignore /\\/\\*.*?\\*\\//', ["a/*x*/b"], ["a/*x*/y*/b"]),
        ('start: /".*?"/', ['"a"', '""'], ['"a"b"']),
        ("start: Q\nQ: \"'\" /.*?/ /(?<!\\\\)'/", ["'a\\'b'"], ["'a'b'", "'a\\'"]),
        (
            'start: N ".." N | N "." "1" "!"\nN: /1+(\\.1+)?/\n%ignore " "',
            ["1..1", "1.1.1!"],
            ["1.1!"],
        ),
        ('start: /if\\b/ /\\w+|\\(/\n%ignore " "', ["if x", "if("], ["ifx"]),
        ('start: /\\w/ /\\bin/\n%ignore " "', ["a in"], ["ain"]),
        ('start: /a(?=b)/ ("b" | "c")', ["ab"], ["ac"]),
        ('start: /[a-z]{1,5000}/ /[a-z]{1,5000}/\n%ignore " "', ["ab c"], ["abc"]),
        ('start: /[a-z]{1,40}(\\.[a-z]{1,40})*/ "." /[a-z]+/\n%ignore " "', ["a.b .c"], ["a.b"]),
        ('start: S S\nS: /"[^"\\n]{1,100}"/' + WITH_SPACE, ['"a""b"'], ['"a"']),
        ("start: /A.*?Bb.*?Cc.*?Dd.*?Ee.*?Ff.*?Gg/s", ["A1Bb2BbCcDd\nEeFfGg"], ["ABbCcDdEeFfGgGg"]),
        ("start: /<a>(.{1,4000}?)<b>/s", ["<a>1<b>"], ["<a><b>"]),
        ('start: list{"a", list{B, ","}}\nlist{x, s}: x (s x)*\nB: "b"', ["ab,ba"], ["a,a"]),
        ('start: a\na: "x"\n%extend a: "y"', ["x", "y"], [""]),
        ('start: A\n%import common.INT -> A\n%override A: "y"', ["y"], ["1"]),
        ('start: "a" \\\n  "b"\n%declare UNUSED OTHER', ["ab"], ["a"]),
        ('start: "a" WS "b"\n%import unicode.WS', ["a\xa0b"], ["ab"]),
        ("start: /a # the first\n  b/x", ["ab"], ["a b"]),
    ],
)
def test_a_grammar_as_its_author_wrote_it(grammar, good, bad):
    language = Language("grammar", grammar)
    judge = lark.Lark(grammar)
    assert [text for text in good + bad if parses(judge, text)] == good
    assert [text for text in good + bad if text in language] == good


@pytest.mark.parametrize(
    ("grammar", "text"),
    [
        ('start: "Answer: " /.+/ "."', "Answer: 1.5."),
        ('start: "Answer: " /.+/ "."\n%ignore " "', "Answer: it is."),
        ("start: /[0-9]+/ /[0-9]/", "12"),
        ('start: "<" /.+?/ ">"', "<abc>"),
        ("start: /[1-9]|10/", "10"),
        ('start: "+" /.*/ "\\n"', "+\n"),
        ('start: B\nB: "(" B* ")"', "(()())"),
    ],
)
def test_what_lark_could_never_finish_is_written_as_meant(grammar, text):
    assert text in Language("grammar", grammar)


def test_a_comment_cannot_start_where_it_could_never_end():
    matcher = Language("grammar", 'start: "a" "b"\n%ignore /#.*/').matcher()
    assert matcher.accept(b"a")
    assert allowed(mask(matcher)) == [ord("b")]


def test_two_grammars_in_a_tag_do_not_share_their_endings():
    part = {"type": "grammar", "syntax": "lark", "grammar": 'start: /a+/ /a+/?\n%ignore "-"'}
    assert "aa-a" in Language(
        "structural_tag", tag({"type": "repeat", "content": part, "min": 2, "max": 2})
    )


def test_larks_own_grammar_reads_itself_and_writes_what_it_parses():
    text = (Path(lark.__file__).parent / "grammars" / "lark.lark").read_text()
    language = Language("grammar", text)
    assert text in language
    judge = lark.Lark(text)
    rng = seeded()
    for written in filter(None, (language.sample(rng, 40) for _ in range(100))):
        assert parses(judge, written.decode()), written


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ('start: "a" _INDENT\n%declare _INDENT', "_INDENT at line 1, which is only declared"),
        ('start: /a(?=b)/ "c"', 'look-around keeps "c"'),
        ("start: /a(?!bc)/ /.+/", "more than one character"),
        ('start: "a" /\\b/', "may match no text"),
        ('start: t{"a"}\nt{x}: x | t{t{x}}', "max_expanded_size"),
    ],
)
def test_what_cannot_be_run_is_refused_with_our_own_reason(grammar, cause):
    assert cause in str(refused("grammar", grammar))
