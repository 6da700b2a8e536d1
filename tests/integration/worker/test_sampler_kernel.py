"""Our rows, through vLLM's own kernel on CUDA."""

from types import SimpleNamespace

import pytest
import torch

from harness.text import allowed, record


@pytest.mark.gpu
def test_vllms_kernel_leaves_exactly_the_allowed_logits(core):
    from vllm.v1.worker.gpu.structured_outputs import StructuredOutputsWorker

    device, vocabulary = torch.device("cuda"), core.config.model_config.get_vocab_size()
    worker = StructuredOutputsWorker(8, vocabulary, device, mask_stride=4)
    request, tokens = (
        core.start({"json": record(a={"type": "string"})}),
        core.encode('{"a": "x y z"}'),
    )
    # An unconstrained request with one logit comes first in the batch.
    batch = SimpleNamespace(
        req_ids=["free", request.request_id],
        cu_num_logits=torch.tensor([0, 1, 5], dtype=torch.int32, device=device),
    )
    for index, token in enumerate(tokens):
        rows, logits = (
            core.rows(request, tokens[index : index + 3]),
            torch.zeros(5, vocabulary, device=device),
        )
        worker.apply_grammar_bitmask(logits, batch, [request.request_id], rows)
        left = [row.isfinite().nonzero().flatten().tolist() for row in logits]
        assert left == [list(range(vocabulary)), *map(allowed, rows)]
        assert core.commit(request, [token])
