"""Times a manager on the steps of a decode whose outputs are known."""

import gc
import time
from typing import NamedTuple

from vllm_structured_plugin.table.bits import allows

ACCEPTANCE = 0.7


class Timing(NamedTuple):
    steps: list[float]  # seconds to fill and to accept, for each step
    full_steps: list[float]  # of those, the ones with every request still running
    rows: int
    admission: float  # seconds a request

    @property
    def per_row(self):
        return sum(self.steps) / self.rows


def script(output, width, rng):
    """(drafts, committed tokens) for each step. Wrong drafts come from elsewhere in the output."""
    steps, done = [], 0
    while done < len(output):
        right = next((n for n in range(width) if rng.random() > ACCEPTANCE), width)
        drafts = output[done : done + right] + rng.choices(output, k=width)
        steps.append((drafts[:width], output[done : done + right + 1]))
        done += right + 1
    return steps


def replay(core, jobs, rng, **sampling):
    manager, width = core.manager, core.config.num_speculative_tokens
    scripts = [script([*core.encode(job.text), core.eos], width, rng) for job in jobs]
    gc.collect()
    gc.freeze()  # as vLLM's engine does after start-up
    started = time.perf_counter()
    requests = [core.wait(core.submit(job.constraint, **sampling)) for job in jobs]
    admission = (time.perf_counter() - started) / len(jobs)
    by_id = {request.request_id: request for request in requests}
    steps, full_steps, rows, wrong = [], [], 0, 0
    for number in range(max(map(len, scripts))):
        live = [(r, *s[number]) for r, s in zip(requests, scripts, strict=True) if number < len(s)]
        keys = [request.request_id for request, _, _ in live]
        scheduled = {request.request_id: drafts for request, drafts, _ in live if drafts}
        started = time.perf_counter()
        masks = manager.grammar_bitmask(by_id, keys, scheduled)
        accepted = [manager.accept_tokens(request, tokens) for request, _, tokens in live]
        steps.append(time.perf_counter() - started)
        full_steps += steps[-1:] * (len(live) == len(jobs))
        rows += len(masks)
        assert all(accepted), "a valid output was rejected"
        wrong += sum(not allows(masks[n * (width + 1)], slot[2][0]) for n, slot in enumerate(live))
    # llguidance narrows some masks to one way of splitting the text.
    assert wrong <= 0.02 * rows, f"{wrong} of {rows} rows forbid the token that follows"
    return Timing(steps, full_steps, rows, admission)
