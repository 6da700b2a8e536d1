"""The samples of one request share the mask table's work limit, and so does a crowded step."""

from harness.text import END, Language
from vllm_structured_plugin.common.vocabulary import Vocabulary
from vllm_structured_plugin.runtime.batch.fill import Filler, Step
from vllm_structured_plugin.runtime.runtime import Runtime
from vllm_structured_plugin.runtime.table import Table
from vllm_structured_plugin.runtime.table.limits import TOO_CROWDED
from vllm_structured_plugin.runtime.work import SampleGroup

SAMPLES = 40


def failures(group):
    """Of one step, in which each sample's mask costs a little over the work limit."""
    table = Table(Vocabulary.of_bytes(), 2**24, mask_budget_ms=0.003)
    programs = [Language("regex", f"a{number}|b-|c_|d!").program for number in range(SAMPLES + 1)]
    *samples, bystander = (
        Runtime(table).matcher(program, frozenset({END})) for program in programs
    )
    for sample in samples if group else ():
        sample.join(group)
    matchers = [*samples, bystander]
    Filler(table, len(matchers), 0, 2**20).fill(Step(matchers, [()] * len(matchers), {}))
    assert bystander.failure is None
    return sum(sample.failure is not None for sample in samples)


def test_slow_masks_add_up_within_a_group_and_only_there():
    assert failures(None) == 0
    assert SAMPLES - 15 <= failures(SampleGroup()) < SAMPLES


def ended_in_a_crowd(size, mask_budget_ms):
    """Over 60 steps, in which each mask is new and costs as much. A bystander's are all known."""
    table = Table(Vocabulary.of_bytes(), 2**26, mask_budget_ms)
    programs = [Language("regex", f"{'[ab]' * 60}{number}").program for number in range(size)]
    programs.append(Language("regex", "a*").program)
    matchers = [Runtime(table).matcher(program, frozenset({END})) for program in programs]
    filler = Filler(table, len(matchers), 0, 2**20)
    for _ in range(60):
        filler.fill(Step(matchers, [()] * len(matchers), {}))
        for matcher in matchers:
            matcher.accept([ord("a")])
    assert matchers[-1].failure is None
    return {matcher.failure for matcher in matchers[:-1]}


def test_a_crowd_may_not_do_what_one_request_may_not():
    just_enough = 0.0017
    assert ended_in_a_crowd(5, just_enough) == {None}
    assert ended_in_a_crowd(100, just_enough) == {TOO_CROWDED}
    assert ended_in_a_crowd(400, 5 * just_enough) == {None}
