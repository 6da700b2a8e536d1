"""Lets a constrained request answer the scheduler's question of whether it stops."""

from __future__ import annotations

from vllm.v1.request import Request

from vllm_structured_plugin.integration.compat import patch_points, patching
from vllm_structured_plugin.integration.core.constrained_request import StopCheck, constrained


@patching.replaces(patch_points.CHECK_STOP)
def _check_stop(stock: StopCheck, request: Request, max_model_len: int) -> bool:
    ours = constrained(request)
    if ours and ours.checks_stops:
        return ours.check_stop(request, stock, max_model_len)
    return stock(request, max_model_len)
