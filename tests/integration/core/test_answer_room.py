"""What `finish_within_budget` leaves to the answer of a model that would reason for ever."""

import json

import pytest

from harness.text import record
from tests.support.seeds import seeded
from tests.support.with_vllm import thinking
from vllm_structured_plugin.common.errors import OptionError
from vllm_structured_plugin.common.options import Options

NOTE = {"json": record(note={"type": "string"})}
BUDGET = 400


def reason_on(thinker, constraint, budget=BUDGET, **options):
    """A request whose reasoning the masks have ended, and the tokens that it has left."""
    request = thinker.start(
        constraint,
        prompt=thinking.START,
        max_tokens=budget,
        extra_args={"finish_within_budget": True, **options},
    )
    (word,), (end,) = thinker.encode(" so"), thinker.encode(thinking.END)
    while not request.structured_output_request.reasoning_ended:
        assert thinker.commit(request, [word if word in thinker.allowed(request) else end])
    return request, budget - request.num_output_tokens


@pytest.mark.parametrize(("options", "left"), [({}, 100), ({"answer_share": 0.6}, 240)])
def test_a_share_of_the_budget_is_kept(thinker, options, left):
    assert reason_on(thinker, NOTE, **options)[1] == left


def test_a_share_of_zero_keeps_only_the_shortest_answer(thinker):
    request, left = reason_on(thinker, NOTE, answer_share=0)
    assert left <= len(thinker.encode('{"note":""}')) + 1
    text = thinker.walk(request, seeded())
    assert json.loads(text[text.index("{") :]).keys() == {"note"}


def test_the_whole_budget_still_lets_reasoning_begin(thinker):
    _, left = reason_on(thinker, NOTE, budget=40, answer_share=1)
    assert 30 <= left < 39


@pytest.mark.parametrize(
    ("constraint", "longest"),
    [
        ({"choice": ["yes", "no", "cannot say"]}, "cannot say"),
        (
            {"json": record(a={"enum": ["x", "y z"]}, b={"type": "boolean"})},
            '{"a":"y z","b":false}',
        ),
    ],
)
def test_no_more_is_kept_than_the_longest_answer_can_use(thinker, constraint, longest):
    _, left = reason_on(thinker, constraint)
    assert len(longest) < left < 3 * len(longest)


def test_an_answer_after_cut_reasoning_is_free_and_marked(thinker):
    request, _ = reason_on(thinker, NOTE)
    answer = json.dumps({"note": "There is room for a whole sentence."})
    for token in [*thinker.encode(answer), thinker.eos]:
        assert token in thinker.allowed(request)
        assert thinker.commit(request, [token])
    assert request.stop_reason == "finish_within_budget"


def test_reasoning_that_ends_by_itself_is_not_marked(thinker):
    options = {"finish_within_budget": True}
    text = f'so so{thinking.END}{{"note": "a"}}'
    request = thinker.start(NOTE, text, prompt=thinking.START, extra_args=options)
    assert thinker.commit(request, [thinker.eos])
    assert request.stop_reason is None


@pytest.mark.parametrize("share", [-0.1, 25, "half", True, float("nan")])
def test_a_share_is_a_number_from_0_to_1(share):
    with pytest.raises(OptionError, match="must be a number from 0 to 1"):
        Options().for_request({"answer_share": share})
