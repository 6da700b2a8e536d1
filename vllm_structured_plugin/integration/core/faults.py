"""Sends every mask again after a fault, since vLLM's fault tolerance drops the failed step."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from vllm_structured_plugin.integration.compat import patch_points, patching
from vllm_structured_plugin.integration.core import handover

if TYPE_CHECKING:
    from vllm.v1.fault_tolerance.engine_core_sentinel import EngineCoreSentinel


@patching.replaces(patch_points.FAULT)
def _on_fault(stock: Callable[[EngineCoreSentinel], None], sentinel: EngineCoreSentinel) -> None:
    if manager := handover.manager_of(sentinel.engine):
        manager.resend_masks()
    stock(sentinel)
