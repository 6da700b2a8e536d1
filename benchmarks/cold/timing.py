"""Times one request, in the same way for every contender."""

import time
from typing import NamedTuple


class Timing(NamedTuple):
    """Of one request, in seconds."""

    to_first_mask: float  # by the clock, since other threads and processes may do the compiling
    masks: list[float]  # this thread's CPU time to fill each row, and to accept its token


def time_request(contender, job):
    """Return None if the contender refuses the schema, or rejects the text."""
    tokens = [*contender.encode(job.text), contender.eos]
    submitted = time.perf_counter()
    try:
        step = contender.admit(job.constraint["json"])
    except Exception:  # each refuses in its own way
        return None
    admission = time.perf_counter() - submitted

    masks = []
    for token in tokens:
        started = time.thread_time()
        is_accepted = step(token)
        masks.append(time.thread_time() - started)
        if not is_accepted:
            return None
    return Timing(admission + masks[0], masks)
