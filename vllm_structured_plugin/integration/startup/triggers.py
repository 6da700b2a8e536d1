"""The few patches that notice the backend being selected, and then install their process's."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any

from vllm_structured_plugin.config import BACKEND, DRAFT_METHOD
from vllm_structured_plugin.errors import OptionError
from vllm_structured_plugin.integration.shared import near_misses, patching, requirements, selection
from vllm_structured_plugin.integration.shared.patch_points import Startup

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.renderers import BaseRenderer


@cache
def install() -> None:
    requirements.check(requirements.STARTUP)
    patching.wrap(Startup.CONFIG, _configure)
    patching.wrap(Startup.RENDERER, _start_renderer)
    patching.wrap(Startup.INPUT_PROCESSOR, _start_front_end)
    patching.check(Startup.MANAGER).__new__ = _new_manager
    from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method

    register_speculative_method(DRAFT_METHOD, f"{__package__}.draft_method.GrammarDraftConfig")


def _configure(stock: Callable[..., None], config: Any) -> None:
    stock(config)
    near_misses.check_config(config.additional_config, is_selected=selection.is_selected(config))
    if selection.is_selected(config):
        from vllm_structured_plugin.integration.frontend import validation

        selection.note(config)
        validation.install()
    if selection.drafts_from_grammar(config):
        from vllm_structured_plugin.integration.startup import draft_method

        draft_method.check(config)


def _start_renderer(
    stock: Callable[..., None],
    renderer: BaseRenderer,
    config: VllmConfig,
    *args: object,
    **kwargs: object,
) -> None:
    """Every front end has a renderer. `vllm launch render` has no engine or input processor."""
    if selection.is_selected(config):
        _install_tool_calls()
    stock(renderer, config, *args, **kwargs)


@cache
def _install_tool_calls() -> None:
    from vllm_structured_plugin.integration.frontend import tool_calls

    tool_calls.install()


def _start_front_end(
    stock: Callable[..., None], processor: Any, vllm_config: Any, *args: Any, **kwargs: Any
) -> None:
    if not selection.is_selected(vllm_config):
        stock(processor, vllm_config, *args, **kwargs)
        return
    from vllm_structured_plugin.integration.frontend import inputs

    inputs.install()  # first, since the constructor binds `process_inputs` for raw prompts
    stock(processor, vllm_config, *args, **kwargs)
    inputs.start(processor)


def _new_manager(cls: type, vllm_config: Any = None, *args: Any, **kwargs: Any) -> object:
    if selection.is_selected(vllm_config):
        from vllm_structured_plugin.integration.core.manager import PluginManager

        if not issubclass(cls, PluginManager):
            if not issubclass(PluginManager, cls):
                raise OptionError(f'"{BACKEND}" cannot be combined with {cls.__qualname__}.')
            cls = PluginManager
    return object.__new__(cls)
