"""Times a manager on the steps of a decode whose outputs are known."""

import gc
import time
from typing import NamedTuple

import numpy as np

from vllm_structured_plugin.runtime.table.bits import allows

ACCEPTANCE = 0.7  # the chance that a draft is right, if those before it are
# llguidance narrows some masks to one way of splitting the text, which may not be the tokenizer's.
_MAX_WRONG_ROWS = 0.02
_CHECK_EVERY = 8  # steps. Writing out whole rows empties the CPU's caches, as no engine does.


class Timing(NamedTuple):
    steps: list[float]  # seconds to fill and to accept, for each step
    full_steps: list[float]  # of those, the ones with every request still running
    rows: int
    admission: float  # seconds a request: the front end's validation, and then the engine's set-up

    @property
    def per_row(self):
        return sum(self.steps) / self.rows


class Step(NamedTuple):
    """Of one request."""

    drafts: list[int]
    committed: list[int]  # the drafts that are right, and one token more


def script(output, width, rng):
    """The steps that produce an output. Wrong drafts come from elsewhere in it."""
    steps = []
    done = 0
    while done < len(output):
        right = 0
        while right < width and rng.random() <= ACCEPTANCE:
            right += 1
        drafts = output[done : done + right] + rng.choices(output, k=width)
        steps.append(Step(drafts[:width], output[done : done + right + 1]))
        done += right + 1
    return steps


def replay(core, jobs, rng, deliver=None, **sampling):
    """Admit the jobs one after another, and then decode them as one batch.

    `deliver` takes each step's masks on to a worker, and returns the time when they were there.
    """
    manager = core.manager
    width = core.config.num_speculative_tokens
    scripts = [script([*core.encode(job.text), core.eos], width, rng) for job in jobs]
    gc.collect()
    gc.freeze()  # as vLLM's engine does after start-up

    started = time.perf_counter()
    admitted = [core.wait(core.submit(job.constraint, **sampling)) for job in jobs]
    admission = (time.perf_counter() - started) / len(jobs)

    requests = {request.request_id: request for request in admitted}
    step_seconds = []
    full_step_seconds = []
    rows = 0
    checked_rows = 0
    wrong_rows = 0
    for number in range(max(map(len, scripts))):
        running = {
            request_id: steps[number]
            for request_id, steps in zip(requests, scripts, strict=True)
            if number < len(steps)
        }
        # Prepared here, so that the time is the manager's alone.
        request_ids = list(running)
        drafts = {request_id: step.drafts for request_id, step in running.items() if step.drafts}
        commits = [(requests[request_id], step.committed) for request_id, step in running.items()]

        started = time.perf_counter()
        masks = manager.grammar_bitmask(requests, request_ids, drafts)
        seconds = (deliver(request_ids, masks) if deliver else time.perf_counter()) - started
        started = time.perf_counter()
        accepted = [manager.accept_tokens(request, tokens) for request, tokens in commits]
        seconds += time.perf_counter() - started

        assert all(accepted), "a valid output was rejected"
        step_seconds.append(seconds)
        if len(running) == len(jobs):
            full_step_seconds.append(seconds)
        masks = getattr(masks, "masks", masks)  # without the draft automaton
        rows += len(masks)
        if number % _CHECK_EVERY == 0:
            checked_rows += len(masks)
            first_rows = np.asarray(masks)[:: width + 1]
            for row, step in zip(first_rows, running.values(), strict=True):
                wrong_rows += not allows(row, step.committed[0])
        del masks  # or the next step could not use their buffer
    assert wrong_rows <= _MAX_WRONG_ROWS * checked_rows, f"{wrong_rows} rows forbid their token"
    return Timing(step_seconds, full_step_seconds, rows, admission)
