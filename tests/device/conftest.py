"""These tests need no vLLM: `pytest --confcutdir tests/device tests/device`."""

import os

import pytest
import torch

HAS_CUDA = torch.cuda.is_available()
if not HAS_CUDA:
    os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported


@pytest.fixture
def device():
    """CUDA if there is one, and else Triton's interpreter."""
    return torch.device("cuda" if HAS_CUDA else "cpu")
