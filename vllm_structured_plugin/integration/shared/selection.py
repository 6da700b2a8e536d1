"""Which engines in this process have selected the backend, and the service of each."""

from __future__ import annotations

import os
import weakref
from threading import Lock
from typing import TYPE_CHECKING

from vllm import envs

from vllm_structured_plugin.common.errors import OptionError
from vllm_structured_plugin.common.options import BACKEND, DRAFT_METHOD, Options
from vllm_structured_plugin.integration.compat import versions

if TYPE_CHECKING:
    from vllm.config import ModelConfig, StructuredOutputsConfig, VllmConfig
    from vllm.tokenizers import TokenizerLike
    from vllm.v1.engine.input_processor import InputProcessor

    from vllm_structured_plugin.serving.service import Service

# Both are keyed by the id() of an engine's StructuredOutputsConfig, which is all that vLLM's
# validation is given. An entry goes when its config does.
_options: dict[int, Options] = {}
_services: dict[int, Service] = {}
_lock = Lock()  # held while a service is looked up or made


def is_selected(vllm_config: VllmConfig | None) -> bool:
    # Asked under every backend, so a config that lacks the field must not be an error.
    config: StructuredOutputsConfig | None = getattr(vllm_config, "structured_outputs_config", None)
    return config is not None and names_backend(config)


def names_backend(config: StructuredOutputsConfig) -> bool:
    return config.backend == BACKEND


def drafts_from_grammar(vllm_config: VllmConfig) -> bool:
    # Asked under every backend, as above.
    speculation = getattr(vllm_config, "speculative_config", None)
    return bool(getattr(speculation, "custom_method", None) == DRAFT_METHOD)


def takes_constraints(vllm_config: VllmConfig) -> bool:
    """Without a tokenizer, and for a model that generates no text, vLLM refuses every one."""
    model = vllm_config.model_config
    if not is_selected(vllm_config) or model is None:
        return False
    return model.runner_type == "generate" and not model.skip_tokenizer_init


def sends_ids(vllm_config: VllmConfig) -> bool:
    """Return whether its workers need a table of masks."""
    return takes_constraints(vllm_config) and options_of(vllm_config).send_masks_as == "ids"


def sends_draft_automaton(vllm_config: VllmConfig) -> bool:
    """Return whether its workers draft from the grammar."""
    if not takes_constraints(vllm_config) or versions.verified_drafts(vllm_config) == 0:
        return False
    return drafts_from_grammar(vllm_config) or options_of(vllm_config).guide_drafts


def tolerates_faults(vllm_config: VllmConfig) -> bool:
    """If vLLM renames the setting, it is safer to assume that steps may be dropped."""
    return getattr(vllm_config.parallel_config, "enable_fault_tolerance", True)


def options_of(vllm_config: VllmConfig) -> Options:
    """Read the server's options. Raises OptionError."""
    additional = vllm_config.additional_config
    return Options.parse(additional.get(BACKEND, {}) if isinstance(additional, dict) else {})


def register_engine(vllm_config: VllmConfig) -> Options:
    """Read an engine's options, and keep them for its service. Raises OptionError."""
    options = options_of(vllm_config)
    require_python_front_end()
    key = id(vllm_config.structured_outputs_config)
    if key not in _options:
        weakref.finalize(vllm_config.structured_outputs_config, _forget, key)
    _options[key] = options
    return options


def require_python_front_end() -> None:
    """Raise OptionError for the Rust front end. Left to itself, vLLM picks Python for a plugin."""
    if getattr(envs, "VLLM_USE_RUST_FRONTEND", False):
        raise OptionError(f'"{BACKEND}" needs the Python front end. Unset VLLM_USE_RUST_FRONTEND.')


def service(
    structured_config: StructuredOutputsConfig, model_config: ModelConfig, tokenizer: TokenizerLike
) -> Service:
    """Return the engine's service in this process, which is made at first use."""
    # Imported late: this module is loaded under every backend, and the service loads numba.
    from vllm_structured_plugin.integration.shared import tokenizers
    from vllm_structured_plugin.serving.service import Service

    key = id(structured_config)
    with _lock:
        vocabulary = tokenizers.vocabulary(tokenizer, model_config.get_vocab_size())
        options = _options.get(key) or Options()
        known = _services.get(key)
        # One config object may have been used for several engines, one after the other.
        is_current = (
            known is not None
            and known.close.alive
            and (known.vocabulary, known.options) == (vocabulary, options)
        )
        if not is_current:
            _services[key] = Service(vocabulary, options)
        return _services[key]


def front_end_service(processor: InputProcessor) -> Service | None:
    """Return None under another backend, and where vLLM refuses every constraint."""
    if not takes_constraints(processor.vllm_config) or processor.tokenizer is None:
        return None
    return service(processor.structured_outputs_config, processor.model_config, processor.tokenizer)


def _forget(key: int) -> None:
    _options.pop(key, None)
    _services.pop(key, None)


def _disown() -> None:
    """Leave the compile processes to the parent of a fork, which may also hold the lock."""
    global _lock
    _lock = Lock()
    for inherited in _services.values():
        inherited.close.detach()


os.register_at_fork(after_in_child=_disown)
