"""Leaves it to our compiler to judge a client's structural tag."""

from __future__ import annotations

from collections.abc import Callable

from vllm_structured_plugin.integration.compat import patch_points, patching


@patching.replaces(patch_points.TAG_PROBE)
def skip_probe(stock: Callable[[], bool | None]) -> bool:
    """Report success. vLLM would run the constraint on xgrammar, unguarded on the event loop."""
    return True
