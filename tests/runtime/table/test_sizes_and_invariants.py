"""What happens at each fixed size, and when the table is called wrongly."""

import numpy as np
import pytest

from harness.text import allowed
from tests.support.handwritten_programs import instruction, program, read
from vllm_structured_plugin.common.vocabulary import Vocabulary
from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.runtime.batch.mirror import Mirror
from vllm_structured_plugin.runtime.table import DEAD, Table, TooComplexError
from vllm_structured_plugin.runtime.table.indexing import VocabularyTooLargeError
from vllm_structured_plugin.runtime.table.kernels import calls
from vllm_structured_plugin.runtime.table.kernels.data import scratch

BYTES = Vocabulary.of_bytes()
ENDS = frozenset({BYTES.eos})
NO_WORK_LIMIT_MS = 1e9
RETURN = instruction(op.RETURN)
ONLY_A = program([RETURN, read(op.VALUE, "a", then=0)], entry=5)


@pytest.fixture
def table():
    return Table(BYTES, 2**22, NO_WORK_LIMIT_MS)


def plan_for(state):
    plan = np.zeros((1, calls.DRAFTS), np.int64)
    plan[0, calls.STATE] = state
    plan[0, calls.TOKENS_LEFT] = op.UNLIMITED
    return plan


def allowed_in(table, state):
    row = np.zeros(table.vocabulary.words, np.int32)
    table.write_mask(state, op.UNLIMITED, row)
    return allowed(row)


def test_a_vocabulary_with_too_many_tokens_is_refused_at_start_up():
    vocabulary = Vocabulary((b"a",) * (2**21 + 1), frozenset(), 0)
    with pytest.raises(
        VocabularyTooLargeError, match="2,097,153 tokens, and the limit is 2,097,152"
    ):
        Table(vocabulary, 2**22, 10)


def test_a_vocabulary_whose_two_walks_would_not_fit_is_refused_at_start_up():
    # Its trie has 2.2 million nodes, and would fit. But one mask may walk most of it twice.
    pieces = tuple(b"%05d" % number + b'"' * 110 for number in range(20_000))
    with pytest.raises(VocabularyTooLargeError, match="trie nodes, and the limit is 4,194,304"):
        Table(Vocabulary(pieces, frozenset(), 0), 2**22, 10)


def test_a_table_too_large_for_its_ids_is_refused():
    with pytest.raises(ValueError, match="too large for 32-bit ids"):
        Table(BYTES, 2**34, 10)


def test_a_slice_of_which_the_vocabulary_has_no_token_allows_none():
    table = Table(Vocabulary((b"<end>", b"0", b"1", b"!"), frozenset({0}), 0), 2**22, 10)
    letters_or_zeros = [RETURN, read(op.VALUE, "az", then=5), read(op.ALSO, "0", then=5)]
    assert allowed_in(table, table.start(program(letters_or_zeros, entry=5), frozenset({0}))) == [1]


def test_a_closure_with_too_many_threads_fails_and_leaves_the_table_usable(table):
    def counting_to(limit):
        """Its closure has three threads for each count."""
        instructions = [
            RETURN,
            instruction(op.FORK, 15, then=10),
            instruction(op.COUNT, limit, 1, then=5),
            read(op.VALUE, "a", then=0),
        ]
        return program(instructions, entry=5)

    most = scratch.MAX_THREADS // 3 - 1
    with pytest.raises(TooComplexError):
        table.start(counting_to(most + 1), ENDS)
    assert allowed_in(table, table.start(counting_to(most), ENDS)) == [ord("a")]


def test_steering_plans_completions_up_to_its_limit_and_no_further():
    table = Table(BYTES, 2**28, NO_WORK_LIMIT_MS)
    length = scratch.MAX_COMPLETION_BYTES + 1
    letters = [read(op.VALUE, "a", then=op.WIDTH * index) for index in range(length)]
    start = table.start(program([RETURN, *letters], entry=op.WIDTH * length), ENDS)
    with pytest.raises(TooComplexError):
        table.tokens_needed(start)
    assert table.tokens_needed(table.step(start, ord("a"))) == scratch.MAX_COMPLETION_BYTES + 1


def test_tokens_outside_the_vocabulary_get_no_bit(table):
    outside = (-1, len(BYTES.pieces), 2**40)
    complete = table.step(table.start(ONLY_A, ENDS.union(outside)), ord("a"))
    assert allowed_in(table, complete) == [BYTES.eos]
    assert [table.advance(complete, token) for token in outside] == [DEAD] * 3


def test_nothing_leads_on_from_the_dead_state(table):
    assert table.step(DEAD, ord("a")) == DEAD
    assert table.advance(DEAD, BYTES.eos) == DEAD
    assert table.views[DEAD].readable == set()
    assert table.restore(table.save(DEAD)) == DEAD


def test_a_state_from_before_a_clearing_is_caught(table):
    stale = table.start(ONLY_A, ENDS)
    table.clear()
    with pytest.raises(AssertionError, match="not in the table"):
        table.advance(stale, ord("a"))
    with pytest.raises(AssertionError, match="not in the table"):
        allowed_in(table, stale)


@pytest.mark.parametrize(
    ("shape", "message"), [((0, BYTES.words), "more rows"), ((1, BYTES.words - 1), "not as wide")]
)
def test_rows_that_are_too_few_or_too_narrow_are_caught(table, shape, message):
    plan = plan_for(table.start(ONLY_A, ENDS))
    outbox = Mirror(table, 2**16, 1).outbox._replace(own_rows=np.zeros(shape, np.int32))
    with pytest.raises(AssertionError, match=message):
        table.fill(plan, outbox, 0, table.fuel)


def test_the_scratch_record_has_the_fields_that_its_protocol_describes():
    described = scratch.Scratch.__annotations__
    actual = {
        name: f"NDArray[np.{kind.base}]" if kind.shape else "int"
        for name, (kind, _) in scratch.SCRATCH.fields.items()
    }
    assert actual == described
