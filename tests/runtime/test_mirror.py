"""A worker that is sent only ids and new masks has the very rows that the matchers would write."""

import json
import pickle

import numpy as np
import pytest
import torch

from harness.text import Language, mask, record
from tests.support.constraints import for_llguidance
from tests.support.seeds import seeded
from vllm_structured_plugin.device import plain
from vllm_structured_plugin.device.step import MaskStep
from vllm_structured_plugin.device.table import DeviceTable, MissingMaskError, Sizes
from vllm_structured_plugin.runtime.batch.buffers import Buffers
from vllm_structured_plugin.runtime.batch.fill import Filler, Step
from vllm_structured_plugin.runtime.runtime import Runtime
from vllm_structured_plugin.runtime.table import Table

DRAFTS = 2
PERSON = record(name={"type": "string"}, age={"type": "integer"})
# Their masks are a few tokens, differences from a row, and rows of their own.
JOBS = [
    ("json", PERSON, json.dumps({"name": "Ada Lovelace of London", "age": 36})),
    ("json", record(text={"maxLength": 40}), json.dumps({"text": "some words " * 3})),
    ("regex", "[a-m ]{1,30}[n-z ]{1,30}", "a bad deal made all to us"),
    ("regex", r"(\d+ [A-Z][a-z]+ )+", "12 Angry 3 Little 101 Spotted "),
]


def sent(step):
    return pickle.loads(pickle.dumps(step))


def rows_by_matcher(matcher, drafts):
    """One at a time, with no mirror."""
    length = len(matcher.tokens)
    rows = np.full((1 + len(drafts), matcher.vocabulary.words), -1, np.int32)
    for position, draft in enumerate([*drafts, -1]):
        rows[position] = mask(matcher)
        if not matcher.accept([draft]):
            break
    matcher.rollback_to(length)
    return rows


@pytest.mark.parametrize(
    ("table_bytes", "mirror_bytes"),
    [(2**26, 2**22), (2**26, 2**16), (2**26, 2**13), (2**16, 2**22), (2**16, 2**15)],
    ids=["roomy", "mirror cleared", "step overflows", "table cleared", "both"],
)
def test_the_rows_are_exact_through_clears_and_overflows(core, table_bytes, mirror_bytes):
    vocabulary = core.manager.service.vocabulary
    table = Table(vocabulary, table_bytes, 1000)
    judge_table = Table(vocabulary, 2**26, 1000)
    filler = Filler(table, len(JOBS), DRAFTS, mirror_bytes)
    buffers = Buffers(len(JOBS) * (DRAFTS + 1), vocabulary.words)
    workers_table = np.zeros(mirror_bytes // 4, np.int32)
    rng = seeded()
    ends = frozenset({core.eos})

    def start(kind, constraint, text):
        if kind == "regex":  # a new program, which has masks of its own
            constraint += f"(!{rng.random()})?"
        program = Language(kind, constraint).program
        matchers = (
            Runtime(table).matcher(program, ends),
            Runtime(judge_table).matcher(program, ends),
        )
        return *matchers, core.encode(text)

    running = []
    history = []
    for _ in range(60):
        running = [job for job in running if job[2]]
        running += [start(*job) for job in rng.sample(JOBS, len(JOBS) - len(running))]
        rng.shuffle(running)
        drafts = [[to_come[0], rng.choice(to_come)] for *_, to_come in running]
        filler.fill(Step([matcher for matcher, *_ in running], drafts, {}))
        step = filler.mirror.end_step()
        judges = [judge for _, judge, _ in running]
        expected = np.concatenate(list(map(rows_by_matcher, judges, drafts)))
        assert np.array_equal(plain.rows_of(sent(step), workers_table), expected)
        assert np.array_equal(buffers.rows_of(step), expected)
        history.append((step, expected))
        for matcher, judge, to_come in running:
            assert matcher.accept(to_come[:1]) and judge.accept([to_come.pop(0)])

    assert all(np.array_equal(step, expected) for step, expected in history)
    assert (table.generation > 1) == (table_bytes < 2**20)
    if mirror_bytes in (2**22, 2**16):
        assert (filler.mirror.clears > 0) == (mirror_bytes < 2**20)
    if mirror_bytes in (2**22, 2**13):
        assert any(len(step.own_rows) for step, _ in history) == (mirror_bytes < 2**20)


def step_for(core, *requests):
    by_id = {request.request_id: request for request in requests}
    return core.manager.grammar_bitmask(by_id, list(by_id), {})


def test_a_known_mask_costs_only_its_id(core):
    step_for(core, core.start({"json": PERSON}, '{"name": "A'))
    step = step_for(core, *(core.start({"json": PERSON}, '{"name": "A') for _ in range(50)))
    assert type(sent(step)) is MaskStep
    assert step.nbytes == 4 * len(step) == 4 * 50 * 4
    assert len(pickle.dumps(step)) < step.nbytes + 500


def test_a_new_mask_travels_as_its_differences(core):
    step_for(core, core.start({"choice": ["north", "south"]}))
    step = step_for(core, core.start({"choice": ["eastwards", "westwards"]}))
    assert 0 < step.new_words.nbytes < 200


def test_only_a_librarys_rows_and_edited_ones_travel_whole(core):
    on_table = core.start({"json": PERSON})
    in_lark = core.start({"grammar": for_llguidance("start: /[a-z]+/")})
    (stop,) = core.encode("a")
    banned = core.start({"regex": "[a-z]*"}, min_tokens=3, stop_token_ids=[stop])
    step = step_for(core, on_table, in_lark, banned)
    assert (step.ids < 0).nonzero()[0].tolist() == [4, 8]


def test_the_kernel_applies_a_managers_steps_and_recovers_from_a_lost_one(new_core):
    with new_core(drafts=1) as core:
        tokens = core.config.model_config.get_vocab_size()
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        table = DeviceTable(Sizes(2**25, tokens, 2, 2), device)
        starts = [0, 2, 3, 5]

        def check(*requests):
            step = step_for(core, *requests)
            logits = torch.rand(starts[-1], tokens, device=device)
            expected = plain.masked(logits, np.asarray(step), [2, 0], starts)
            table.install(sent(step))
            table.apply(logits, step.ids, [2, 0], torch.tensor(starts, device=device).int())
            assert torch.equal(logits.cpu(), expected)

        person, lark = (
            core.start({"json": PERSON}),
            core.start({"grammar": for_llguidance("start: /[a-z]+/")}),
        )
        for token in core.encode('{"name": "Ada'):
            check(person, lark)
            assert core.commit(person, [token])
        step_for(core, core.start({"choice": ["lost"]}))
        with pytest.raises(MissingMaskError):
            check(person, lark)
        core.manager.resend_masks()
        check(person, lark)


def test_whole_rows_are_an_option_and_those_still_held_are_not_overwritten(new_core, core):
    with new_core(drafts=3, options={"send_masks_as": "rows"}) as other:
        held = step_for(other, other.start({"choice": ["a"]}))
        assert type(held) is np.ndarray
        for _ in range(8):
            step_for(other, other.start({"choice": ["b"]}))
    assert np.array_equal(held, core.rows(core.start({"choice": ["a"]})))
