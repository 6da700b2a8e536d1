"""Validates a request by compiling it, so that a refusal reaches the client as its HTTP 400."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

from vllm.exceptions import VLLMValidationError

from vllm_structured_plugin.compile.compiler import Compiled
from vllm_structured_plugin.config import BACKEND
from vllm_structured_plugin.errors import OptionError, RefusalError
from vllm_structured_plugin.integration import metrics, seams, selection
from vllm_structured_plugin.integration.params import constraint_of
from vllm_structured_plugin.service import Service


def install() -> None:
    seams.wrap(
        "vllm.sampling_params:SamplingParams._validate_structured_outputs",
        _validate,
        *("self", "model_config", "structured_outputs_config", "tokenizer"),
    )


def submit(service: Service, params: Any, config: Any) -> Future[Compiled]:
    options = service.options.for_request(params.extra_args)
    return service.compiler.submit(constraint_of(params.structured_outputs, config, options))


@contextmanager
def as_validation_error(service: Service) -> Iterator[None]:
    try:
        yield
    except (RefusalError, OptionError) as error:
        reason = error.problems[0].category if isinstance(error, RefusalError) else "option"
        service.stats.count(f"refusals/{reason}")
        raise VLLMValidationError(f"Structured output refused. {error}") from None
    finally:
        metrics.publish(service.stats.drain(), metrics.FRONT_END)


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
    with as_validation_error(service):
        submit(service, params, config).result()
    structured.__post_init__()
    structured._backend = BACKEND
