"""A repeat is left out of the text: through vLLM's input processor, scheduler and detokenizer."""

import json
import os

import pytest
from vllm.sampling_params import RequestOutputKind

from harness.core import Core
from harness.text import allowed
from tests.support.seeds import seeded
from tests.support.sets import TEXT, between, is_valid, map_of, set_of
from tests.support.with_vllm import thinking, tokenizers
from tests.support.with_vllm.scripted import Engine, text_of, tokens_of
from vllm_structured_plugin.integration.shared import messages
from vllm_structured_plugin.runtime.dropping.parses import MAX_REPEATS
from vllm_structured_plugin.runtime.table.bits import allows

WHOLE = {"type": "integer"}
LABELS = {"enum": ["ham", "cheese", "olives", "mushrooms"]}
KINDS = list(RequestOutputKind)


def record(**fields):
    return {"type": "object", "properties": fields, "required": list(fields)}


@pytest.fixture(scope="module")
def engine(core):
    return Engine(core)


def chunks_of(engine, constraint, written, *, drafted=False, **sampling):
    script = engine.core.encode(written)
    params = engine.params(constraint, **{"max_tokens": 600, **sampling})
    return engine.generate("Q", params, script, script if drafted else ())


def answer(engine, schema, written, *, output_kind=RequestOutputKind.DELTA, **sampling):
    chunks = chunks_of(engine, {"json": schema}, written, output_kind=output_kind, **sampling)
    assert tokens_of(chunks if output_kind == RequestOutputKind.DELTA else chunks[-1:])[:-1] == (
        engine.core.encode(written)
    )
    assert {chunk.stop_reason for chunk in chunks} == {None}
    if output_kind == RequestOutputKind.DELTA:
        return text_of(chunks)
    assert all(chunks[-1].text.startswith(chunk.text) for chunk in chunks)
    return chunks[-1].text


CASES = {
    "integers": (set_of(WHOLE), "[77, 15, 77, 300, 15]", "[77, 15, 300]"),
    "labels": (set_of(LABELS), '["ham", "cheese", "ham"]', '["ham", "cheese"]'),
    "spellings": (set_of({}), '[1, 1.0, "é", "\\u00e9", 10e-1]', '[1, "é"]'),
    "the layout": (set_of(WHOLE), "[\n  1,\n  2,\n  1\n]", "[\n  1,\n  2\n]"),
    "characters in parts": (set_of(TEXT), '["𐍈日","𐍈日","𓀀","𓀀"]', '["𐍈日","𓀀"]'),
    "a map": (
        map_of({}),
        '{"a": 1, "b": [2], "a": {"c": 3}, "d": 4}',
        '{"a": 1, "b": [2], "d": 4}',
    ),
    "a map's last key": (map_of(TEXT), '{"a": "x", "a": "y" }', '{"a": "x" }'),
    "listed keys": (
        map_of(WHOLE, propertyNames={"enum": ["red", "green", "blue"]}),
        '{"green": 1, "red": 2, "green": 3}',
        '{"green": 1, "red": 2}',
    ),
    "keys beside named ones": (
        map_of(WHOLE, properties={"a": WHOLE, "b": WHOLE}),
        '{"x": 1, "b": 2, "x": 3, "a": 4}',
        '{"x": 1, "b": 2, "a": 4}',
    ),
    "a repeat once its own are dropped": (
        set_of(set_of(WHOLE)),
        "[[1, 1, 2], [1, 2, 2], [2, 1]]",
        "[[1, 2], [2, 1]]",
    ),
    "a repeat takes no item's place": (
        set_of(WHOLE, maxItems=3),
        "[1, 2, 1, 1, 3]",
        "[1, 2, 3]",
    ),
    "a repeat takes no key's place": (
        map_of(WHOLE, maxProperties=2),
        '{"a": 1, "a": 2, "b": 3}',
        '{"a": 1, "b": 3}',
    ),
    "a set that is loose in one branch only": (
        {"anyOf": [set_of(WHOLE), set_of(WHOLE, minItems=2)]},
        "[1,1]",
        "[1]",
    ),
    "a set that is full in one branch only": (
        {"anyOf": [set_of(WHOLE, maxItems=2), set_of(WHOLE)]},
        "[1, 2, 3, 1, 4]",
        "[1, 2, 3, 4]",
    ),
    "past minItems": (set_of(WHOLE, minItems=2), "[1, 2, 1, 3]", "[1, 2, 3]"),
    "labels past minItems": (
        set_of(LABELS, minItems=2),
        '["ham", "olives", "ham"]',
        '["ham", "olives"]',
    ),
    "a wide object": (
        {"properties": {f"k{n}": WHOLE for n in range(100)}},
        '{"k70": 1, "k3": 2, "k70": 3}',
        '{"k70": 1, "k3": 2}',
    ),
}
EITHER = {
    "anyOf": [
        record(items=set_of(WHOLE), kind={"const": "set"}),
        record(items={"type": "array", "items": WHOLE}, kind={"const": "list"}),
    ]
}
CASES["cuts that all wait for the last token"] = (
    {"anyOf": [set_of(set_of(WHOLE)), {"type": "array", "items": set_of(WHOLE)}]},
    "[[], [], [1, 1], [2, 2]]",
    "[[], [], [1], [2]]",
)
for kind, kept in (("set", "[1, 2]"), ("list", "[1, 1, 2]")):
    CASES[f"a union that turns out a {kind}"] = (
        EITHER,
        f'{{"items": [1, 1, 2], "kind": "{kind}"}}',
        f'{{"items": {kept}, "kind": "{kind}"}}',
    )


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("output_kind", KINDS)
@pytest.mark.parametrize("drafted", [False, True])
def test_the_text_has_what_the_model_meant(engine, case, output_kind, drafted):
    schema, written, meant = CASES[case]
    assert answer(engine, schema, written, output_kind=output_kind, drafted=drafted) == meant


@pytest.mark.parametrize(
    "sampling",
    [{"extra_args": {"schema_reading": "literal"}}, {"detokenize": False}],
    ids=["literal", "no text"],
)
def test_where_nothing_is_dropped_the_masks_forbid_a_repeat(engine, sampling):
    chunks = chunks_of(engine, {"json": set_of(LABELS)}, '["ham","ham"]', **sampling)
    assert is_valid(set_of(LABELS), engine.core.tokenizer.decode(tokens_of(chunks)[:-1]))


def test_the_masks_forbid_a_repeat_below_min_items(engine):
    schema = set_of(between(1, 3), minItems=2)
    chunks = chunks_of(engine, {"json": schema}, "[1,1]")
    assert engine.core.tokenizer.decode(tokens_of(chunks)).startswith("[1,2")
    assert is_valid(schema, text_of(chunks))


def test_a_long_item_is_sent_once_it_differs(engine):
    first, second = "one two three four five six", "one two three four five nine ten eleven twelve"
    chunks = chunks_of(engine, {"json": set_of(TEXT)}, json.dumps([first, second]))
    assert " eleven" in [chunk.text for chunk in chunks]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("output_kind", [RequestOutputKind.DELTA, RequestOutputKind.FINAL_ONLY])
def test_derender_is_told_which_tokens_to_drop(engine, case, output_kind):
    schema, written, meant = CASES[case]
    params = engine.params({"json": schema}, output_kind=output_kind)
    messages.set_dropped_by(params, messages.BY_DERENDER)
    script = engine.core.encode(written)
    chunks = engine.generate("Q", params, script, script)
    kept = [messages.unpack_for_derender(chunk.stop_reason, chunk.token_ids) for chunk in chunks]
    assert tokens_of(chunks)[:-1] == script
    assert engine.core.tokenizer.decode([t for _, tokens in kept for t in tokens][:-1]) == meant


def test_logprobs_stay_with_their_tokens(engine):
    chunks = chunks_of(engine, {"json": set_of(WHOLE)}, "[1, 1, 2]", logprobs=0)
    assert [next(iter(top)) for chunk in chunks for top in chunk.logprobs] == tokens_of(chunks)


def test_drops_are_counted(engine):
    stats = engine.core.manager.service.stats
    stats.drain()
    answer(engine, set_of(WHOLE), "[1, 1, 2, 1]")
    assert stats.drain()["counts"]["repeats_dropped"] == 2


def test_an_output_that_is_cut_shows_no_known_repeat(engine):
    written = '{"a": 1, "a": "and on it goes'
    limit = len(engine.core.encode(written))
    assert text_of(chunks_of(engine, {"json": map_of({})}, written, max_tokens=limit)) == '{"a": 1'


def test_a_stop_string_still_ends_the_text(engine):
    content = {"type": "json_schema", "json_schema": set_of(WHOLE)}
    tag = {"type": "tag", "begin": "<a>", "content": content, "end": "</a>"}
    form = {"type": "triggered_tags", "triggers": ["<a>"], "tags": [tag]}
    constraint = {"structural_tag": json.dumps({"type": "structural_tag", "format": form})}
    chunks = chunks_of(engine, constraint, "So <a>[1, 1]</a> it is, and more", stop=[","])
    assert (text_of(chunks), chunks[-1].stop_reason) == ("So <a>[1]</a> it is", ",")


def test_cuts_are_placed_after_reasoning(scheduled):
    reasoning = f"Hm, 1, 1.{thinking.END}"
    script = scheduled.core.encode(reasoning) + scheduled.core.encode("[1, 1, 2]")
    params = scheduled.params({"json": set_of(WHOLE)}, skip_special_tokens=False)
    chunks = scheduled.generate(f"Q{thinking.START}", params, script, script)
    assert text_of(chunks) == f"{reasoning}[1, 2]"


def test_a_clear_of_the_table_loses_nothing(engine, monkeypatch):
    table = engine.core.manager.service.runtime.table
    accept = engine.core.manager.accept_tokens

    def clear_and_accept(request, tokens):
        table.clear()
        return accept(request, tokens)

    monkeypatch.setattr(engine.core.manager, "accept_tokens", clear_and_accept)
    for case in ("a map", "a union that turns out a set"):
        schema, written, meant = CASES[case]
        assert answer(engine, schema, written) == meant


def in_style(style, schema):
    content = {"type": "json_schema", "json_schema": schema, "style": style}
    tag = {"type": "tag", "begin": "<call>", "content": content, "end": "</call>"}
    return {"structural_tag": json.dumps({"type": "structural_tag", "format": tag})}


_M = "]<]minimax[>["
_QUOTE = '<|"|>'
# The style; the schema; and the text before, of and after one entry.
STYLED = [
    ("json", map_of(WHOLE), '{"a": 1', ', "a": 2', "}"),
    ("qwen_xml", map_of(WHOLE), "<parameter=a>1</parameter>", "\n<parameter=a>2</parameter>", "\n"),
    ("qwen_xml", record(s=set_of(TEXT)), '<parameter=s>["x"', ', "x"', "]</parameter>"),
    (
        "glm_xml",
        map_of(TEXT),
        "<arg_key>a</arg_key><arg_value>x</arg_value>",
        "<arg_key>a</arg_key><arg_value>y, z</arg_value>",
        "",
    ),
    ("gemma", record(s=set_of(TEXT)), f"{{s:[{_QUOTE}x{_QUOTE}", f",{_QUOTE}x{_QUOTE}", "]}"),
    ("gemma", map_of(WHOLE), "{a:1", ",a:2", "}"),
    (
        "cohere_xml",
        record(s=set_of(WHOLE)),
        '<cofl:value name="s" type="list"><cofl:value type="json">1</cofl:value>',
        '<cofl:value type="json">1</cofl:value>',
        "</cofl:value>",
    ),
    (
        "minimax_m3_xml",
        record(s=set_of(LABELS)),
        f"{_M}<s>{_M}<item>ham{_M}</item>",
        f"{_M}<item>ham{_M}</item>",
        f"{_M}</s>",
    ),
]


@pytest.mark.parametrize(("style", "schema", "before", "repeat", "after"), STYLED)
def test_every_style_of_arguments(engine, style, schema, before, repeat, after):
    chunks = chunks_of(engine, in_style(style, schema), f"<call>{before}{repeat * 2}{after}</call>")
    assert text_of(chunks) == f"<call>{before}{after}</call>"


@pytest.mark.parametrize(("item", "kept"), [(TEXT, 2), ({"type": "number"}, 1)])
def test_minimax_tells_a_string_from_a_number_by_the_schema(engine, item, kept):
    items = [f"{_M}<item>{text}{_M}</item>" for text in ("1.10", "1.1")]
    constraint = in_style("minimax_m3_xml", record(s=set_of(item)))
    written, meant = (f"<call>{_M}<s>{''.join(items[:n])}{_M}</s></call>" for n in (2, kept))
    assert text_of(chunks_of(engine, constraint, written)) == meant


class Stubborn:
    """A model that repeats for ever. Once a mask forbids that, it writes the rest."""

    def __init__(self, core, before, repeat, after):
        self._core = core
        self._wishes = core.encode(before + repeat * 60)
        self._ending = repeat + after
        self._repeat = repeat
        self._before = before
        self._written = ""

    def sample(self, row):
        if self._wishes and allows(row, self._wishes[0]):
            token = self._wishes.pop(0)
        else:
            self._wishes = []
            token = self._next_of_ending(row)
        self._written += self._core.tokenizer.decode([token])
        return token

    def _next_of_ending(self, row):
        for copies in range(60):
            whole = self._before + self._repeat * copies + self._ending
            if whole == self._written:
                return self._core.eos
            if whole.startswith(self._written):
                (token,) = self._core.encode(whole[len(self._written)])
                if allows(row, token):
                    return token
        raise AssertionError(f"There is no way to close {self._written!r}.")


@pytest.mark.parametrize(("style", "schema", "before", "repeat", "after"), STYLED)
@pytest.mark.parametrize("drafted", [False, True])
def test_a_model_that_only_repeats_is_closed(engine, style, schema, before, repeat, after, drafted):
    before, after = f"<call>{before}", f"{after}</call>"
    engine.open()
    engine.add("Q", engine.params(in_style(style, schema), max_tokens=900))
    drafts = engine.core.encode(before + repeat * 60) if drafted else ()
    chunks = engine.run_model(Stubborn(engine.core, before, repeat, after), drafts)
    written = engine.core.tokenizer.decode(tokens_of(chunks))
    assert text_of(chunks) == before + after
    assert MAX_REPEATS <= written.count(repeat) <= MAX_REPEATS + 4


def test_sentencepiece(tmp_path):
    with Core(**tokenizers.sentencepiece(tmp_path)) as core:
        engine = Engine(core)
        script = core.encode('x["𐍈 a", "𐍈 a", "b 𓀀", "b 𓀀" ]')[1:]
        chunks = engine.generate("Q", engine.params({"json": set_of(TEXT)}), script)
        assert text_of(chunks) == '["𐍈 a", "b 𓀀" ]'


ITEM_LIMITS = [{"minItems": 2}, {"maxItems": 3}, {"contains": {}}]


def random_schema(rng, depth):
    if depth == 0:
        return rng.choice([between(0, 2), {"enum": ["a", "é𐍈"]}, {**TEXT, "maxLength": 1}])
    inner = random_schema(rng, depth - 1)
    other = random_schema(rng, rng.randrange(depth))
    limits = rng.choice([{}, {}, {"minItems": 2}, {"maxItems": 2}, {"prefixItems": [other]}])
    key_limits = rng.choice([{}, {}, {"minProperties": 2}, {"maxProperties": 3}])
    return rng.choice(
        [
            set_of(inner, **limits),
            set_of(inner, **limits),
            map_of(inner, propertyNames={"maxLength": 1}, **key_limits),
            map_of(inner, propertyNames={"enum": ["a", "b", "c"]}, **key_limits),
            map_of(inner, properties={"a": other, "b": other}, required=["b"]),
            {"anyOf": [set_of(inner), {"type": "array", "items": inner, "minItems": 3}]},
            {"anyOf": [set_of(inner, **limits), set_of(inner, **rng.choice(ITEM_LIMITS))]},
            {"anyOf": [map_of(inner, **key_limits), map_of(other, minProperties=2)]},
        ]
    )


class Babbler:
    """Picks at random among a few allowed tokens, so that it often repeats itself."""

    def __init__(self, core, rng):
        pieces = core.manager.service.vocabulary.pieces
        letters = set(b'[]{}",: \n012ab')
        self._few = [token for token, piece in enumerate(pieces) if piece and set(piece) <= letters]
        self._weights = [1 if b"\n" in pieces[token] else 30 for token in self._few]
        self._rng = rng

    def sample(self, row):
        pairs = [
            pair for pair in zip(self._few, self._weights, strict=True) if allows(row, pair[0])
        ]
        if not pairs:
            return self._rng.choice(allowed(row))
        tokens, weights = zip(*pairs, strict=True)
        return self._rng.choices(tokens, weights)[0]


@pytest.mark.parametrize("seed", range(int(os.environ.get("EXAMPLES", 40))))
def test_random_outputs_with_repeats_are_valid(engine, seed):
    rng = seeded(seed)
    schema = random_schema(rng, rng.randint(1, 3))
    options = {"finish_within_budget": True, "end_loops": seed % 2 == 0, "max_whitespace": 2}
    for output_kind in KINDS:
        params = engine.params(
            {"json": schema}, max_tokens=150, output_kind=output_kind, extra_args=options
        )
        engine.open()
        engine.add("Q", params)
        chunks = engine.run_model(Babbler(engine.core, rng))
        text = text_of(chunks) if output_kind == RequestOutputKind.DELTA else chunks[-1].text
        assert is_valid(schema, text), (schema, text)
