"""Whatever we parse either works or is refused with our own error."""

import json
import random
from contextlib import suppress

from hypothesis import given
from hypothesis import strategies as st

from harness.text import Language, record, tag
from tests.support.strategies import SCHEMAS
from vllm_structured_plugin.codegen import tag_syntax
from vllm_structured_plugin.config import Options
from vllm_structured_plugin.errors import OptionError, RefusalError
from vllm_structured_plugin.program.instructions import Program
from vllm_structured_plugin.schema.keywords import FORMS

LIMITS = Options(max_expanded_size=20_000)
LEAVES = st.none() | st.booleans() | st.integers(-1, 3) | st.floats() | st.text(max_size=3)
ANY_TEXT = st.text(st.characters(exclude_categories=["Cs"]), min_size=1, max_size=6)


def junk(words, *leaves):
    names = st.sampled_from(sorted(words))
    return st.recursive(
        st.one_of(LEAVES, names, *leaves),
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=4),
        max_leaves=12,
    )


def soup(words, *others):
    return st.lists(st.sampled_from([*words.split(), *others]), max_size=12).map("".join)


def works_or_is_refused(kind, spec, **style):
    with suppress(RefusalError):
        language = Language(kind, spec, limits=LIMITS, **style)
        if isinstance(language.program, Program):
            language.sample(random.Random(0), 30)  # asserts that there is no dead end


WORDS = {
    *FORMS,
    "$id",
    "id",
    "$schema",
    "$defs",
    "$anchor",
    "$dynamicAnchor",
    "object",
    "#",
    "#/$defs",
}


@given(
    st.dictionaries(st.sampled_from(sorted(WORDS)), junk(WORDS, SCHEMAS), max_size=4), st.booleans()
)
def test_schemas(schema, relax):
    works_or_is_refused("json", json.dumps(schema), relax=relax)


@given(
    soup(
        r"a é ( ) [ ] [^ { } , 2 * + ? | ^ $ . - \ \d \b \p{L} \u \x{ (? (?= (?< (?i) \1",
        "\ud800",
    )
)
def test_regexes(pattern):
    works_or_is_refused("regex", pattern)
    works_or_is_refused("json", json.dumps({"type": "array"}), whitespace_pattern=pattern)


@given(
    soup(
        r'root a " "x" "" [a-z] [ ] [] ( ) | * + ? {2} {1,} \ # .',
        " ",
        "\na ::= ",
        "\ud800",
    )
)
def test_grammars(body):
    works_or_is_refused("grammar", f"root ::= {body}")


def formats(inner):
    values = junk({"a", "<", ""}, inner)
    return st.one_of(
        st.fixed_dictionaries(
            {"type": st.just(kind)} | {name: values for name in fields if "?" not in name},
            optional={name[:-1]: values for name in fields if "?" in name},
        )
        for kind, fields in tag_syntax.FIELDS.items()
    )


@given(st.recursive(st.just({"type": "any_text"}), formats, max_leaves=5))
def test_tags(form):
    works_or_is_refused("structural_tag", tag(form))


@given(junk(vars(Options())))
def test_options(given_options):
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
    assert language.sample(random.Random(0)) == only.encode()
