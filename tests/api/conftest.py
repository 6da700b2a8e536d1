import pytest
from transformers import AutoTokenizer

from harness.text import MODEL
from vllm_structured_plugin import Compiler


@pytest.fixture(scope="session")
def tokenizer():
    return AutoTokenizer.from_pretrained(MODEL, padding_side="left")


@pytest.fixture(scope="session")
def compiler(tokenizer):
    return Compiler(tokenizer)
