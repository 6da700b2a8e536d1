"""The rows that are copied before the masks are those of the requests that ask."""

import numpy as np
import pytest
import torch

from vllm_structured_plugin.device.rows import copy_of, rows_of

MAX_COUNTS = np.array([3, 1, 3, 2], np.int32)


def starts(counts, device):
    return torch.tensor([0, *np.cumsum(counts)], dtype=torch.int32, device=device)


@pytest.mark.parametrize(
    ("counts", "rows"),
    [([3, 1, 3, 2], [0, 1, 2, 7, 8]), ([2, 1, 1, 1], [0, 1, 1, 4, 4])],
    ids=["all drafts", "the device has trimmed some"],
)
def test_only_the_rows_of_these_requests(device, counts, rows):
    assert rows_of([0, 3], MAX_COUNTS, starts(counts, device)).tolist() == rows


def test_a_copy_keeps_the_stride_and_outlasts_the_mask(device):
    logits = torch.arange(32.0, device=device).view(4, 8)[:, :3]
    copied = copy_of(logits, torch.tensor([3, 1], device=device))
    logits.fill_(-torch.inf)
    assert copied.tolist() == [[24, 25, 26], [8, 9, 10]]
    assert copied.stride() == logits.stride()


def test_nothing_is_read_back(monkeypatch):
    """A tensor on the meta device has no values, so reading one raises."""
    monkeypatch.setattr(f"{rows_of.__module__}.upload", lambda *_: None)  # it would pin memory
    rows = rows_of([0, 3], MAX_COUNTS, starts(MAX_COUNTS, "meta"))
    assert copy_of(torch.empty(9, 100, device="meta"), rows).shape == (5, 100)
