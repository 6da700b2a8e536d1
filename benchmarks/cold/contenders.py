"""What is measured: vLLM's backends through its manager, and libraries through their own APIs.

A contender has `encode`, `eos` and `admit`. That takes a schema's text, and returns a function that
fills one mask, takes one token, and says whether the token was allowed.
"""

import sys
from contextlib import contextmanager
from importlib import import_module, metadata
from typing import NamedTuple

import numpy as np

from benchmarks.masks import BACKENDS

NAMES = (*BACKENDS, "plugin_api", "llguidance", "glrmask")
_INSTALL = {
    "llguidance": "uv pip install --target FOLDER llguidance, and pass --llguidance FOLDER",
    "glrmask": "uv pip install glrmask",
}


class Settings(NamedTuple):
    model: str
    reading: str  # the plugin's `schema_reading`
    llguidance: str | None = None  # a folder with another version than the one that vLLM pins


class ThroughVllm:
    def __init__(self, core):
        self.encode = core.encode
        self.eos = core.eos
        self._core = core

    def admit(self, schema):
        manager = self._core.manager
        request = self._core.wait(self._core.submit({"json": schema}))
        requests = {request.request_id: request}
        request_ids = list(requests)

        def step(token):
            manager.grammar_bitmask(requests, request_ids, {})
            return manager.accept_tokens(request, [token])

        return step


class _Library:
    """Each library gets the same tokens, and fills the same whole row."""

    def __init__(self, tokenizer):
        from vllm_structured_plugin.common.tokenizers import read_vocabulary

        self.eos = tokenizer.eos_token_id
        self._tokenizer = tokenizer
        self._vocabulary = read_vocabulary(tokenizer, None, None)
        self._row = np.zeros(self._vocabulary.words, np.int32)

    def encode(self, text):
        return self._tokenizer.encode(text, add_special_tokens=False)


class PluginApi(_Library):
    def __init__(self, tokenizer, reading):
        from vllm_structured_plugin import Compiler

        super().__init__(tokenizer)
        self._compiler = Compiler(tokenizer, schema_reading=reading)

    def admit(self, schema):
        matcher = self._compiler.compile(json=schema).matcher()
        row = self._row

        def step(token):
            matcher.fill_bitmask(row)
            return matcher.accept(token)

        return step


class Llguidance(_Library):
    def __init__(self, tokenizer):
        super().__init__(tokenizer)
        self._matcher_class = import_module("llguidance").LLMatcher
        size = len(self._vocabulary.pieces)
        self._tokens = import_module("llguidance.hf").from_tokenizer(tokenizer, size)

    def admit(self, schema):
        grammar = self._matcher_class.grammar_from_json_schema(schema)
        matcher = self._matcher_class(self._tokens, grammar, log_level=0)
        if matcher.is_error():
            raise ValueError(matcher.get_error())
        address, size = self._row.ctypes.data, self._row.nbytes

        def step(token):
            matcher.unsafe_compute_mask_ptr(address, size)
            return matcher.consume_token(token)

        return step


class Glrmask(_Library):
    def __init__(self, tokenizer):
        super().__init__(tokenizer)
        self._library = import_module("glrmask")
        vocabulary = self._vocabulary
        ordinary = {
            token: piece
            for token, piece in enumerate(vocabulary.pieces)
            if piece and token not in vocabulary.special
        }
        self._tokens = self._library.Vocab.from_id_to_bytes(ordinary)

    def admit(self, schema):
        state = self._library.Grammar.from_json_schema(schema).compile(self._tokens).start()
        row, eos = self._row, self.eos

        def step(token):
            state.fill_mask(row)
            # Its grammar for a schema has no stop token.
            return state.is_accepting() if token == eos else state.commit_token(token)

        return step


def label(name, settings):
    """Return the name of its row. Raises LookupError, with advice, if it is not installed."""
    if name in BACKENDS:
        return f"vLLM, {name}"
    if name == "plugin_api":
        return "the plugin's API"
    folders = [settings.llguidance] if name == "llguidance" and settings.llguidance else sys.path
    for installed in metadata.distributions(name=name, path=folders):
        return f"{name} {installed.version}"
    raise LookupError(f"{name} is not installed, and is skipped. To add it: {_INSTALL[name]}")


@contextmanager
def started(name, settings):
    """Call it in a new process, since it may change which llguidance is imported."""
    if name in BACKENDS:
        from harness.core import Core

        options = {"schema_reading": settings.reading} if name == "structured_plugin" else None
        with Core(settings.model, backend=name, options=options) as core:
            core.drops_repeats = True  # as in a server, where the reading allows that
            yield ThroughVllm(core)
        return

    if name == "llguidance" and settings.llguidance:
        assert name not in sys.modules, "the installed version has been imported"
        sys.path.insert(0, settings.llguidance)
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(settings.model)
    if name == "plugin_api":
        yield PluginApi(tokenizer, settings.reading)
    else:
        yield Llguidance(tokenizer) if name == "llguidance" else Glrmask(tokenizer)
