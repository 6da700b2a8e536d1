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


@pytest.mark.xfail(
    strict=True,
    raises=AssertionError,
    reason="we keep a tag's end out of a dispatch's own text, and xgrammar out of its rules' text",
)
@pytest.mark.parametrize(
    ("rule", "excludes", "text"),
    [
        ({"type": "const_string", "value": "b"}, [], "<>>"),  # only xgrammar allows it
        ({"type": "any_text"}, [">"], "<a>>"),  # only we do
    ],
    ids=["its own text", "a rule's text"],
)
def test_a_dispatch_within_a_tag_treats_the_tags_end_as_xgrammar_does(rule, excludes, text):
    dispatch = {"type": "dispatch", "rules": [["a", rule]], "loop": False, "excludes": excludes}
    spec = json.dumps(tag({"type": "tag", "begin": "<", "content": dispatch, "end": ">"}))
    expected = _is_grammar_accept_string(xgrammar.Grammar.from_structural_tag(spec), text)
    assert (text in Language("structural_tag", spec)) == expected
