"""Leaves it to our compiler to judge a client's structural tag."""

from __future__ import annotations

from collections.abc import Callable

from vllm_structured_plugin.integration.compat import patch_points, patching


def install() -> None:
    patching.wrap(patch_points.TAG_PROBE, skip_probe)


def skip_probe(stock: Callable[[], bool | None]) -> bool:
    """Report success. vLLM would run the constraint on xgrammar, unguarded on the event loop."""
    return True
