"""Beam search, which runs in the front end and so gets no masks from the engine core.

vLLM sends each step of each beam to the engine as an unconstrained request for one token, and picks
from its logprobs. It has two such loops, `offline` and `online`. Both get masks from `constraint`.
"""

from __future__ import annotations

from vllm_structured_plugin.integration.frontend.beam_search import offline, online


def install() -> None:
    offline.install()
    online.install()
