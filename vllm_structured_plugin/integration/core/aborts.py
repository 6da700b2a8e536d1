"""Cancels the compile that an aborted request waits for. vLLM tells its manager of no abort."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Concatenate, ParamSpec

from vllm_structured_plugin.integration.core.manager import PluginManager
from vllm_structured_plugin.integration.shared import patching
from vllm_structured_plugin.integration.shared.patch_points import Core

if TYPE_CHECKING:
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.request import Request

_Rest = ParamSpec("_Rest")


def install() -> None:
    patching.wrap(Core.FINISH, _finish)


def _finish(
    stock: Callable[Concatenate[Scheduler, _Rest], list[Request]],
    scheduler: Scheduler,
    *args: _Rest.args,
    **kwargs: _Rest.kwargs,
) -> list[Request]:
    finished = stock(scheduler, *args, **kwargs)
    if isinstance(scheduler.structured_output_manager, PluginManager):
        for request in finished:
            structured = request.structured_output_request
            if structured is not None and isinstance(structured._grammar, Future):
                structured._grammar.cancel()
    return finished
