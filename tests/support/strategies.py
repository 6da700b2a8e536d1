"""Generated schemas, instances and regexes, over few names and values so that they often meet."""

from hypothesis import reject
from hypothesis import strategies as st

from harness.text import Language
from vllm_structured_plugin.common.errors import RefusalError
from vllm_structured_plugin.common.options import Options

NAMES = st.sampled_from(["a", "b", "ab", "é"])
TYPES = st.sampled_from(["object", "array", "string", "number", "integer", "boolean", "null"])
PATTERNS = st.sampled_from(["^a", "b$", "^[ab]*$", r"\d", r"^\w{1,2}$", r"^(?!a)\S", "é|^$"])
COUNTS = st.integers(0, 3)
NUMBERS = st.sampled_from([-2, -1, 0, 1, 2, 3, 10, -0.5, 0.5, 2.25])
SCALARS = st.none() | st.booleans() | NUMBERS | st.text('ab1é"\n', max_size=3)
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=5,
)

_ASSERTIONS = {
    "type": TYPES | st.lists(TYPES, min_size=1, max_size=2, unique=True),
    "enum": st.lists(VALUES, min_size=1, max_size=3),
    "const": VALUES,
    "required": st.lists(NAMES, max_size=2, unique=True),
    "dependentRequired": st.dictionaries(NAMES, st.lists(NAMES, max_size=1), max_size=1),
    "pattern": PATTERNS,
    "multipleOf": st.sampled_from([2, 3, 10, 0.5]),
    "uniqueItems": st.booleans(),
    **dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], NUMBERS),
    **dict.fromkeys(["minLength", "maxLength", "minItems", "maxItems"], COUNTS),
    **dict.fromkeys(["minProperties", "maxProperties", "minContains", "maxContains"], COUNTS),
}


def _objects(keywords):
    """Schemas with a few of these keywords, each of which maps to a strategy for its value."""
    pairs = st.one_of(st.tuples(st.just(name), value) for name, value in keywords.items())
    return st.lists(pairs, min_size=1, max_size=4).map(dict)


def _applying(inner):
    """Schemas whose keywords apply the schemas of `inner`."""
    several = st.lists(inner, min_size=1, max_size=3)
    # Only where a part of the instance is judged: elsewhere a validator would recurse for ever.
    nested = inner | st.just({"$ref": "#"})
    applicators = {
        **dict.fromkeys(["allOf", "anyOf", "oneOf", "prefixItems"], several),
        **dict.fromkeys(["not", "if", "then", "else", "propertyNames"], inner),
        **dict.fromkeys(["items", "contains", "additionalProperties"], nested),
        **dict.fromkeys(["unevaluatedProperties", "unevaluatedItems"], inner),
        "properties": st.dictionaries(NAMES, nested, max_size=3),
        "patternProperties": st.dictionaries(PATTERNS, inner, max_size=2),
        "dependentSchemas": st.dictionaries(NAMES, inner, max_size=1),
    }
    return st.builds(dict.__or__, _objects(applicators), st.just({}) | _objects(_ASSERTIONS))


SCHEMAS = st.recursive(_objects(_ASSERTIONS) | st.booleans(), _applying, max_leaves=8)

_BEHIND = st.sampled_from(["[a1]", "ab", r"\w |b.", "^a", r"\b[ab]", "(?<!a)b", ".{3}"])
REGEXES = st.recursive(
    st.sampled_from(
        ["a", "b", "é", "1", " ", ".", "[ab]", "[^a]", r"\d", r"\w", r"\S", "^", "$", r"\b", r"\B"]
    ),
    lambda inner: st.one_of(
        st.builds("{}{}".format, inner, inner),
        st.builds("(?:{}|{})".format, inner, inner),
        st.builds("(?:{}){}".format, inner, st.sampled_from(["*", "+", "?", "{2}", "{1,3}", "*?"])),
        st.builds("(?{}{})".format, st.sampled_from("=!"), inner),
        st.builds("(?<{}{}){}".format, st.sampled_from("=!"), _BEHIND, inner),
        st.builds("{}(?<{}{})".format, inner, st.sampled_from("=!"), _BEHIND),
    ),
    max_leaves=7,
)


def _listing(inner):
    """Objects that list their keys, under the keywords that closing them could loosen."""
    values = inner | st.sampled_from([{"type": "integer"}, {"const": 1}, {"type": "boolean"}, {}])
    listed = st.fixed_dictionaries(
        {"properties": st.dictionaries(NAMES, values, min_size=1, max_size=3)},
        optional={
            "type": st.just("object"),
            "required": st.lists(NAMES, max_size=2, unique=True),
        },
    )
    several = st.lists(listed | inner, min_size=1, max_size=3)
    beside = {
        **dict.fromkeys(["allOf", "anyOf", "oneOf", "prefixItems"], several),
        **dict.fromkeys(["not", "items", "contains"], listed),
        "discriminator": st.fixed_dictionaries({"propertyName": NAMES}),
        "dependentSchemas": st.dictionaries(NAMES, listed, max_size=1),
        "patternProperties": st.dictionaries(PATTERNS, values, max_size=1),
        **{name: _ASSERTIONS[name] for name in ("dependentRequired", "minProperties")},
    }
    condition = st.fixed_dictionaries({"if": listed, "then": listed}, optional={"else": listed})
    return st.builds(dict.__or__, listed | st.just({}), _objects(beside) | condition)


# Schemas in the manner of Pydantic's models.
MODELS = _listing(st.just({"$ref": "#"}) | _listing(st.just({"type": "null"})))
# Arguments for JsonStyle.
STYLES = st.fixed_dictionaries(
    {
        "max_whitespace": st.sampled_from([0, 1]),
        "whitespace_pattern": st.sampled_from([None, " ?"]),
        "closed_objects": st.booleans(),
        "strict_key_order": st.sampled_from([None, True, False]),
        "relax": st.booleans(),
        "is_arguments": st.booleans(),
        "any_key_order": st.booleans(),
    }
)


def language_of(schema, **style):
    """Compile a generated schema. Reject the rare example that would take seconds."""
    try:
        return Language("json", schema, limits=Options(max_expanded_size=20_000), **style)
    except RefusalError as error:
        if error.problems[0].category == "limit":
            reject()
        raise
