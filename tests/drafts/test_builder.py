"""What is drafted from the engine core's automaton. The plain walker stands for the device."""

import json

import numpy as np
import pytest

from harness.core import Core
from harness.text import allowed, record, tag
from tests.support.constraints import for_llguidance
from tests.support.drafting import look_up, plain_walker, produced
from tests.support.with_vllm import thinking
from vllm_structured_plugin.device import plain
from vllm_structured_plugin.device.drafting import records as at
from vllm_structured_plugin.device.step import MaskStep
from vllm_structured_plugin.drafts import automaton

WIDTH = 8
TEXT = {"type": "string"}
SCHEMA = record(
    customer_name=TEXT, address=record(postal_town=TEXT), tier={"enum": ["gold", "silver"]}
)
VALUE = {"customer_name": "Zofia", "address": {"postal_town": "Lodz"}, "tier": "silver"}


class Engine:
    """The manager, and a worker that takes each of its steps."""

    def __init__(self, core):
        self.core = core
        self.walker = plain_walker(core.manager.service.vocabulary)
        self.table = np.zeros(2**23, np.int32)
        core.manager.send_draft_automaton(with_masks=True)

    def node_of(self, request, drafts=()):
        """Before this step's tokens."""
        key = request.request_id
        sent = self.core.manager.grammar_bitmask({key: request}, [key], {key: list(drafts)})
        plain.rows_of(sent.masks, self.table)
        self.walker.install(sent.draft_update)
        self.step = sent
        return int(sent.draft_update.nodes[0])

    def decode(self, text, constraint=None, prompt="Hi", **sampling):
        """Produce the text. Gives the drafts of each step."""
        core = self.core
        request = core.start(constraint or {"json": SCHEMA}, prompt=prompt, **sampling)
        to_come = [*core.encode(text), core.eos]
        steps = [[]]
        while to_come:
            node = self.node_of(request, steps[-1])
            tokens = produced(steps[-1], to_come)
            to_come = to_come[len(tokens) :]
            assert core.commit(request, tokens)
            node = self.walker.after(node, tokens)
            steps.append(self.walker.improved(node, *look_up(list(request.all_token_ids), WIDTH)))
        return steps[:-1]

    def rate(self, text, *args, **kwargs):
        return (len(self.core.encode(text)) + 1) / len(self.decode(text, *args, **kwargs))

    def drafts_after(self, head, last, looked_up="", constraint=None, **sampling):
        """`last` is what only the device has seen."""
        core = self.core
        request = core.start(constraint or {"json": SCHEMA}, head, **sampling)
        node = self.walker.after(self.node_of(request), core.encode(last))
        found = (core.encode(looked_up) + [0] * WIDTH)[:WIDTH]
        return core.tokenizer.decode(self.walker.improved(node, found, bool(looked_up)))

    def kind_after(self, head, constraint):
        node = self.node_of(self.core.start(constraint, head))
        return self.walker.words[node + at.KIND]

    def mask_at(self, node):
        masks = self.step.masks
        ids = np.array([self.walker.words[node + at.MASK]])
        alone = MaskStep(0, masks.end, masks.new_words[:0], masks.own_rows[:0], ids)
        return allowed(plain.rows_of(alone, self.table)[0])


@pytest.fixture(scope="module")
def wide():
    with Core(drafts=WIDTH, **thinking.SETTINGS) as started:
        yield started


@pytest.fixture
def engine(wide, monkeypatch):
    """Its requests do not begin in reasoning."""
    monkeypatch.setattr(wide.manager, "enable_in_reasoning", True)
    wide.manager.resend_masks()
    return Engine(wide)


SPACINGS = [{}, {"indent": 2}, {"indent": 4}, {"indent": "\t"}, {"separators": (",", ":")}]


@pytest.mark.parametrize("spacing", SPACINGS)
def test_the_first_output_is_drafted_in_its_own_spacing(engine, spacing):
    assert engine.rate(json.dumps(VALUE, **spacing)) > 2.5


def test_a_token_that_the_grammar_names_is_drafted(engine):
    constraint = {"grammar": 'start: "one" <repo_name> <file_sep> " two" <repo_name>'}
    drafts = engine.drafts_after("", "one", constraint=constraint)
    assert drafts.startswith("<repo_name><file_sep> two<repo_name>")


def test_a_new_schema_begins_in_the_spacing_of_the_latest_output(engine):
    other = {"json": record(first_name=TEXT)}
    assert engine.drafts_after("", "{", constraint=other).startswith('\n  "first_name"')
    engine.decode(json.dumps(VALUE, indent=4))
    assert engine.drafts_after("", "{", constraint=other).startswith('\n    "first_name"')


def test_look_up_leads_within_a_value_as_far_as_the_grammar_allows(engine):
    drafts = engine.drafts_after('{"customer_name": "', "Zo", looked_up="fia\n\n[[")
    assert drafts.startswith('fia", "address"')


@pytest.mark.parametrize(
    ("last", "rest"), [("un", 'employed", "next'), ("part", '_time", "next'), ("f", "ull")]
)
def test_the_device_follows_a_choice_that_the_host_has_not_seen(engine, last, rest):
    schema = record(status={"enum": ["full_time", "part_time", "unemployed"]}, next=TEXT)
    drafts = engine.drafts_after('{"status":', f' "{last}', constraint={"json": schema})
    assert drafts.startswith(rest)


def call(style, begin, end):
    content = {"type": "json_schema", "json_schema": SCHEMA, "style": style}
    form = {"type": "tag", "begin": begin, "content": content, "end": end}
    return {"structural_tag": json.dumps(tag(form))}


OTHERS = {
    "a call": (
        call("json", '<tool_call>{"name": "save", "arguments": ', "}</tool_call>"),
        f'<tool_call>{{"name": "save", "arguments": {json.dumps(VALUE)}}}</tool_call>',
    ),
    "a call in XML": (
        call("qwen_xml", "<function=save>\n", "\n</function>"),
        "<function=save>\n<parameter=customer_name>\nZofia\n</parameter>\n<parameter=address>\n"
        '{"postal_town": "Lodz"}\n</parameter>\n<parameter=tier>\ngold\n</parameter>\n</function>',
    ),
    "a regex": (
        {"regex": r"The customer is (new|known) to us, and is [0-9]{2} years of age\."},
        "The customer is known to us, and is 41 years of age.",
    ),
    "keys with spaces": (
        {"json": record(**{"Date of birth": TEXT, "Node of birth, if known": TEXT})},
        '{"Date of birth": "May", "Node of birth, if known": "Lodz"}',
    ),
    "a list of records": ({"json": {"type": "array", "items": SCHEMA}}, json.dumps([VALUE] * 3)),
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_constraints_are_drafted_from_their_first_request(engine, name):
    constraint, text = OTHERS[name]
    assert engine.rate(text, constraint) > 2.5


@pytest.mark.parametrize(
    "key",
    ["authorisation_json", "MINIMUM_bufferSize", "unstructuredConflicts", "prénom", "地址 line 2"],
)
def test_a_new_key_is_drafted_in_the_tokenizers_own_tokens(engine, key):
    core = engine.core
    request = core.start({"json": record(first={"type": "null"}, **{key: TEXT})}, '{"first": null')
    drafts = engine.walker.improved(engine.node_of(request), [0] * 20, has_match=False)
    expected = core.encode(f', "{key}": "')
    assert drafts[: len(expected)] == expected


def test_a_special_token_of_a_tag_is_drafted_whole(engine):
    constraint = call("json", "<|im_start|>save\n", "<|im_start|>done")
    request = engine.core.start(constraint)
    drafts = engine.walker.improved(engine.node_of(request), [0] * WIDTH, has_match=False)
    assert drafts[:2] == engine.core.encode("<|im_start|>save")


def test_the_likely_guesses_ahead_end_at_the_next_value(engine):
    core = engine.core
    counts = {}
    for head in ('{"customer_name": "Zo', '{"customer_name": "Zofia",'):
        request = core.start({"json": SCHEMA}, head)
        engine.node_of(request)
        counts[head] = core.manager.count_likely_guesses()[request.request_id]
    assert list(counts.values()) == [0, len(core.encode(' "address": {"postal_town": "'))]


def test_no_automaton_is_built_while_no_drafts_are_wanted(engine, monkeypatch):
    core = engine.core
    request = core.start({"json": SCHEMA}, '{"customer_name":"Zofia","add')
    with monkeypatch.context() as patched:
        patched.setattr(core.manager, "are_drafts_wanted", False)
        key = request.request_id
        assert isinstance(core.manager.grammar_bitmask({key: request}, [key], {}), MaskStep)
    drafts = engine.walker.improved(engine.node_of(request), [0] * WIDTH, has_match=False)
    assert core.tokenizer.decode(drafts).startswith('ress":{"postal_town":"')


def test_the_usual_keys_are_learnt(engine):
    optional = {"properties": {f"field_{letter}": {"type": "null"} for letter in "abcdef"}}
    text = '{"field_c": null, "field_f": null}'
    first, second, third = (engine.rate(text, {"json": optional}) for _ in range(3))
    assert first < second <= third


def test_what_is_learnt_is_kept_apart_by_the_cache_salt(engine):
    optional = {
        "json": {"properties": {f"field_{letter}": {"type": "null"} for letter in "abcdef"}}
    }
    text = '{"field_c": null, "field_f": null}'
    engine.core.manager.resend_masks()
    alone = engine.decode(text, optional, cache_salt="mine")
    engine.core.manager.resend_masks()
    for _ in range(3):
        practised = engine.decode(text, optional, cache_salt="theirs")
        engine.decode(json.dumps(VALUE, indent=4), cache_salt="theirs")
    assert practised != alone
    assert engine.decode(text, optional, cache_salt="new") == alone


def test_one_clients_values_are_never_drafted_for_another(engine):
    other = json.dumps({"customer_name": "A", "address": {"postal_town": "B"}, "tier": "gold"})
    histories = []
    for secret in (
        VALUE,
        {"customer_name": 'Y\\", ', "address": {"postal_town": "Nara"}, "tier": "gold"},
        {"customer_name": "", "address": {"postal_town": ""}, "tier": "gold"},
    ):
        engine.core.manager.resend_masks()
        for _ in range(5):
            engine.decode(json.dumps(secret))
        histories.append(engine.decode(other))
    assert histories[0] == histories[1] == histories[2]


def drafts_after_a_clear_at(engine, schema, secret, head, last):
    """Another client's output stands at `secret` when the automaton begins again."""
    engine.core.manager.resend_masks()
    engine.node_of(engine.core.start({"json": schema}, secret))
    return engine.drafts_after(head, last, constraint={"json": schema})


def test_an_enum_value_is_not_drafted_for_another_that_can_end_alike(engine):
    names = {"enum": ["Alice", "Alice Smithson", "Alice-Jones", "Bob", "Bob Brownlow", "Bob-White"]}
    assert drafts_after_a_clear_at(engine, names, '"Alice', '"Bob', " ").startswith("Brownlow")


def test_a_patterns_branch_is_not_drafted_for_another_that_can_end_alike(engine):
    codes = {**TEXT, "pattern": "^(A[0-9]+(-north)?|B[0-9]+(-south)?)$"}
    assert drafts_after_a_clear_at(engine, codes, '"A1', '"B7', "-").startswith("south")


LABELS = "travel money health music family cooking garden science".split()
LABEL_SET = {"type": "array", "uniqueItems": True, "items": {"enum": LABELS}}


def test_one_clients_set_changes_no_draft_for_another(engine):
    drafts = {
        drafts_after_a_clear_at(engine, LABEL_SET, f'["{secret}", "', '["health", "', "gar")
        for secret in ("travel", "music")
    }
    assert len(drafts) == 1
    assert drafts.pop().startswith('den", "')


def test_a_new_subset_of_a_set_adds_few_nodes(engine):
    engine.decode(json.dumps(LABELS[:2]), {"json": LABEL_SET})
    engine.decode(json.dumps(LABELS[:2]), {"json": LABEL_SET})
    size = len(engine.walker.words)
    assert engine.rate(json.dumps(LABELS[:2:-1]), {"json": LABEL_SET}) > 2
    assert len(engine.walker.words) < 2 * size


def test_a_string_near_its_limit_narrows_no_other_strings_mask(engine):
    schema = {"json": {**TEXT, "maxLength": 40}}
    engine.node_of(engine.core.start(schema, '"' + "a" * 39))
    node = engine.node_of(engine.core.start(schema, '"abc'))
    assert engine.core.encode(" something")[0] in engine.mask_at(node)


def test_a_known_schema_adds_nothing_to_a_step(engine):
    for _ in range(3):
        engine.decode(json.dumps(VALUE))
    size = len(engine.walker.words)
    engine.decode(json.dumps({**VALUE, "customer_name": "A longer name than before"}))
    assert len(engine.walker.words) == size


def test_a_clear_of_the_table_costs_only_what_was_learnt(engine):
    request = engine.core.start({"json": SCHEMA}, '{"customer_name": "Zofia", "addr')
    engine.node_of(request)
    engine.core.manager.service.runtime.table.clear()
    drafts = engine.walker.improved(engine.node_of(request), [0] * WIDTH, has_match=False)
    assert engine.step.draft_update.start == 0
    assert engine.core.tokenizer.decode(drafts).startswith('ess": {"postal_town"')


@pytest.mark.parametrize("words", [20, 1100])
def test_a_full_automaton_fails_no_request(engine, monkeypatch, words):
    monkeypatch.setattr(at, "AUTOMATON_WORDS", words)
    engine.core.manager.send_draft_automaton(with_masks=True)
    engine.decode(json.dumps(VALUE))
    assert len(engine.walker.words) <= words
    assert words == 20 or engine.core.manager.service.stats.drain()["counts"]["draft_map_clears"]


def test_many_changes_are_sent_as_a_whole_automaton(engine, monkeypatch):
    expected = engine.decode(json.dumps(VALUE))
    monkeypatch.setattr(automaton, "MAX_CHANGES", 0)
    engine.core.manager.send_draft_automaton(with_masks=True)
    assert engine.decode(json.dumps(VALUE)) == expected


def test_a_step_explores_only_so_much_of_a_wide_schema(engine):
    wide = {"properties": {f"{number}_{'key' * 9}": SCHEMA for number in range(300)}}
    request = engine.core.start({"json": wide}, '{"')
    engine.node_of(request)
    assert 0 < len(engine.step.draft_update.new_words) < 10_000


def test_reasoning_and_a_grammar_library_get_no_node(wide):
    engine = Engine(wide)
    wide.manager.resend_masks()
    request = wide.start({"json": SCHEMA}, 'hm {"', prompt=thinking.START)
    assert engine.node_of(request) == at.NOWHERE
    assert wide.commit(request, wide.encode(thinking.END))
    assert engine.node_of(request) != at.NOWHERE
    library = {"grammar": for_llguidance('start: "abc"')}
    assert engine.node_of(wide.start(library, prompt=thinking.END)) == at.NOWHERE


@pytest.mark.parametrize(
    ("last", "kind"),
    [
        (' "Zo', at.OPEN),
        (' "Zo", "', at.SURE),
        (' "Zo", "address": {"postal_town": "L"}, "tier": "', at.OPEN),
        (' "Zo", "address": {"postal_town": "L"}, "tier": "s', at.SURE),
    ],
)
def test_a_draft_model_gets_the_real_mask_unless_the_guess_is_sure(engine, last, kind):
    core = engine.core
    engine.decode(json.dumps(VALUE))
    head = '{"customer_name":'
    node = engine.node_of(core.start({"json": SCHEMA}, head))
    node = engine.walker.after(node, core.encode(last))
    assert engine.walker.words[node + at.KIND] == kind
    mask = engine.mask_at(node)
    there = core.start({"json": SCHEMA}, head + last)
    engine.node_of(there)
    expected = allowed(np.asarray(engine.step.masks)[0])
    assert engine.walker.words[node + at.GUESS] in expected
    assert kind == at.SURE or mask == expected


def test_a_choice_becomes_sure_by_habit_and_is_open_again_after_an_exception(engine):
    schema = {"json": {"properties": {"a": {"type": "null"}, "b": {"type": "null"}}}}
    engine.decode('{"b": null}', schema)
    assert engine.kind_after('{"', schema) == at.CHOICE
    for _ in range(4):
        engine.decode('{"b": null}', schema)
    assert engine.kind_after('{"', schema) == at.SURE
    engine.decode('{"a": null}', schema)
    assert engine.kind_after('{"', schema) == at.CHOICE


@pytest.mark.parametrize(
    ("field", "usual"),
    [
        ({"enum": ["gold", None]}, "gold"),
        ({"anyOf": [record(town=TEXT), {"type": "null"}]}, {"town": "Lodz"}),
        ({"type": "array", "items": {"const": 1}}, []),
    ],
)
def test_no_habit_keeps_a_draft_model_from_data(engine, field, usual):
    """Outputs that write `null` or a number there are not counted."""
    schema = {"json": record(first={"type": "null"}, field=field)}
    for _ in range(6):
        engine.decode(json.dumps({"first": None, "field": usual}), schema)
    assert engine.kind_after('{"first": null, "field":', schema) == at.CHOICE


def test_a_draft_model_may_open_a_string_with_its_first_character(engine):
    schema = {"json": record(price=TEXT)}
    for _ in range(6):
        engine.decode('{"price": "low"}', schema)
    node = engine.node_of(engine.core.start(schema, '{"price":'))
    (quote_and_dollar,) = engine.core.encode(' "$')
    assert engine.walker.words[node + at.KIND] == at.CHOICE
    assert quote_and_dollar in engine.mask_at(node)


def test_a_draft_model_picks_the_spacing_until_the_output_has_shown_its_own(engine):
    schema = {"json": record(a={"type": "null"}, b={"type": "null"})}
    assert engine.kind_after("{", schema) == at.CHOICE
    assert engine.kind_after('{\n  "a": null,', schema) == at.SURE
