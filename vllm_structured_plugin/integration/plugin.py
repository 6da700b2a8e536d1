"""Start-up: a few triggers that notice the backend being selected, and then the other patches."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import cache
from typing import Any

from vllm_structured_plugin.config import BACKEND, DRAFT_METHOD
from vllm_structured_plugin.errors import IncompatibleVllmError, OptionError
from vllm_structured_plugin.integration import backend_name, seams, selection

logger = logging.getLogger("vllm.structured_plugin")


def install() -> None:
    try:
        backend_name.install()
        install_triggers()
    except IncompatibleVllmError as error:  # only those who select the backend are stopped by it
        logger.warning("%s", error)


@cache
def install_triggers() -> None:
    seams.wrap("vllm.config.vllm:VllmConfig.__post_init__", _configure, "self")
    seams.wrap(
        "vllm.v1.engine.input_processor:InputProcessor.__init__",
        _start_front_end,
        *("self", "vllm_config"),
    )
    seams.require("vllm.v1.structured_output:StructuredOutputManager", "vllm_config")
    seams.require("vllm.v1.structured_output:StructuredOutputManager").__new__ = _new_manager
    seams.require(
        "vllm.v1.worker.gpu.spec_decode.speculator_config:register_speculative_method",
        *("name", "config_cls"),
    )(DRAFT_METHOD, f"{__package__}.draft_method.GrammarDraftConfig")


def _configure(stock: Callable[..., None], config: Any) -> None:
    stock(config)
    if selection.is_selected(config):
        from vllm_structured_plugin.integration import validation

        selection.note(config)
        validation.install()
    if selection.drafts_from_grammar(config):
        from vllm_structured_plugin.integration import draft_method

        draft_method.check(config)


def _start_front_end(
    stock: Callable[..., None], processor: Any, vllm_config: Any, *args: Any, **kwargs: Any
) -> None:
    stock(processor, vllm_config, *args, **kwargs)
    if selection.is_selected(vllm_config):
        from vllm_structured_plugin.integration import front_end

        front_end.start(processor)


def _new_manager(cls: type, vllm_config: Any = None, *args: Any, **kwargs: Any) -> object:
    if selection.is_selected(vllm_config):
        from vllm_structured_plugin.integration.manager import PluginManager

        if not issubclass(cls, PluginManager):
            if not issubclass(PluginManager, cls):
                raise OptionError(f'"{BACKEND}" cannot be combined with {cls.__qualname__}.')
            cls = PluginManager
    return object.__new__(cls)
