"""A walker drafts what the reference does, and asks the device for nothing."""

import numpy as np
import pytest
import torch

from vllm_structured_plugin.device.check import fault_of
from vllm_structured_plugin.device.drafting import check, kernels
from vllm_structured_plugin.device.drafting import records as at
from vllm_structured_plugin.device.drafting.step import DraftUpdate
from vllm_structured_plugin.device.drafting.walker import Walker, spell
from vllm_structured_plugin.device.step import MaskStep
from vllm_structured_plugin.device.table import DeviceTable, MissingMaskError, Sizes

PIECES = [b"<end>", b'"', b"a", b"ab", b'",', b",", b"x", b'b"', b"\n"]
END, QUOTE, A, AB, QUOTE_COMMA, COMMA, X, B_QUOTE, NEWLINE = range(len(PIECES))
SPELLINGS = spell(PIECES, {END})
SIZES = Sizes(2**20, len(PIECES), requests=2, rows_per_request=4)

# The automaton of `"[a-z]*",x`. Each node has room for two edges.
START, STRING, CLOSED, BEFORE_X = (len(at.NOWHERE_RECORD) + 9 * number for number in range(4))
STRING_MASK = 2  # it follows its row, which has one word


def node(guess, after_guess, kind, mask, *edges):
    words = [guess, after_guess, kind, mask, len(edges)]
    for letters, target in edges:
        words += [at.symbols(ord(letters[0]), ord(letters[-1])), target]
    return words + [0] * (9 - len(words))


AUTOMATON = [
    *at.NOWHERE_RECORD,
    *node(QUOTE, STRING, at.SURE, 0, ('"', STRING)),
    *node(QUOTE_COMMA, BEFORE_X, at.OPEN, STRING_MASK, ('"', CLOSED), ("az", STRING)),
    *node(COMMA, BEFORE_X, at.SURE, 0, (",", BEFORE_X)),
    *node(X, at.NOWHERE, at.SURE, 0, ("x", at.NOWHERE)),
]
IN_STRING = [QUOTE, A, AB, QUOTE_COMMA, X, B_QUOTE]


def words(values):
    return np.array(values, np.int32)


def draft_update(start_node, number=0, changes=((), ())):
    new_words = AUTOMATON if number == 0 else []
    start = len(AUTOMATON) - len(new_words)
    return DraftUpdate(number, start, words(new_words), words(changes), words([start_node]))


@pytest.fixture
def walker(device):
    return Walker(SIZES, SPELLINGS, device)


@pytest.fixture
def table(device):
    table = DeviceTable(SIZES, device)
    row_and_record = words([sum(1 << token for token in IN_STRING), 1, 0])
    table.install(MaskStep(0, 1, row_and_record, np.zeros((0, 1), np.int32), words([])))
    return table


def produce(walker, step, tokens):
    """The second request of the batch is the constrained one."""
    sampled = torch.tensor([[A] * 4, [*tokens, -1, -1, -1][:4]], device=walker.device)
    counts = torch.tensor([1, len(tokens)], dtype=torch.int32, device=walker.device)
    walker.locate(step, [1], sampled, counts)


def improved(walker, looked_up, score=1):
    drafts = torch.tensor([looked_up] * 2, device=walker.device)
    walker.improve(drafts, torch.tensor([[0, score]] * 2, device=walker.device))
    assert drafts[0].tolist() == looked_up
    return drafts[1].tolist()


@pytest.mark.parametrize(
    ("produced", "looked_up", "score", "expected"),
    [
        ([QUOTE, AB], [A, A, A], 0, [QUOTE_COMMA, X, A]),  # it found nothing
        ([QUOTE, AB], [A, A, A], 1, [A, A, A]),
        ([QUOTE], [AB, NEWLINE, A], 1, [AB, QUOTE_COMMA, X]),
        ([QUOTE], [B_QUOTE, A, A], 1, [B_QUOTE, COMMA, X]),
        ([QUOTE], [END, A, A], 1, [QUOTE_COMMA, X, A]),
        ([QUOTE, A, AB, B_QUOTE], [X, A, A], 1, [COMMA, X, A]),
        ([NEWLINE], [A, AB, A], 1, [A, AB, A]),  # off the automaton
    ],
)
def test_drafts_worked_out_by_hand(walker, produced, looked_up, score, expected):
    produce(walker, draft_update(START), produced)
    assert improved(walker, looked_up, score) == expected


def test_a_later_step_changes_a_guess(walker):
    produce(walker, draft_update(START), [QUOTE])
    changes = [STRING + at.GUESS, STRING + at.AFTER_GUESS], [QUOTE, CLOSED]
    produce(walker, draft_update(STRING, 1, changes), [A])
    assert improved(walker, [A] * 3, score=0) == [QUOTE, COMMA, X]


def test_a_step_with_no_constrained_request_is_left_alone(walker, table):
    produce(walker, draft_update(START), [QUOTE])
    walker.clear_nodes()
    assert improved(walker, [NEWLINE] * 3) == [NEWLINE] * 3
    assert DraftModel(walker, table).run([NEWLINE]) == [NEWLINE] * 3


def test_a_step_that_builds_on_a_missed_one_is_refused(walker):
    produce(walker, draft_update(START), [QUOTE])
    with pytest.raises(MissingMaskError):
        produce(walker, draft_update(START, 2), [QUOTE])


class DraftModel:
    """A drafter's fixed buffers."""

    def __init__(self, walker, table):
        device = walker.device
        self.logits = torch.zeros(2, len(PIECES), device=device)
        self.slots = torch.tensor([5, 7], device=device)
        self.step = torch.tensor(0, device=device)
        self.drafts = torch.zeros(2, 3, dtype=torch.int64, device=device)
        self.guide = lambda: walker.guide(self.logits, table, self.slots, self.step, self.drafts)

    def run(self, liked, others=0.0):
        """It likes the first of `liked` best. Gives the constrained request's drafts."""
        for step in range(3):
            self.step.fill_(step)
            self.logits.fill_(others)
            for rank, token in enumerate(liked):
                self.logits[:, token] = 9 - rank
            self.guide()
            self.drafts[:, step] = self.logits.argmax(dim=1)
        assert self.drafts[0].tolist() == liked[:1] * 3
        return self.drafts[1].tolist()


def test_a_draft_model_picks_among_allowed_tokens_and_is_told_the_rest(walker, table):
    produce(walker, draft_update(START), [QUOTE])
    assert DraftModel(walker, table).run([NEWLINE, B_QUOTE]) == [B_QUOTE, COMMA, X]


def test_a_draft_model_that_knows_no_allowed_token_gets_the_guess(walker, table):
    produce(walker, draft_update(START), [QUOTE])
    model = DraftModel(walker, table)
    assert model.run([NEWLINE], others=-torch.inf) == [QUOTE_COMMA, X, NEWLINE]


def test_padding_is_left_alone(walker, table):
    produce(walker, draft_update(START), [QUOTE])
    model = DraftModel(walker, table)
    model.slots[1] = -1
    assert model.run([NEWLINE]) == [NEWLINE] * 3


def test_launches_that_were_recorded_once_serve_every_draft(walker, table, monkeypatch):
    """As a CUDA graph replays them: the same kernels and arguments, and no Python between."""
    model = DraftModel(walker, table)
    launches = []

    class Recorder:
        def __init__(self, kernel):
            self.kernel = kernel

        def __getitem__(self, grid):
            return lambda *args, **kwargs: launches.append((self.kernel[grid], args, kwargs))

    for name in ("advance", "guide"):
        monkeypatch.setattr(kernels, name, Recorder(getattr(kernels, name)))
    model.guide()  # before any step
    model.guide = lambda: [launch(*args, **kwargs) for launch, args, kwargs in launches]
    produce(walker, draft_update(START), [QUOTE])
    assert model.run([NEWLINE, B_QUOTE]) == [B_QUOTE, COMMA, X]


@pytest.mark.gpu
def test_a_cuda_graph_serves_every_draft(device, walker, table):
    if device.type == "cpu":
        pytest.skip("needs CUDA")
    model = DraftModel(walker, table)
    model.guide()  # compiles
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        model.guide()
    model.guide = graph.replay
    produce(walker, draft_update(START), [QUOTE])
    assert model.run([NEWLINE, B_QUOTE]) == [B_QUOTE, COMMA, X]


@pytest.mark.gpu
def test_a_step_does_not_wait_for_the_device(device, walker, table):
    if device.type == "cpu":
        pytest.skip("needs CUDA")
    model = DraftModel(walker, table)
    counts = torch.ones(2, dtype=torch.int64, device=device)
    changes = [STRING + at.GUESS], [QUOTE]
    torch.cuda.set_sync_debug_mode("error")
    try:
        for step in (draft_update(START), draft_update(START, 1, changes)):
            walker.locate(step, [1], model.drafts, counts)
            walker.improve(model.drafts, counts[:, None])
            model.guide()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert model.drafts[0].tolist() == [0] * 3


@pytest.mark.parametrize(("tokens", "drafts", "requests"), [(9, 1, 1), (300, 8, 4), (8200, 3, 3)])
def test_random_automata_give_the_reference_result(device, tokens, drafts, requests):
    rng = np.random.default_rng(tokens)
    spellings = spell([rng.bytes(rng.integers(4)) for _ in range(tokens)], {0})
    sizes = Sizes(2**20, tokens, requests, drafts + 1)
    walker, table = Walker(sizes, spellings, device), DeviceTable(sizes, device)
    for seed in range(4):
        trial = check.Trial(walker, spellings, seed)
        assert trial.improves()
        assert trial.guides(table, (torch.float32, torch.float16)[seed % 2])


@pytest.mark.parametrize("name", ["locate", "improve", "advance", "guide"])
def test_the_check_at_start_up_finds_a_kernel_that_does_nothing(device, name, monkeypatch):
    class Idle:
        def __getitem__(self, grid):
            return lambda *args, **kwargs: None

    sizes = SIZES._replace(requests=4)
    walker, table = Walker(sizes, SPELLINGS, device), DeviceTable(sizes, device)
    trial = check.Trial(walker, SPELLINGS)
    monkeypatch.setattr(kernels, name, Idle())
    agrees = trial.improves if name == "improve" else lambda: trial.guides(table, torch.float32)
    assert "differs" in fault_of(agrees, walker.forget, walker.device)
