"""Replaces vLLM's validation of a constraint, so that it is valid if it compiles.

On the way to an engine, a request's `Admission` has compiled it by then. This compiles only for
those who call `SamplingParams.verify` themselves, and logs nothing, since it knows no request.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from http import HTTPStatus
from typing import TYPE_CHECKING

from vllm.exceptions import GracefulHTTPError, VLLMValidationError

from vllm_structured_plugin.common.errors import OptionError, RefusalError
from vllm_structured_plugin.common.options import BACKEND
from vllm_structured_plugin.integration.compat import patch_points, patching
from vllm_structured_plugin.integration.frontend import overload
from vllm_structured_plugin.integration.shared import selection
from vllm_structured_plugin.integration.shared.submission import submit

if TYPE_CHECKING:
    from vllm.config import ModelConfig, StructuredOutputsConfig
    from vllm.pooling_params import PoolingParams
    from vllm.sampling_params import SamplingParams
    from vllm.tokenizers import TokenizerLike

# This is not kept on the parameters, which an offline caller changes and uses again.
_compiled: ContextVar[object] = ContextVar("compiled", default=None)


class RefusedRequestError(VLLMValidationError):
    """vLLM sends this refusal to an HTTP client with status 400."""


class BusyServerError(GracefulHTTPError):
    """vLLM sends this fault of the host to an HTTP client with status 503."""


def for_vllm(error: RefusalError | OptionError) -> RefusedRequestError | BusyServerError:
    if isinstance(error, RefusalError) and error.is_host_fault:
        overload.ask_to_retry()
        message = f"Structured output is not available now. {error}"
        return BusyServerError(message, HTTPStatus.SERVICE_UNAVAILABLE)
    return RefusedRequestError(f"Structured output refused. {error}")


@contextmanager
def already_compiled(params: SamplingParams | PoolingParams) -> Iterator[None]:
    """Skip the compile when these very parameters are validated within the block."""
    token = _compiled.set(params)
    try:
        yield
    finally:
        _compiled.reset(token)


@patching.replaces(patch_points.VALIDATION)
def _validate(
    stock: Callable[
        [SamplingParams, ModelConfig, StructuredOutputsConfig | None, TokenizerLike | None], None
    ],
    params: SamplingParams,
    model_config: ModelConfig,
    structured_outputs_config: StructuredOutputsConfig | None,
    tokenizer: TokenizerLike | None,
) -> None:
    config = structured_outputs_config
    structured = params.structured_outputs
    if (
        structured is None
        or config is None
        or not selection.names_backend(config)
        # vLLM refuses these three itself, before it looks at any backend.
        or model_config.is_diffusion
        or tokenizer is None
        or structured._backend not in (None, BACKEND)
    ):
        stock(params, model_config, config, tokenizer)
        return
    if _compiled.get() is not params:
        service = selection.service(config, model_config, tokenizer)
        try:
            submit(service, params, config).compiling.result()
        except (RefusalError, OptionError) as error:
            raise for_vllm(error) from None
    # As vLLM does, check again that there is just one kind of constraint.
    structured.__post_init__()  # type: ignore[no-untyped-call]  # vLLM leaves it untyped
    structured._backend = BACKEND
