"""Validates a request by compiling it, so that a refusal reaches the client as its HTTP 400."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from vllm.exceptions import VLLMValidationError

from vllm_structured_plugin.config import BACKEND
from vllm_structured_plugin.errors import OptionError, RefusalError
from vllm_structured_plugin.integration.shared import patching, selection
from vllm_structured_plugin.integration.shared.patch_points import FrontEnd
from vllm_structured_plugin.integration.shared.submission import submit


class RefusedRequestError(VLLMValidationError):
    """A refusal in vLLM's terms."""

    @classmethod
    def because(cls, error: RefusalError | OptionError) -> RefusedRequestError:
        return cls(f"Structured output refused. {error}")


def install() -> None:
    patching.wrap(FrontEnd.VALIDATION, _validate)


def _validate(
    stock: Callable[..., None],
    params: Any,
    model_config: Any,
    structured_outputs_config: Any,
    tokenizer: Any,
) -> None:
    config, structured = structured_outputs_config, params.structured_outputs
    if (
        structured is None
        or getattr(config, "backend", None) != BACKEND
        # vLLM refuses these three itself, before it looks at any backend.
        or model_config.is_diffusion
        or tokenizer is None
        or structured._backend not in (None, BACKEND)
    ):
        stock(params, model_config, config, tokenizer)
        return
    service = selection.service(config, model_config, tokenizer)
    try:
        submit(service, params, config).compiling.result()
    except (RefusalError, OptionError) as error:
        raise RefusedRequestError.because(error) from None
    structured.__post_init__()
    structured._backend = BACKEND
