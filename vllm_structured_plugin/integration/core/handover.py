"""Settles what the workers are sent: ids or whole rows, and what may go with them."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

from vllm_structured_plugin.common.options import DRAFT_METHOD
from vllm_structured_plugin.integration.compat import features, installation, patch_points, patching
from vllm_structured_plugin.integration.core.manager import PluginManager
from vllm_structured_plugin.integration.shared import logprobs, selection, worker_reports
from vllm_structured_plugin.integration.shared.worker_reports import WorkerReport

if TYPE_CHECKING:
    from vllm.v1.engine.core import EngineCore

logger = logging.getLogger("vllm.structured_plugin")


def manager_of(engine: EngineCore) -> PluginManager | None:
    """Return None under another backend, and where there are no masks."""
    manager = engine.structured_output_manager
    has_masks = selection.takes_constraints(engine.vllm_config)
    return manager if has_masks and isinstance(manager, PluginManager) else None


@patching.replaces(patch_points.ASK_WORKERS)
def _ask_workers(stock: Callable[[EngineCore], None], engine: EngineCore) -> None:
    """vLLM calls this at start-up, once the manager is made, and again when it wakes from sleep."""
    stock(engine)
    manager = manager_of(engine)
    if manager is None or manager.is_handover_settled:
        return
    manager.is_handover_settled = True
    report = worker_reports.combined(engine.collective_rpc(worker_reports.report_of))
    if report.stride:
        manager.use_stride(report.stride)
    manager.logprobs_obstacle = report.logprobs_obstacle
    if manager.service.options.logprobs_before_mask:
        logprobs.refuse_for(report.logprobs_obstacle)
    if selection.tolerates_faults(engine.vllm_config) and (
        loss := installation.loss_of(features.FAULT_TOLERANCE)
    ):
        report = WorkerReport.of_obstacle(loss)
    _settle_masks(manager, report.ids_obstacle)
    if selection.sends_draft_automaton(engine.vllm_config):
        _settle_drafts(manager, report.drafts_obstacle)
    is_planning = selection.drafts_from_grammar(engine.vllm_config)
    if is_planning and installation.loss_of(features.DRAFT_COUNTS) is None:
        # The module of a feature that is lost may fail to import.
        from vllm_structured_plugin.integration.core import draft_counts

        draft_counts.start(engine, manager)


def _settle_masks(manager: PluginManager, obstacle: str | None) -> None:
    options = manager.service.options
    if options.send_masks_as == "rows":
        manager.send_whole_rows()
        logger.info('Masks go to the workers as whole rows, as "send_masks_as" asks.')
    elif obstacle:
        manager.send_whole_rows()
        logger.warning("Masks go to the workers as whole rows, since %s.", obstacle)
    else:
        manager.send_ids()
        size_mib = options.device_table_bytes / 2**20
        logger.info("Masks go to the workers as ids, into a table of %g MiB on each.", size_mib)


def _settle_drafts(manager: PluginManager, obstacle: str | None) -> None:
    """Drafts never change an answer, so the engine can do without their automaton."""
    is_guiding = manager.service.options.guide_drafts
    if obstacle is None:
        manager.send_draft_automaton(with_masks=is_guiding)
        logger.info("Drafts follow the grammar.")
    elif is_guiding:
        logger.warning('Option "guide_drafts" has no effect, since %s.', obstacle)
    else:
        logger.warning('The method "%s" drafts only by look-up, since %s.', DRAFT_METHOD, obstacle)
