"""Compiles constraints in this process, and runs them on a vocabulary of single bytes."""

import json
from functools import cache

import numpy as np
import pytest

from vllm_structured_plugin.compile import route
from vllm_structured_plugin.config import Options
from vllm_structured_plugin.constraint import Constraint, JsonStyle
from vllm_structured_plugin.decoding.table_cursor import TableCursor
from vllm_structured_plugin.errors import RefusalError
from vllm_structured_plugin.table.table import Table
from vllm_structured_plugin.vocabulary import Vocabulary

END = 256
_CLOSERS = frozenset([*b'"]},:<>', END])
_FAMILIAR = frozenset(b"ab01")


@cache
def table():
    return Table(Vocabulary.of_bytes(), 2**25, Options().mask_budget_ms)


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def tag(form):
    return {"type": "structural_tag", "format": form}


def allowed(row):
    return np.flatnonzero(np.unpackbits(row.view(np.uint8), bitorder="little")).tolist()


def mask(cursor):
    row = np.zeros(cursor.vocabulary.words, np.int32)
    cursor.fill(row)
    assert cursor.failure is None
    return row


class Language:
    def __init__(self, kind, spec, *, limits=None, steerable=False, **style):
        text = spec if isinstance(spec, str) else json.dumps(spec)
        constraint = Constraint(kind, text, JsonStyle(**style), steerable)
        found = route.translate(constraint, (limits or Options()).compile_limits)
        self.program, self.dropped = found.target, found.dropped

    def cursor(self):
        return TableCursor(table(), self.program, frozenset({END}))

    def __contains__(self, text):
        return self.cursor().accept([*text.encode(), END])

    def sample(self, rng, longest=300):
        """A random output, or None if it ran too long. No walk may meet a dead end."""
        cursor = self.cursor()
        for _ in range(longest):
            options = allowed(mask(cursor))
            assert options, f"dead end after {bytes(cursor.tokens)}"
            narrowed = sorted(rng.choice((_CLOSERS, _FAMILIAR)).intersection(options))
            token = rng.choice(narrowed if narrowed and rng.random() < 0.6 else options)
            if token == END:
                return bytes(cursor.tokens)
            assert cursor.accept([token])
        return None


def refused(kind, spec, **settings):
    with pytest.raises(RefusalError) as caught:
        Language(kind, spec, **settings)
    return caught.value
