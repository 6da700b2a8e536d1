"""Settles what the workers are sent: ids or whole rows, and the map of drafts or none."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

from vllm_structured_plugin.config import DRAFT_METHOD
from vllm_structured_plugin.errors import OptionError
from vllm_structured_plugin.integration.core.manager import PluginManager
from vllm_structured_plugin.integration.shared import patching, readiness, selection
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
    config = engine.vllm_config
    obstacles = readiness.Obstacles()
    if selection.sends_ids(config) or selection.sends_map(config):
        obstacles = readiness.first_of(engine.collective_rpc(readiness.obstacles_of))
    _settle_masks(manager, obstacles.to_ids)
    if selection.sends_map(config):
        _settle_map(manager, obstacles.to_map)


def _settle_masks(manager: PluginManager, obstacle: str | None) -> None:
    options = manager.service.options
    if options.send_masks_as == "rows":
        logger.info('Masks go to the workers as whole rows, as "send_masks_as" asks.')
    elif obstacle:
        manager.send_whole_rows()
        logger.warning("Masks go to the workers as whole rows, since %s.", obstacle)
    else:
        size_mib = options.device_table_bytes / 2**20
        logger.info("Masks go to the workers as ids, into a table of %g MiB on each.", size_mib)


def _settle_map(manager: PluginManager, obstacle: str | None) -> None:
    is_guiding = manager.service.options.guide_drafts
    if obstacle is None:
        manager.send_map(with_masks=is_guiding)
        logger.info("Drafts follow the grammar.")
    elif is_guiding:
        raise OptionError(f'Option "guide_drafts" cannot work here, since {obstacle}. Unset it.')
    else:
        logger.warning('The method "%s" drafts only by look-up, since %s.', DRAFT_METHOD, obstacle)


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
