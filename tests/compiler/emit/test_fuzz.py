"""Malformed input: whatever we parse either works or is refused with our own error.

Most of these examples are refused, on purpose. test_generated_tags.py and
test_generated_grammars.py make well-formed ones, and judge what those allow.
"""

import copy
import json
from contextlib import suppress

from hypothesis import given
from hypothesis import strategies as st

from harness.text import Language, record, tag
from tests.support.formats import COMPOSITES, FormatMaker
from tests.support.seeds import seeded
from tests.support.strategies import SCHEMAS
from tests.support.yields import Yield, seeded_generators
from vllm_structured_plugin.common.errors import OptionError, RefusalError
from vllm_structured_plugin.common.options import Options
from vllm_structured_plugin.compiler.schema.keywords import KEYWORDS
from vllm_structured_plugin.compiler.tags import tag_syntax
from vllm_structured_plugin.program.program import Program

LIMITS = Options(max_expanded_size=20_000)
LEAVES = st.none() | st.booleans() | st.integers(-1, 3) | st.floats() | st.text(max_size=3)
ANY_TEXT = st.text(st.characters(exclude_categories=["Cs"]), min_size=1, max_size=6)
HALF_A_PAIR = "\ud800"


def junk(words, *leaves):
    """Any JSON, with these words for its keys and for some of its values."""
    names = st.sampled_from(sorted(words))
    return st.recursive(
        st.one_of(LEAVES, names, *leaves),
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=4),
        max_leaves=12,
    )


def soup(words, *others):
    """Texts of these words, in any order."""
    return st.lists(st.sampled_from([*words.split(), *others]), max_size=12).map("".join)


def works_or_is_refused(kind, spec, **style):
    """Says which."""
    try:
        language = Language(kind, spec, limits=LIMITS, **style)
    except RefusalError:
        return "refused"
    if isinstance(language.program, Program):
        language.sample(seeded(), 30)  # asserts that there is no dead end
    return "works"


def test_a_malformed_schema_works_or_is_refused():
    words = {*KEYWORDS, *"$id id $schema $defs $anchor $dynamicAnchor object # #/$defs".split()}
    schemas = st.dictionaries(st.sampled_from(sorted(words)), junk(words, SCHEMAS), max_size=4)
    seen = Yield()

    @given(schemas, st.booleans())
    def check(schema, relax):
        seen.note("example", works_or_is_refused("json", json.dumps(schema), relax=relax))

    check()
    seen.require({"works": 0.02, "refused": 0.3})


def test_a_malformed_regex_works_or_is_refused():
    words = r"a é ( ) [ ] [^ { } , 2 * + ? | ^ $ . - \ \d \b \p{L} \u \x{ (? (?= (?< (?i) \1"
    seen = Yield()

    @given(soup(words, HALF_A_PAIR))
    def check(pattern):
        seen.note("example", works_or_is_refused("regex", pattern))
        works_or_is_refused("json", json.dumps({"type": "array"}), whitespace_pattern=pattern)

    check()
    seen.require({"works": 0.02, "refused": 0.3})


def test_a_malformed_grammar_works_or_is_refused():
    words = r'root a " "x" "" [a-z] [ ] [] ( ) | * + ? {2} {1,} \ # .'
    seen = Yield()

    @given(soup(words, " ", "\na ::= ", HALF_A_PAIR))
    def check(body):
        seen.note("example", works_or_is_refused("grammar", f"root ::= {body}"))

    check()
    seen.require({"works": 0.02, "refused": 0.3})


@st.composite
def formats_of_junk(draw):
    """Any type of format with its own fields, of which "?" marks the optional ones."""
    kind = draw(st.sampled_from(list(tag_syntax.FIELDS)))
    form = {"type": kind}
    for name in tag_syntax.FIELDS[kind]:
        if not name.endswith("?") or draw(st.booleans()):
            form[name.removesuffix("?")] = draw(JUNK_FIELDS)
    return form


JUNK_FIELDS = junk({"a", "<", ""}, st.deferred(formats_of_junk))


def test_a_tag_of_junk_works_or_is_refused():
    seen = Yield()

    @given(formats_of_junk())
    def check(form):
        seen.note("example", works_or_is_refused("structural_tag", tag(form)))

    check()
    seen.require({"refused": 0.3})


def locations(value):
    """Each list or object within a JSON value, with each of its indexes or keys."""
    if isinstance(value, list | dict):
        for key in range(len(value)) if isinstance(value, list) else value:
            yield value, key
            yield from locations(value[key])


def test_a_tag_with_one_fault_works_or_is_refused():
    """Junk is refused at its root. A single fault gets past that, to the code for each format."""
    faults = [None, True, -1, 0, 2.5, "", "<", HALF_A_PAIR, [], [""], {}, *COMPOSITES]
    seen = Yield()
    for rng in seeded_generators(4):
        form = copy.deepcopy(FormatMaker(rng).format(depth=2))  # it shares its schemas
        container, key = rng.choice(list(locations(form)))
        if rng.random() < 0.3:
            del container[key]
        else:
            container[key] = rng.choice(faults)
        print(json.dumps(form))  # pytest shows it if the test fails
        seen.note("example", works_or_is_refused("structural_tag", tag(form)))
    seen.require({"works": 0.1, "refused": 0.3})


@given(junk(vars(Options())))
def test_malformed_options_are_kept_as_given_or_refused(given_options):
    with suppress(OptionError):
        options = Options.parse(given_options)
        assert all(getattr(options, name) == value for name, value in given_options.items())
    with suppress(OptionError):
        Options().for_request(given_options if isinstance(given_options, dict) else None)


@given(ANY_TEXT, ANY_TEXT, ANY_TEXT)
def test_a_clients_text_stays_text(key, value, marker):
    content = {"type": "json_schema", "json_schema": record(**{key: {"const": value}})}
    form = {"type": "tag", "begin": marker, "content": content, "end": marker}
    language = Language("structural_tag", tag(form), max_whitespace=0)
    only = marker + json.dumps({key: value}, ensure_ascii=False, separators=(",", ":")) + marker
    assert language.sample(seeded()) == only.encode()
