"""Patches the few functions that notice the backend being selected, and starts it from there.

Every user of vLLM loads this file, so the rest of the plugin is imported only once it is needed.
"""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING

from vllm_structured_plugin.common.errors import OptionError
from vllm_structured_plugin.common.options import BACKEND, DRAFT_METHOD
from vllm_structured_plugin.integration.compat import (
    checks,
    features,
    installation,
    patch_points,
    patching,
)
from vllm_structured_plugin.integration.shared import logprobs, near_misses, selection
from vllm_structured_plugin.integration.startup import processes

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.engine.input_processor import InputProcessor
    from vllm.v1.structured_output import StructuredOutputManager
    from vllm.v1.worker.worker_base import WorkerWrapperBase

logger = logging.getLogger("vllm.structured_plugin")


@cache
def install() -> None:
    """Apply the patches, or raise IncompatibleVllmError."""
    installation.require(patch_points.CONFIG, patch_points.INPUT_PROCESSOR, patch_points.MANAGER)
    patching.wrap(patch_points.CONFIG, _configure)
    patching.wrap(patch_points.INPUT_PROCESSOR, _start_front_end)
    installation.import_all([patch_points.WORKER.module])
    if checks.of_patch_point(patch_points.WORKER) is None:
        patching.wrap(patch_points.WORKER, _start_worker)

    from vllm.v1.structured_output import StructuredOutputManager

    StructuredOutputManager.__new__ = _new_manager  # type: ignore[assignment]  # the patch
    _offer_draft_method()


def _offer_draft_method() -> None:
    """Register the method, or log why not, since vLLM would only call it unknown."""
    if loss := installation.loss_of(features.DRAFT_METHOD):
        logger.warning('The speculative method "%s" is not offered, since %s.', DRAFT_METHOD, loss)
        return
    from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method

    register_speculative_method(DRAFT_METHOD, f"{__package__}.draft_method.GrammarDraftConfig")


def _configure(stock: Callable[[VllmConfig], None], config: VllmConfig) -> None:
    if selection.drafts_from_grammar(config):
        from vllm_structured_plugin.integration.startup import draft_method

        draft_method.check(config)
        draft_method.add_schedule(config)  # before vLLM chooses the graphs to capture
    stock(config)
    is_selected = selection.is_selected(config)
    near_misses.check_config(config.additional_config, is_selected=is_selected)
    if is_selected:
        processes.note_config(config)
        options = selection.options_of(config)
        if options.logprobs_before_mask and selection.takes_constraints(config):
            logprobs.refuse_for(logprobs.obstacle(config))
        if options.guide_drafts and installation.loss_of(features.GUIDED_DRAFTS) is None:
            from vllm_structured_plugin.integration.startup import guided_drafts

            if obstacle := guided_drafts.obstacle(config):
                raise OptionError(f'Option "guide_drafts" {obstacle}')


def _start_front_end(
    stock: Callable[[InputProcessor, VllmConfig], None],
    processor: InputProcessor,
    vllm_config: VllmConfig,
) -> None:
    if not selection.is_selected(vllm_config):
        stock(processor, vllm_config)
        return
    # The config may have been made in another process. The constructor binds `process_inputs`.
    processes.start_front_end(vllm_config)
    stock(processor, vllm_config)

    from vllm_structured_plugin.integration.frontend import inputs

    inputs.start(processor)


def _start_worker(stock: Callable[[WorkerWrapperBase], None], wrapper: WorkerWrapperBase) -> None:
    stock(wrapper)
    config: VllmConfig | None = getattr(wrapper, "vllm_config", None)  # this runs for any backend
    # The worker has made its model runner by now. On another platform the GPU's might not load.
    has_gpu_runner = patch_points.SAMPLE.module in sys.modules
    if config is not None and selection.is_selected(config) and has_gpu_runner:
        processes.start_engine_process(config, "worker")


def _new_manager(
    cls: type[StructuredOutputManager],
    vllm_config: VllmConfig | None = None,
    *args: object,
    **kwargs: object,
) -> StructuredOutputManager:
    """Make our manager instead of vLLM's, if the backend is selected.

    `cls` may be another plugin's subclass, with any arguments. `copy.copy` passes none.
    """
    if vllm_config is None or not selection.is_selected(vllm_config):
        return object.__new__(cls)
    processes.start_engine_process(vllm_config, "core")

    from vllm_structured_plugin.integration.core.manager import PluginManager

    if issubclass(cls, PluginManager):
        return object.__new__(cls)
    if issubclass(PluginManager, cls):
        return object.__new__(PluginManager)
    raise OptionError(f'"{BACKEND}" cannot be combined with {cls.__qualname__}.')
