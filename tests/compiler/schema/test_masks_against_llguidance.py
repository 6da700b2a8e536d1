"""llguidance as a second judge of schemas: whole masks, on a real tokenizer, along random outputs.

Both are set to read a schema literally, with keys in their declared order. Any token on which
they then disagree must be explained by a row of ONLY_WE_ALLOW or ONLY_LLGUIDANCE_ALLOWS.
"""

import json
import re
from functools import partial
from typing import NamedTuple

import llguidance.hf
import numpy as np
import pytest
from llguidance import LLMatcher

from harness.text import Language
from tests.support.seeds import seeded
from tests.support.yields import Yield, seeded_generators

MAX_WHITESPACE = 2
STYLE = {"max_whitespace": MAX_WHITESPACE, "strict_key_order": True}
# Otherwise llguidance narrows a mask to one way of splitting the text that must follow.
NO_FORCING = '%llguidance {"no_forcing": true}'
LONGEST = 40  # tokens in an output
END_MARK = b"\xff"  # stands for the stop token in a text, and is no part of any UTF-8

BETWEEN_STRINGS = rb'(?:[^"]|"(?:[^"\\]|\\.)*+")*'
IN_A_STRING = BETWEEN_STRINGS + rb'"(?:[^"\\]|\\.)*'
AFTER_A_NUMBER = rb"[ \t\r\n,\]}\xff]"
FIRST_HALF = rb"\\u[dD][89abAB][0-9a-fA-F]{2}"  # of a surrogate pair


class Difference(NamedTuple):
    reason: str
    pattern: bytes  # matches the output, up to and with the first byte that one side refuses
    needs: str = ""  # a regex that the schema's text must match

    def explains(self, schema_text, output):
        return re.search(self.needs, schema_text) and re.fullmatch(self.pattern, output, re.DOTALL)


# Where we allow fewer spellings than JSON does: see the keywords in docs/json-schema.md.
ONLY_LLGUIDANCE_ALLOWS = [
    Difference(
        "more than max_whitespace in a gap",
        BETWEEN_STRINGS + rb"[ \t\r\n]{%d}" % (MAX_WHITESPACE + 1),
    ),
    Difference("-0", BETWEEN_STRINGS + rb"-0", needs="integer"),
    Difference(
        r"\u where a string is listed or has a pattern",
        IN_A_STRING + rb"\\u(?:00[0-7]?)?",
        needs="enum|pattern",
    ),
    Difference(
        r"\u in a key that must differ from the named ones",
        BETWEEN_STRINGS + rb'[{,]\s*"(?:[^"\\]|\\.)*\\u[0-9a-fA-F]{0,4}',
        needs='"properties"',
    ),
    Difference(
        "the first half of a surrogate pair, without the second",
        IN_A_STRING + FIRST_HALF + rb"(?:[^\\]|\\[^u]|\\u[^dD]|\\u[dD][^c-fC-F])",
    ),
    Difference("Punycode", IN_A_STRING + rb"[xX][nN]--", needs="hostname"),
    Difference(
        "a key that repeats",
        BETWEEN_STRINGS + rb'[{,]\s*("[^"]*")' + BETWEEN_STRINGS + rb",\s*\1",
    ),
    Difference("the year 0", BETWEEN_STRINGS + rb'"0000', needs='"date'),
    Difference("a leap second", IN_A_STRING + rb"\d\d:\d\d:6", needs='time"'),
    Difference(
        "29 February of a common year",
        BETWEEN_STRINGS
        + rb'"(?!\d\d(?:0[48]|[2468][048]|[13579][26])|(?:[02468][048]|[13579][26])00)\d{4}-02-29',
        needs='"date',
    ),
]
# Valid JSON that llguidance leaves out.
ONLY_WE_ALLOW = [
    Difference("the character DEL", IN_A_STRING + rb"\x7f"),
    Difference(r"the escape \/", IN_A_STRING + rb"\\/"),
    Difference(
        r"\u for anything but a control character",
        IN_A_STRING + rb"\\u(?:0?[1-9a-fA-F]|00[2-689a-fA-F]|007[0-9a-eA-E])",
    ),
    Difference(
        "an exponent within bounds, or a mantissa that needs one",
        BETWEEN_STRINGS + rb"(?:[0-9][eE]|-[2-9]|-1\.5[0-9]*[1-9]|-1\.[6-9])",
        needs='"number", "minimum',
    ),
    Difference(
        "a fraction that ends in 0, within bounds",
        BETWEEN_STRINGS + rb"\.\d*0" + AFTER_A_NUMBER + b"?",
        needs='"number", "(exclusiveM|m)inimum',
    ),
    Difference(
        "a fraction that is the start of its bound's",
        BETWEEN_STRINGS + rb"20\.2" + AFTER_A_NUMBER,
        needs='"maximum": 20.25',
    ),
    Difference("an IPv6 address that ends in an IPv4 one", IN_A_STRING + rb":\d{1,3}\.", "ipv6"),
]

STRING = {"type": "string"}
FORMATS = ["date", "time", "date-time", "duration", "uuid", "ipv4", "ipv6", "hostname"]
LEAVES = {
    "anything": {},
    "null": {"type": "null"},
    "boolean": {"type": "boolean"},
    "integer": {"type": "integer"},
    "number": {"type": "number"},
    "integer range": {"type": "integer", "minimum": -15, "maximum": 230},
    "exclusive integer range": {"type": "integer", "exclusiveMinimum": 7, "exclusiveMaximum": 12},
    "number range": {"type": "number", "minimum": -1.5, "maximum": 20.25},
    "multiple": {"type": "integer", "minimum": 0, "maximum": 100, "multipleOf": 3},
    "string": STRING,
    "length": {**STRING, "minLength": 2, "maxLength": 5},
    "anchored pattern": {**STRING, "pattern": "^[a-z]+-[0-9]{2}$"},
    "pattern": {**STRING, "pattern": "ab"},
    "enum": {"enum": ["é", 'a"b', "a\nb", "north", "northern", 1.5, None, [1, 2], {"a": 1}]},
    "two types": {"type": ["string", "null"], "maxLength": 3},
    "recursion": {
        "$defs": {"list": {"type": "array", "items": {"$ref": "#/$defs/list"}, "maxItems": 2}},
        "$ref": "#/$defs/list",
    },
    **{name: {**STRING, "format": name} for name in FORMATS},
}
# Valid instances at the edges of those, where a random walk seldom goes.
EDGES = {
    "integer range": [-15, 230],
    "number range": [-1.5, 20.25],
    "multiple": [99],
    "length": ["é😀\n\\a"],
    "date": ["2024-02-29", "2023-02-28", "2000-02-29", "1900-02-28", "2023-04-30", "9999-12-31"],
    "time": ["23:59:59.5+23:59"],
    "ipv4": ["255.249.199.0"],
}
KEYS = ["name", "names", "a", "é"]
COMPOSITES = ["closed object", "open object", "dictionary", "array", "tuple", "anyOf"]


def random_schema(rng, depth, kinds):
    """Adds the kinds of its composite parts to `kinds`."""
    if depth == 0:
        return rng.choice([leaf for leaf in LEAVES.values() if "$ref" not in leaf])

    def part():
        return random_schema(rng, rng.randrange(depth), kinds)

    kind = rng.choice(COMPOSITES)
    kinds.add(kind)
    match kind:
        case "closed object" | "open object":
            properties = {key: part() for key in rng.sample(KEYS, rng.randint(1, 3))}
            return {
                "type": "object",
                "properties": properties,
                "required": [key for key in properties if rng.random() < 0.6],
                "additionalProperties": part() if kind == "open object" else False,
            }
        case "dictionary":
            return {"type": "object", "additionalProperties": part()}
        case "array":
            least = rng.randint(0, 2)
            return {"type": "array", "items": part(), "minItems": least, "maxItems": least + 1}
        case "tuple":
            return {"type": "array", "prefixItems": [part(), part()], "items": False}
        case "anyOf":
            return {"anyOf": [part(), part()]}


def unexplained(outputs, differences, schema_text):
    return sorted(
        output
        for output in outputs
        if not any(difference.explains(schema_text, output) for difference in differences)
    )


def bits(mask):
    return np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little").astype(bool)


class Judge:
    def __init__(self, core):
        self._core = core
        # It reads the tokens' bytes for itself.
        self._tokenizer = llguidance.hf.from_tokenizer(core.tokenizer)
        tokens = range(self._tokenizer.vocab_size)
        self._pieces = [self._tokenizer.decode_bytes([token]) for token in tokens]
        self._byte_tokens = {
            piece[0]: token for token, piece in enumerate(self._pieces) if len(piece) == 1
        }
        # A walk often prefers these, so that it ends and meets escapes.
        favoured = [self._byte_tokens[byte] for byte in b'"\\]},:-u0']
        self._favoured = np.array([core.eos, *favoured])

    def walk_at_random(self, schema, rng, seen):
        self._walk(schema, partial(self._choose, rng=rng), seen)

    def walk_through(self, schema, instance, seen):
        text = json.dumps(instance, ensure_ascii=False)
        tokens = iter([*self._core.encode(text), self._core.eos])
        self._walk(schema, lambda mask: next(tokens), seen)

    def _walk(self, schema, choose, seen):
        """Compare the masks before each token, which `choose` picks from those that both allow."""
        core = self._core
        schema_text = json.dumps(schema)
        options = {"schema_reading": "literal", **STYLE}
        request = core.start({"json": schema_text}, extra_args=options)
        grammar = LLMatcher.grammar_from_lark(f"{NO_FORCING}\nstart: %json {schema_text}")
        judge = LLMatcher(self._tokenizer, grammar)
        assert not judge.is_error(), judge.get_error()
        # Only to find the byte for which we refuse a token.
        by_bytes = Language("json", schema, **STYLE).matcher()
        seen.note("example")

        output = b""
        for _ in range(LONGEST):
            ours = bits(core.rows(request)[0].tobytes())
            theirs = bits(judge.compute_bitmask())[: len(ours)]
            only_ours = {
                output + self._refused_by_llguidance(judge, token)
                for token in np.flatnonzero(ours & ~theirs)
            }
            only_theirs = {
                output + self._refused_by_us(by_bytes, token)
                for token in np.flatnonzero(theirs & ~ours)
            }
            assert not unexplained(only_ours, ONLY_WE_ALLOW, schema_text), schema_text
            assert not unexplained(only_theirs, ONLY_LLGUIDANCE_ALLOWS, schema_text), schema_text
            seen.note("mask")

            token = choose(ours & theirs)
            assert ours[token] and theirs[token]
            if token == core.eos:
                seen.note("complete output")
                return
            assert core.commit(request, [token])
            assert judge.consume_token(token)
            assert by_bytes.accept(list(self._pieces[token]))
            output += self._pieces[token]

    def _refused_by_llguidance(self, judge, token):
        """The token's bytes, up to and with the first that is refused."""
        if token == self._core.eos:
            return END_MARK
        piece = self._pieces[token]
        taken = judge.validate_tokens([self._byte_tokens[byte] for byte in piece])
        assert taken < len(piece), f"llguidance takes {piece} byte by byte, but not as a token"
        return piece[: taken + 1]

    def _refused_by_us(self, by_bytes, token):
        if token == self._core.eos:
            return END_MARK
        piece = self._pieces[token]
        for taken, byte in enumerate(piece):
            if not by_bytes.accept([byte]):
                by_bytes.rollback(taken)
                return piece[: taken + 1]
        raise AssertionError(f"we take {piece} byte by byte, but not as a token")

    def _choose(self, mask, rng):
        favoured = self._favoured[mask[self._favoured]]
        if len(favoured) and rng.random() < 0.5:
            return int(rng.choice(favoured.tolist()))
        candidates = np.flatnonzero(mask)
        return int(candidates[rng.randrange(len(candidates))])


@pytest.fixture(scope="module")
def judge(core):
    return Judge(core)


@pytest.mark.parametrize("name", LEAVES)
def test_a_simple_schemas_masks_are_llguidances(judge, name):
    seen = Yield()
    rng = seeded()
    for _ in range(12):
        judge.walk_at_random(LEAVES[name], rng, seen)
    seen.require({"mask": 2, "complete output": 0.1})


@pytest.mark.parametrize("name", EDGES)
def test_the_masks_are_llguidances_at_a_schemas_edges(judge, name):
    seen = Yield()
    for instance in EDGES[name]:
        judge.walk_through(LEAVES[name], instance, seen)
    seen.require({"complete output": 1})


def test_a_composite_schemas_masks_are_llguidances(judge):
    seen = Yield()
    for rng in seeded_generators():
        kinds = set()
        judge.walk_at_random(random_schema(rng, 2, kinds), rng, seen)
        seen.note(*kinds)
    seen.require({"mask": 10, "complete output": 0.5})
    seen.require(dict.fromkeys(COMPOSITES, 0.1))
