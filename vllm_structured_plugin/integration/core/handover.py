"""Settles whether masks reach the workers as ids or as whole rows, and keeps the two in step."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

from vllm_structured_plugin.integration.core.manager import PluginManager
from vllm_structured_plugin.integration.shared import patching, readiness
from vllm_structured_plugin.integration.shared.patch_points import Core

if TYPE_CHECKING:
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.fault_tolerance.engine_core_sentinel import EngineCoreSentinel

logger = logging.getLogger("vllm.structured_plugin")


def install() -> None:
    patching.wrap(Core.ASK_WORKERS, _ask_workers)
    patching.wrap(Core.FAULT, _on_fault)


def _ask_workers(stock: Callable[[EngineCore], None], engine: EngineCore) -> None:
    """vLLM calls this at start-up, once the manager is made, and again when it wakes from sleep."""
    stock(engine)
    manager = _manager_of(engine)
    if manager is None or manager.is_handover_settled:
        return
    manager.is_handover_settled = True
    options = manager.service.options
    if options.send_masks_as == "rows":
        logger.info('Masks go to the workers as whole rows, as "send_masks_as" asks.')
        return
    obstacles: list[str | None] = engine.collective_rpc(readiness.obstacle_of)
    if obstacle := next(filter(None, obstacles), None):
        manager.send_whole_rows()
        logger.warning("Masks go to the workers as whole rows, since %s.", obstacle)
    else:
        size_mib = options.device_table_bytes / 2**20
        logger.info("Masks go to the workers as ids, into a table of %g MiB on each.", size_mib)


def _on_fault(
    stock: Callable[[EngineCoreSentinel, Exception], None],
    sentinel: EngineCoreSentinel,
    exc: Exception,
) -> None:
    if manager := _manager_of(sentinel.engine):
        manager.resend_masks()
    stock(sentinel, exc)


def _manager_of(engine: EngineCore) -> PluginManager | None:
    """None under another backend, and without a tokenizer, where there are no masks."""
    manager = engine.structured_output_manager
    has_tokenizer = not engine.vllm_config.model_config.skip_tokenizer_init
    return manager if has_tokenizer and isinstance(manager, PluginManager) else None
