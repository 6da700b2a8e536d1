"""The speculator of the method `grammar`: vLLM's look-up kernels, and then ours."""

from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode

from harness.core import Core
from harness.text import record
from vllm_structured_plugin.cli.demo import has_gpu
from vllm_structured_plugin.device.drafting.walker import Walker, spell
from vllm_structured_plugin.device.table import Sizes
from vllm_structured_plugin.integration.worker.speculator import GrammarSpeculator

DEVICE = torch.device("cuda" if has_gpu() else "cpu")
SCHEMA = {"json": record(name={"type": "string"}, favourite_colour={"type": "string"})}
WIDTH = 3


class NoReads(TorchFunctionMode):
    """Fails on whatever would make the host wait for a GPU.

    On the CPU nothing waits, so this goes by the names of the calls. `numpy` is not among them,
    since on a GPU it raises.
    """

    READS = frozenset(
        "item tolist cpu nonzero unique masked_select equal __bool__ __int__ __index__ "
        "__float__ __array__ __iter__ __contains__".split()
    )

    def __torch_function__(self, function, types, args=(), kwargs=None):
        arguments = [*args, *(kwargs or {}).values()]
        name = function.__name__
        to_host = name == "to" and any(str(argument) == "cpu" for argument in arguments[1:])
        assert name not in self.READS and not to_host, f"{name} reads from the device"
        return function(*args, **(kwargs or {}))


@pytest.fixture(autouse=True)
def kernels_run_on_the_device(monkeypatch):
    """Triton's interpreter reads their tensors on the host, which a GPU would not."""
    from triton.runtime.interpreter import GridExecutor

    launch = GridExecutor.__call__

    def unwatched(*args, **kwargs):
        with torch._C.DisableTorchFunction():
            return launch(*args, **kwargs)

    monkeypatch.setattr(GridExecutor, "__call__", unwatched)


@pytest.fixture(scope="module")
def drafting():
    with Core(drafts=WIDTH, batch=2) as started:
        started.config.speculative_config.prompt_lookup_min = 1
        started.manager.send_draft_automaton()
        yield started


def propose(core, prompt, head, last):
    """The drafts of a constrained request and of a free one. Only the device has seen `last`."""
    vocabulary = core.manager.service.vocabulary
    request = core.start(SCHEMA, head, prompt=prompt)
    core.manager.resend_masks()
    step = core.manager.grammar_bitmask({"a": request}, ["a"], {}).draft_update

    new_tokens = core.encode(last)
    sequence = [*request.all_token_ids, *new_tokens]
    tokens = torch.zeros((2, 1024), dtype=torch.int32, device=DEVICE)
    tokens[:, : len(sequence)] = torch.tensor(sequence)
    lengths = torch.full((2,), len(sequence), dtype=torch.int32, device=DEVICE)
    states = SimpleNamespace(
        all_token_ids=SimpleNamespace(gpu=tokens), total_len=SimpleNamespace(gpu=lengths)
    )
    speculator = GrammarSpeculator(core.config, DEVICE, states)
    sizes = Sizes(0, len(vocabulary.pieces), 2, WIDTH + 1)
    speculator.walker = Walker(sizes, spell(vocabulary.pieces, vocabulary.special), DEVICE)
    batch = SimpleNamespace(num_reqs=2, idx_mapping=torch.arange(2, device=DEVICE))
    sampled = torch.tensor([new_tokens] * 2, device=DEVICE)
    counts = torch.full((2,), len(new_tokens), dtype=torch.int32, device=DEVICE)
    latest = sampled[:, -1].contiguous()

    with NoReads():
        speculator.walker.locate(step, [0], sampled, counts)
        drafts = speculator.propose(batch, *[None] * 4, counts, None, latest, None, None, None)
    return [core.tokenizer.decode(line) for line in drafts.tolist()]


def test_propose_drafts_from_the_grammar_and_reads_nothing_from_the_device(drafting):
    constrained, free = propose(drafting, "Ann Lee\nis here", '{"name":', ' "Ann')
    assert constrained == ' Lee", "'
    assert free == " Lee\nis"


def test_a_token_that_repeats_is_told_from_a_look_up_that_found_nothing(drafting):
    assert propose(drafting, "Hi", '{"name": "', " so so")[0] == " so so so"
    assert propose(drafting, "Hi", '{"name": "', " so")[0].startswith('", "')


@pytest.mark.parametrize("read", [torch.Tensor.tolist, torch.Tensor.cpu, bool])
def test_a_read_would_be_noticed(read):
    with pytest.raises(AssertionError, match="reads from the device"), NoReads():
        read(torch.ones(1, device=DEVICE))
