"""The planner against made-up GPUs, of which it is told nothing but their steps' times."""

import random

import pytest

from vllm_structured_plugin.drafts.acceptance import UNGUIDED
from vllm_structured_plugin.drafts.planner import SAMPLE_SIZE, Plan, Planner

MOST = 8
GRAPHS = {8: 56, 4: 102, 2: 170, 0: 1024}
PROMPT_SHARE = 0.5  # tokens of prompts for each token of output
# The seconds to read the weights, to compute one token, and to read one request's context.
GPUS = {
    "dense": (6e-3, 27e-6, 25e-6),
    "4-bit weights": (1.5e-3, 27e-6, 25e-6),
    "experts": (25e-3, 8e-6, 20e-6),
}


def record_request(rng):
    """A prospect, and how many drafts would be accepted."""
    prospect = rng.choice([0, 0, 0, 3, 5])
    return prospect, max(prospect, rng.choice([0, 0, 0, 0, 0, 6]))


def prose_request(rng):
    return UNGUIDED, int(rng.random() < 0.05)


def serve(plan_step, gpu, requests, traffic, steps=400, planner=None, pause_every=None):
    """The tokens a second, without the first quarter of the steps."""
    rng = random.Random(0)
    weights, per_token, per_request = GPUS[gpu]
    produced = elapsed = latest = 0
    for step in range(steps):
        plan = plan_step(requests)
        drafts = tokens = 0
        for index in range(requests):
            prospect, right = traffic(rng)
            is_sampled = index < SAMPLE_SIZE
            count = plan.most
            if plan.by_prospect and not (plan.is_probe and is_sampled):
                count = plan.by_prospect[prospect]
            drafts += count
            tokens += 1 + min(count, right)
            if planner and is_sampled and plan.most:
                planner.acceptance.add_prospects([prospect])
                planner.acceptance.add_outcome(prospect, count, min(count, right))

        prompts = round(latest * PROMPT_SHARE * rng.uniform(0, 2)) if step > 1 else 30 * requests
        latest = tokens
        total = requests + drafts + prompts
        seconds = max(weights, per_token * total) + per_request * requests
        if planner:
            pause = 0.3 if pause_every and step % pause_every == 0 else 0
            planner.costs.add(requests, total, prompts, seconds * rng.uniform(0.9, 1.1) + pause)
        if step >= steps // 4:
            produced += tokens
            elapsed += seconds
    return produced / elapsed


def planned(gpu, requests, traffic, planner=None, **settings):
    planner = planner or Planner(MOST, GRAPHS)
    return serve(planner.plan, gpu, requests, traffic, planner=planner, **settings)


def fixed(count, gpu, requests, traffic):
    return serve(lambda _: Plan(count), gpu, requests, traffic)


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("requests", [1, 32, 256])
@pytest.mark.parametrize("traffic", [record_request, prose_request])
def test_no_fixed_count_is_much_better_and_none_is_no_better(gpu, requests, traffic):
    speed = planned(gpu, requests, traffic)
    assert speed > 0.97 * fixed(0, gpu, requests, traffic)
    assert speed > 0.85 * max(fixed(count, gpu, requests, traffic) for count in (2, 4, 8))


def test_a_saturated_gpu_gains_from_the_sure_drafts():
    best_fixed = max(fixed(count, "dense", 256, record_request) for count in GRAPHS)
    assert planned("dense", 256, record_request) > 1.1 * best_fixed


@pytest.mark.parametrize(
    ("gpu", "requests", "steps", "gain"),
    [("dense", 256, 1200, 1.1), ("4-bit weights", 1, 2000, 1.5)],
)
def test_drafts_come_back_when_the_traffic_turns_from_prose_to_records(gpu, requests, steps, gain):
    planner = Planner(MOST, GRAPHS)
    planned(gpu, requests, prose_request, planner)
    assert min(planner.plan(requests).most for _ in range(2)) == 0
    speed = planned(gpu, requests, record_request, planner, steps=steps)
    assert speed > gain * fixed(0, gpu, requests, record_request)


def test_drafts_stop_at_once_when_the_load_jumps():
    planner = Planner(MOST, GRAPHS)
    planned("dense", 4, prose_request, planner)
    for _ in range(2):
        planner.costs.add(400, 8000, 7600, 8000 * 27e-6)  # the prompts of those that have come
    assert min(planner.plan(400).most for _ in range(2)) == 0


def test_pauses_of_the_host_do_not_mislead_it():
    speed = planned("dense", 256, prose_request, pause_every=7)
    assert speed > 0.97 * fixed(0, "dense", 256, prose_request)


def test_a_step_that_a_stall_made_look_short_does_not_mislead_it():
    planner = Planner(MOST, GRAPHS)
    planned("dense", 256, record_request, planner)
    planner.costs.add(256, 30_000, 29_744, 1e-3)
    for _ in range(3):
        planner.costs.add(256, 256, 0, 0.22)
        planner.costs.add(256, 8000, 7744, 1e-3)
    speed = planned("dense", 256, record_request, planner)
    assert speed > 1.1 * fixed(0, "dense", 256, record_request)


def test_without_a_clock_few_requests_get_drafts_and_many_get_none():
    most = {}
    for requests in (1, 512):
        planner = Planner(MOST, GRAPHS)
        for _ in range(2):
            planner.costs.add(requests, 2000, 2000 - requests, seconds=None)
        for step in range(40):
            planner.costs.add(requests, requests, 0, seconds=None)
            planner.acceptance.add_prospects([UNGUIDED] * 4)
            planner.acceptance.add_outcome(UNGUIDED, MOST, accepted=step % 4 == 0)
        most[requests] = planner.plan(requests).most
    assert most[1] > 0 == most[512]
