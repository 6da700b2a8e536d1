"""The few patches that notice the backend being selected, and then install their process's.

Every user of vLLM loads this file, so the rest of the plugin is imported only once it is needed.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Concatenate, ParamSpec

from vllm_structured_plugin.config import BACKEND, DRAFT_METHOD
from vllm_structured_plugin.errors import OptionError
from vllm_structured_plugin.integration.shared import near_misses, patching, requirements, selection
from vllm_structured_plugin.integration.shared.patch_points import Startup

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.renderers import BaseRenderer
    from vllm.tokenizers import TokenizerLike
    from vllm.v1.engine.input_processor import InputProcessor
    from vllm.v1.structured_output import StructuredOutputManager
    from vllm.v1.worker.worker_base import WorkerWrapperBase

_GPU_RUNNER = "vllm.v1.worker.gpu.model_runner"

_Rest = ParamSpec("_Rest")


@cache
def install() -> None:
    requirements.check(requirements.STARTUP)
    patching.wrap(Startup.CONFIG, _configure)
    patching.wrap(Startup.RENDERER, _start_renderer)
    patching.wrap(Startup.INPUT_PROCESSOR, _start_front_end)
    patching.wrap(Startup.WORKER, _start_worker)
    patching.check(Startup.MANAGER)

    from vllm.v1.structured_output import StructuredOutputManager
    from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method

    StructuredOutputManager.__new__ = _new_manager  # type: ignore[assignment]  # the patch
    register_speculative_method(DRAFT_METHOD, f"{__package__}.draft_method.GrammarDraftConfig")


def _configure(stock: Callable[[VllmConfig], None], config: VllmConfig) -> None:
    stock(config)
    is_selected = selection.is_selected(config)
    near_misses.check_config(config.additional_config, is_selected=is_selected)
    if is_selected:
        from vllm_structured_plugin.integration.frontend import validation

        options = selection.register_engine(config)
        validation.install()
        if options.guide_drafts:
            from vllm_structured_plugin.integration.startup import guided_drafts

            guided_drafts.check(config)
    if selection.drafts_from_grammar(config):
        from vllm_structured_plugin.integration.startup import draft_method

        draft_method.check(config)


def _start_renderer(
    stock: Callable[[BaseRenderer[TokenizerLike], VllmConfig, TokenizerLike | None], None],
    renderer: BaseRenderer[TokenizerLike],
    config: VllmConfig,
    tokenizer: TokenizerLike | None,
) -> None:
    """Every front end has a renderer. `vllm launch render` has no engine or input processor."""
    if selection.is_selected(config):
        _patch_rendering()
    stock(renderer, config, tokenizer)


@cache
def _patch_rendering() -> None:
    from vllm_structured_plugin.integration.frontend import stop_reasons, tool_calls

    stop_reasons.install_derenderer()
    tool_calls.install()


def _start_front_end(
    stock: Callable[Concatenate[InputProcessor, VllmConfig, _Rest], None],
    processor: InputProcessor,
    vllm_config: VllmConfig,
    *args: _Rest.args,
    **kwargs: _Rest.kwargs,
) -> None:
    if not selection.is_selected(vllm_config):
        stock(processor, vllm_config, *args, **kwargs)
        return
    from vllm_structured_plugin.integration.frontend import inputs

    inputs.install()  # first, since the constructor binds `process_inputs` for raw prompts
    stock(processor, vllm_config, *args, **kwargs)
    inputs.start(processor)


def _start_worker(stock: Callable[[WorkerWrapperBase], None], wrapper: WorkerWrapperBase) -> None:
    stock(wrapper)
    # The worker has made its model runner. On another platform the GPU's might not even load.
    config = wrapper.vllm_config
    if _GPU_RUNNER in sys.modules and (selection.sends_ids(config) or selection.sends_map(config)):
        from vllm_structured_plugin.integration.worker import runner

        runner.install()


def _new_manager(
    cls: type[StructuredOutputManager],
    vllm_config: VllmConfig | None = None,
    *args: object,
    **kwargs: object,
) -> StructuredOutputManager:
    """`cls` may be another plugin's subclass, with any arguments. A copy is made with none."""
    if vllm_config is None or not selection.is_selected(vllm_config):
        return object.__new__(cls)
    from vllm_structured_plugin.integration.core import patches
    from vllm_structured_plugin.integration.core.manager import PluginManager

    patches.install()
    if issubclass(cls, PluginManager):
        return object.__new__(cls)
    if issubclass(PluginManager, cls):
        return object.__new__(PluginManager)
    raise OptionError(f'"{BACKEND}" cannot be combined with {cls.__qualname__}.')
