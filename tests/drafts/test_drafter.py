import json
from functools import partial

import pytest

from harness.text import Language, record
from vllm_structured_plugin.drafts.drafter import Drafter
from vllm_structured_plugin.table.table import Table

TEXT = {"type": "string"}
SCHEMA = record(
    customer_name=TEXT, address=record(postal_town=TEXT), tier={"enum": ["gold", "silver"]}
)
VALUE = {"customer_name": "Zofia", "address": {"postal_town": "Lodz"}, "tier": "silver"}


@pytest.fixture
def drafter(core):
    return Drafter(Table(core.manager.service.vocabulary, 2**23, 10), core.encode, 8)


def decode(core, drafter, text, schema=SCHEMA):
    """Produce the text as a speculating engine would. Returns the drafts of each step."""
    output = drafter.follow(Language("json", schema).program, frozenset({core.eos}))
    tokens, done, produced, steps = [*core.encode(text), core.eos], 0, 1, []
    while done + produced < len(tokens):
        steps.append(drafter.draft(output, tokens[done : done + produced], []))
        done += produced
        produced = 1
        for draft, token in zip(steps[-1], tokens[done:], strict=False):
            if draft != token:
                break
            produced += 1
    return steps


@pytest.mark.parametrize("spacing", [{}, {"indent": 2}, {"indent": 4}, {"separators": (",", ":")}])
def test_the_first_output_is_drafted_in_its_own_spacing(core, drafter, spacing):
    text = json.dumps(VALUE, **spacing)
    assert len(decode(core, drafter, text)) < len(core.encode(text)) / 2.5


def test_drafts_are_valid(core, drafter):
    output = drafter.follow(Language("json", SCHEMA).program, frozenset({core.eos}))
    head, noise = '{"customer_name": "Zo', core.encode("fia\n\n[[")
    drafts = drafter.draft(output, core.encode(head), noise)
    grammar = core.start({"json": SCHEMA}, head).structured_output_request.grammar
    assert grammar.validate_tokens(drafts) == drafts
    assert core.tokenizer.decode(drafts).startswith('fia", "address"')


def test_the_usual_keys_are_learnt(core, drafter):
    optional = {"properties": {f"field_{letter}": {"type": "null"} for letter in "abcdef"}}
    run = partial(decode, core, drafter, '{"field_e": null, "field_b": null}', optional)
    assert len(run()) > len(run())


def test_one_clients_values_are_never_drafted_for_another(core, drafter):
    other = json.dumps({"customer_name": "A", "address": {"postal_town": "B"}, "tier": "gold"})
    histories = []
    for secret in (
        VALUE,
        {"customer_name": "Yuki", "address": {"postal_town": "Nara"}, "tier": "gold"},
    ):
        drafter.forget()
        for _ in range(5):
            decode(core, drafter, json.dumps(secret))
        histories.append(decode(core, drafter, other))
    assert histories[0] == histories[1]


def test_a_full_table_only_costs_what_was_learnt(core, drafter):
    table = Table(core.manager.service.vocabulary, 2**16, 10)
    schema, text = (
        record(a={"maxLength": 9000}, last_key=TEXT),
        json.dumps({"a": "word " * 900, "last_key": ""}),
    )
    assert (
        decode(core, Drafter(table, core.encode, 8), text, schema)[-1]
        == decode(core, drafter, text, schema)[-1]
    )
    assert table.generation > 3
