"""Well-formed structural tags mean what they mean to xgrammar, which defines the format."""

import json

import pytest
import xgrammar
from xgrammar.testing import _is_grammar_accept_string

from harness.text import Language, tag
from tests.support.formats import ALPHABET, COMPOSITES, LEAVES, FormatMaker
from tests.support.xgrammar_judge import COMPILER, walk_together
from tests.support.yields import Yield, seeded_generators


def test_a_tags_masks_are_xgrammars():
    seen = Yield()
    for rng in seeded_generators(2):
        maker = FormatMaker(rng)
        text = json.dumps(tag(maker.format(depth=3)))
        print(text)  # pytest shows it if the test fails
        language = Language("structural_tag", text)  # none may be refused
        compiled = COMPILER.compile_structural_tag(text)
        outputs = [walk_together(language, compiled, ALPHABET, rng, longest=30) for _ in range(4)]
        seen.note("example", *maker.kinds)
        if any(outputs):
            seen.note("a complete output")
    seen.require({"a complete output": 0.8, "nested": 0.5})
    seen.require(dict.fromkeys(LEAVES + COMPOSITES, 0.1))


def dispatch_within_a_tag(rule):
    dispatch = {"type": "dispatch", "rules": [["a", rule]], "loop": False}
    return json.dumps(tag({"type": "tag", "begin": "<", "content": dispatch, "end": ">"}))


def xgrammar_allows(spec, text):
    return _is_grammar_accept_string(xgrammar.Grammar.from_structural_tag(spec), text)


@pytest.mark.parametrize(("text", "expected"), [("<ab>", True), ("<a>>", False), ("<a>b>", False)])
def test_text_in_a_dispatchs_rule_stops_at_the_end_of_the_tag_around_it(text, expected):
    spec = dispatch_within_a_tag({"type": "any_text"})
    assert xgrammar_allows(spec, text) == expected
    assert (text in Language("structural_tag", spec)) == expected


def test_a_dispatchs_own_text_stops_there_too_though_xgrammars_does_not():
    spec = dispatch_within_a_tag({"type": "const_string", "value": "b"})
    assert "<b>" in Language("structural_tag", spec)
    assert "<>>" not in Language("structural_tag", spec)
    assert xgrammar_allows(spec, "<>>")
