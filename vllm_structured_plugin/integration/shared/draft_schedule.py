"""The `num_speculative_tokens_per_batch_size` of an engine that plans its own numbers of drafts.

vLLM captures CUDA graphs for each count in such a schedule, from one request to the end of that
count's range. So this one names the counts that the planner may give to a whole step.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm_structured_plugin.integration.compat import versions

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_MAX_GRAPH_TOKENS = 512  # vLLM's default
_MARK = 987_654_321  # where our last range ends, and no operator's does


def add(config: VllmConfig) -> None:
    speculation = config.speculative_config
    assert speculation is not None, "it has named the method"
    max_drafts = versions.verified_drafts(config)
    if max_drafts and speculation.num_speculative_tokens_per_batch_size is None:
        schedule = _schedule(max_drafts, config.scheduler_config.max_num_seqs)
        speculation.num_speculative_tokens_per_batch_size = schedule


def is_ours(config: VllmConfig) -> bool:
    """Return False if the operator has set a schedule, or vLLM has taken ours away."""
    speculation = config.speculative_config
    schedule = speculation and speculation.num_speculative_tokens_per_batch_size
    if not schedule:
        return False
    _, last, _ = schedule[-1]
    return last == _MARK


def _schedule(max_drafts: int, max_requests: int) -> list[tuple[int, int, int]]:
    """Each count needs a size of its own, so only one can have a graph for the fullest step."""
    counts = sorted({max_drafts, max_drafts // 2, max_drafts // 4, 0}, reverse=True)
    if max_requests * (1 + max_drafts) <= _MAX_GRAPH_TOKENS:
        counts.reverse()  # so small a server mostly has room for every draft
    *others, for_fullest = counts
    schedule = []
    first = 1
    for index, count in enumerate(others):
        last = min(max_requests - (len(others) - index), _MAX_GRAPH_TOKENS // (1 + count))
        last = max(last, first)
        if last < max_requests:
            schedule.append((first, last, count))
            first = last + 1
    return [*schedule, (first, _MARK, for_fullest)]
