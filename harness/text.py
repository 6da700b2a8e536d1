"""Compiles constraints in this process, and runs them on a vocabulary of single bytes."""

import json
from functools import cache

import numpy as np

from vllm_structured_plugin.common.constraint import Constraint, JsonStyle
from vllm_structured_plugin.common.errors import RefusalError
from vllm_structured_plugin.common.options import Options
from vllm_structured_plugin.common.vocabulary import Vocabulary
from vllm_structured_plugin.compiler import translate
from vllm_structured_plugin.runtime.runtime import Runtime
from vllm_structured_plugin.runtime.table import Table

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # for the tests that need real tokens
END = 256  # the stop token, which follows the tokens of the bytes
# A random walk often prefers one of these: the first so that it ends, and the second so that it
# writes the keys and values that the tests' schemas name.
_CLOSERS = frozenset([*b'"]},:<>', END])
_FAMILIAR = frozenset(b"ab01")


@cache
def table():
    return Table(Vocabulary.of_bytes(), 2**25, Options().mask_budget_ms)


@cache
def _runtime():
    return Runtime(table())


def record(**properties):
    """The schema of an object with just these keys."""
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def tag(form):
    return {"type": "structural_tag", "format": form}


def allowed(row):
    """The tokens whose bits are set in a mask."""
    return np.flatnonzero(np.unpackbits(row.view(np.uint8), bitorder="little")).tolist()


def tokens_needed(matcher):
    """Return the tokens that it takes to complete the output and end it."""
    return matcher.ask(matcher.table.tokens_needed, if_failed=0)


def mask(matcher):
    """For the matcher's next token."""
    row = np.zeros(matcher.vocabulary.words, np.int32)
    matcher.fill(row)
    assert matcher.failure is None, matcher.failure
    return row


def json_style(*, strict_key_order=None, any_key_order=False, **fields):
    """Return a JsonStyle whose key order is the one that a server with these options picks."""
    options = Options(
        schema_reading="intended" if fields.get("intended") else "literal",
        strict_key_order=strict_key_order,
        any_key_order=any_key_order,
    )
    return JsonStyle(key_order=options.key_order, **fields)


class Language:
    """The outputs that a constraint allows. `text in language` asks about one."""

    def __init__(self, kind, spec, *, limits=None, steerable=False, **style):
        text = spec if isinstance(spec, str) else json.dumps(spec)
        constraint = Constraint(kind, text, json_style(**style), steerable)
        limits = (limits or Options()).compile_limits
        translation = translate.translate(constraint, limits, table().vocabulary)
        self.program = translation.target
        self.dropped = translation.dropped
        self.changes = translation.changes

    def matcher(self, budget=None):
        return _runtime().matcher(self.program, frozenset({END}), budget)

    def __contains__(self, text):
        return self.matcher().accept([*text.encode(), END])

    def sample(self, rng, longest=300):
        """A random output, or None if it ran too long. No walk may meet a dead end."""
        matcher = self.matcher()
        for _ in range(longest):
            candidates = allowed(mask(matcher))
            assert candidates, f"dead end after {bytes(matcher.tokens)}"
            preferred = sorted(rng.choice((_CLOSERS, _FAMILIAR)).intersection(candidates))
            if preferred and rng.random() < 0.6:
                candidates = preferred
            token = rng.choice(candidates)
            if token == END:
                return bytes(matcher.tokens)
            assert matcher.accept([token])
        return None


def refused(kind, spec, **settings):
    """The RefusalError for a constraint that must be refused."""
    try:
        Language(kind, spec, **settings)
    except RefusalError as error:
        return error
    raise AssertionError(f"this {kind} is not refused: {spec!r:.300}")
