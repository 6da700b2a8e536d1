"""Lists the tested versions of vLLM, and holds all that differs between them.

Each difference is told by what vLLM has and not by its number, so that it holds for later versions.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import vllm

if TYPE_CHECKING:
    from vllm.config import VllmConfig

TESTED = ("0.35.0", "0.36.0")

# A patch may read these parameters though vLLM lacks them. It then gets None.
OPTIONAL_PARAMETERS = frozenset(
    {
        # Since 0.36. Before that, all of `load_model` ran in one of sleep mode's memory pools.
        "runtime_allocation_context",
        # It only makes the front end's check of a budget more exact.
        "reasoning_parser_kwargs",
    }
)


def installed() -> str:
    return vllm.__version__


def is_tested() -> bool:
    """Return whether this version is tested. A suffix such as `+cu129` changes no code."""
    return installed().partition("+")[0] in TESTED


def verified_drafts(config: VllmConfig) -> int:
    """Return how many drafts a step verifies. Since 0.36, a prefill server may verify none."""
    return getattr(config, "num_spec_tokens_for_verification", config.num_speculative_tokens)
