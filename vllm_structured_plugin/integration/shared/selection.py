"""Which engines in this process have selected the backend, and the service of each."""

from __future__ import annotations

import os
import weakref
from threading import Lock
from typing import TYPE_CHECKING, Any

from vllm_structured_plugin.config import BACKEND, DRAFT_METHOD, Options
from vllm_structured_plugin.errors import OptionError

if TYPE_CHECKING:
    from vllm.v1.engine.input_processor import InputProcessor

    from vllm_structured_plugin.service import Service

# By the id() of an engine's StructuredOutputsConfig, which is all that validation is given.
_options: dict[int, Options] = {}
_services: dict[int, Service] = {}
_lock = Lock()


def is_selected(vllm_config: Any) -> bool:
    config = getattr(vllm_config, "structured_outputs_config", None)
    return getattr(config, "backend", None) == BACKEND


def drafts_from_grammar(vllm_config: Any) -> bool:
    return getattr(vllm_config.speculative_config, "custom_method", None) == DRAFT_METHOD


def note(vllm_config: Any) -> Options:
    """Read an engine's options, or raise OptionError."""
    additional = vllm_config.additional_config
    options = Options.parse(additional.get(BACKEND, {}) if isinstance(additional, dict) else {})
    if os.environ.get("VLLM_USE_RUST_FRONTEND", "0") != "0":
        raise OptionError(f'"{BACKEND}" needs the Python front end. Unset VLLM_USE_RUST_FRONTEND.')
    key = id(vllm_config.structured_outputs_config)
    if key not in _options:
        weakref.finalize(vllm_config.structured_outputs_config, _forget, key)
    _options[key] = options
    return options


def service(structured_config: Any, model_config: Any, tokenizer: Any) -> Service:
    from vllm_structured_plugin.integration.shared import tokenizers
    from vllm_structured_plugin.service import Service

    key = id(structured_config)
    with _lock:
        vocabulary = tokenizers.vocabulary(tokenizer, model_config.get_vocab_size())
        options, found = _options.get(key, Options()), _services.get(key)
        # One config object may have been used for several engines.
        if not (
            found
            and found.close.alive
            and (found.vocabulary, found.options) == (vocabulary, options)
        ):
            found = _services[key] = Service(vocabulary, options)
        return found


def front_end_service(processor: InputProcessor) -> Service | None:
    """None under another backend, and without a tokenizer, where vLLM refuses every constraint."""
    if not is_selected(processor.vllm_config) or processor.tokenizer is None:
        return None
    return service(processor.structured_outputs_config, processor.model_config, processor.tokenizer)


def _forget(key: int) -> None:
    _options.pop(key, None)
    _services.pop(key, None)


def _disown() -> None:
    """After a fork: the sandbox's processes still belong to the parent."""
    global _lock
    _lock = Lock()
    for inherited in _services.values():
        inherited.close.detach()


os.register_at_fork(after_in_child=_disown)
