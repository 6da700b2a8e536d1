"""The grammar libraries run in other processes, where a mask can be cut off."""

import gc
import time
from contextlib import closing

import numpy as np
import psutil
import pytest

from harness.text import END, allowed, mask
from tests.support.constraints import for_llguidance
from tests.support.seeds import seeded
from vllm_structured_plugin.common.errors import RefusalError
from vllm_structured_plugin.common.options import Options
from vllm_structured_plugin.common.vocabulary import Vocabulary
from vllm_structured_plugin.compiler.translate import Source
from vllm_structured_plugin.libraries.host import load_library
from vllm_structured_plugin.libraries.hosted import Libraries
from vllm_structured_plugin.runtime.library_matcher import LibraryMatcher
from vllm_structured_plugin.runtime.table.limits import TOO_COMPLEX
from vllm_structured_plugin.runtime.work import time_limit

BYTES = Vocabulary.of_bytes()
BRACKETS = 'start: item*\nitem: "(" item* ")" | "[" /[ab]+/ "]"'
# After "!1", a mask takes llguidance many seconds, and xgrammar longer with each letter.
ANY_ORDER = " | ".join(f"/[^!]/ rest::set_bit({bit}) %if bit_clear({bit})" for bit in range(60))
STALLS = {
    "llguidance": f'start: "one two" | "!1" rest::0\nrest::_ : "" | {ANY_ORDER}',
    "xgrammar": 'root ::= "one two" | "!1" (" "? [a-z]+){1,100} | "?" a\na[max_tokens=5] ::= "a"',
}


@pytest.mark.parametrize("grammar", STALLS.values(), ids=STALLS)
def test_a_mask_that_would_stall_ends_only_its_own_request(core, grammar):
    constraint = {"grammar": grammar}
    bystander = core.start(constraint, "one")
    before = core.allowed(bystander)
    culprit = core.start(constraint)
    for token in core.encode("!1" + " international" * 20):
        core.rows(culprit)
        if not core.commit(culprit, [token]):
            break
    assert culprit.structured_output_request.grammar.matcher.failure == TOO_COMPLEX
    assert core.commit(bystander, core.encode(" two"))
    assert core.allowed(bystander) == [core.eos]
    assert core.allowed(core.start(constraint, "one")) == before


def matcher_of(request):
    return request.structured_output_request.grammar.matcher


def test_the_samples_of_a_request_are_cut_off_once(core):
    constraint = {"grammar": STALLS["llguidance"]}
    bystander = core.start(constraint, "one", request_id="0_other")
    samples = [core.start(constraint, "!1", request_id=f"{n}_parent") for n in range(4)]
    template = matcher_of(bystander)._native._native
    generation = template.generation
    core.batch_rows({request.request_id: request for request in [*samples, bystander]}, {})
    assert [matcher_of(sample).failure for sample in samples] == [TOO_COMPLEX] * 4
    assert template.generation == generation + 1
    assert matcher_of(bystander).failure is None


def test_a_long_list_of_names_is_served(core):
    names = " | ".join(f'"n{number}x"' for number in range(3000))
    assert core.takes(
        {"grammar": for_llguidance(f'start: "city: " name\nname: {names}')}, "city: n2999x"
    )


@pytest.fixture(scope="module")
def hosted():
    with closing(Libraries(BYTES, Options().compile_limits, cache_bytes=0)) as libraries:
        libraries.mask_limit = time_limit(10)
        yield libraries


def lark(grammar):
    return Source("llguidance", "lark", grammar)


def new_matcher(template):
    return LibraryMatcher(template.matcher(), BYTES, frozenset({END}))


def test_a_hosted_matcher_answers_as_one_in_this_process_does(hosted):
    ours = new_matcher(hosted.load(lark(BRACKETS)))
    judge = new_matcher(load_library("llguidance", BYTES).load(BRACKETS, "lark"))
    rng = seeded()
    for _ in range(1000):
        action = rng.choice(["fill", "accept", "accept", "accept", "ask", "rollback"])
        if action == "fill":
            assert allowed(mask(ours)) == allowed(mask(judge))
        elif action == "accept":
            tokens = rng.choices([*b"(()[]ab", END], k=rng.randint(1, 2))
            assert ours.accept(tokens) == judge.accept(tokens)
        elif action == "ask":
            assert ours.is_complete == judge.is_complete
        else:
            count = rng.randint(1, 2)
            ours.rollback(count)
            judge.rollback(count)


def test_a_compile_is_stopped_at_its_deadline(hosted):
    slow = Source(
        "xgrammar", "gbnf", "root ::= " + " ".join(f'[^{n}]* "{n}"' for n in range(10**5))
    )
    with pytest.raises(RefusalError, match="compile_timeout_s"):
        hosted.load(slow, max_cpu_s=0.2)
    assert new_matcher(hosted.load(Source("xgrammar", "gbnf", 'root ::= "a"'))).accept(b"a")


def load_with_processes(hosted):
    """A native grammar, and its keeper and runner."""
    hosted.load(lark(BRACKETS))  # starts the host
    before = set(psutil.Process().children(recursive=True))
    template = hosted.load(lark(BRACKETS))
    mask(new_matcher(template))
    started = set(psutil.Process().children(recursive=True)) - before
    (runner,) = (process for process in started if process.parent() in started)
    return template, runner.parent(), runner


def test_a_grammars_processes_end_with_it(hosted):
    template, keeper, runner = load_with_processes(hosted)
    del template
    gc.collect()
    assert psutil.wait_procs([keeper, runner], timeout=60)[1] == []


def test_a_grammar_whose_process_is_killed_is_loaded_again(hosted):
    template, _, runner = load_with_processes(hosted)
    runner.kill()
    matcher = new_matcher(template)
    assert not matcher.accept(b"(")
    assert "Try again" in matcher.failure
    for _ in range(6000):
        if new_matcher(template).accept(b"("):
            return
        time.sleep(0.01)
    pytest.fail("it was not loaded again")


def test_a_bystander_may_take_longer_than_the_limit_to_read_its_output_again(hosted, monkeypatch):
    monkeypatch.setattr(hosted, "mask_limit", time_limit(2))
    grammar = STALLS["llguidance"].replace('"one two"', "digit*") + '\ndigit: "0" | "1"'
    template = hosted.load(lark(grammar))
    bystander, culprit = new_matcher(template), new_matcher(template)
    for _ in range(15_000):
        assert bystander.accept(b"0")
    assert culprit.accept(b"!1")
    while not culprit.failure:
        culprit.fill(np.zeros(BYTES.words, np.int32))
        culprit.accept(b"a")
    assert culprit.failure == TOO_COMPLEX
    assert allowed(mask(bystander)) == [*b"01", END]
