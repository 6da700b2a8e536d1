"""The samples of one request share the mask table's work limit."""

from harness.text import END, Language
from vllm_structured_plugin.decoding.families import Family
from vllm_structured_plugin.decoding.fill import Filler, Step
from vllm_structured_plugin.decoding.table_cursor import TableCursor
from vllm_structured_plugin.table.table import Table
from vllm_structured_plugin.vocabulary import Vocabulary

SAMPLES = 40


def failures(family):
    """Of one step, in which each sample's mask costs a little over the work limit."""
    table = Table(Vocabulary.of_bytes(), 2**24, mask_budget_ms=0.003)
    programs = [Language("regex", f"a{number}|b-|c_|d!").program for number in range(SAMPLES + 1)]
    *samples, bystander = (TableCursor(table, program, frozenset({END})) for program in programs)
    for sample in samples if family else ():
        sample.join(family)
    cursors = [*samples, bystander]
    Filler(table, len(cursors), 0, 2**20).fill(Step(cursors, [()] * len(cursors), {}))
    assert bystander.failure is None
    return sum(sample.failure is not None for sample in samples)


def test_slow_masks_add_up_within_a_family_and_only_there():
    assert failures(None) == 0
    assert SAMPLES - 15 <= failures(Family()) < SAMPLES
