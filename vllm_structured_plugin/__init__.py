"""A structured-output backend for vLLM, whose core also runs without vLLM.

    from vllm_structured_plugin import Compiler

    grammar = Compiler(tokenizer).compile(json=schema)
    model.generate(**inputs, logits_processor=[grammar.logits_processor()])

Importing this package changes nothing. Every process of vLLM does it, so names load at first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm_structured_plugin.api.compiler import Compiler
    from vllm_structured_plugin.api.confidence import FieldConfidence, field_confidence
    from vllm_structured_plugin.api.grammar import Grammar
    from vllm_structured_plugin.api.matcher import Matcher
    from vllm_structured_plugin.common.errors import MatchError, OptionError, RefusalError

__all__ = [
    "Compiler",
    "FieldConfidence",
    "Grammar",
    "MatchError",
    "Matcher",
    "OptionError",
    "RefusalError",
    "field_confidence",
    "register",
]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name.endswith("Error"):
        module = "common.errors"
    elif name in ("FieldConfidence", "field_confidence"):
        module = "api.confidence"
    else:
        module = f"api.{name.lower()}"
    return getattr(import_module(f"{__name__}.{module}"), name)


def register() -> None:
    """Offer the backend to vLLM, which calls this itself. Safe to call twice."""
    import logging

    from vllm_structured_plugin.common.errors import IncompatibleVllmError
    from vllm_structured_plugin.integration.startup import backend_name, triggers

    try:
        backend_name.install()
        triggers.install()
    except IncompatibleVllmError as error:  # only those who select the backend are stopped by it
        logging.getLogger("vllm.structured_plugin").warning("%s", error)


def _register_name() -> None:
    """Run as a platform plugin, only to be early. Returning None claims no platform."""
    from contextlib import suppress

    from vllm_structured_plugin.common.errors import IncompatibleVllmError
    from vllm_structured_plugin.integration.startup import backend_name

    # vLLM may be half imported. It then asks again, and `register` reports a real mismatch.
    with suppress(IncompatibleVllmError):
        backend_name.install()
