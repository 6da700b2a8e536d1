"""A request as one process has read it: its options, its constraint, and the compile of that."""

from __future__ import annotations

from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING

from vllm_structured_plugin.common.constraint import Constraint
from vllm_structured_plugin.common.options import Options
from vllm_structured_plugin.integration.shared.params import constraint_of
from vllm_structured_plugin.serving.compiled import CompiledGrammar
from vllm_structured_plugin.serving.serialization import SerializedGrammar
from vllm_structured_plugin.serving.service import Service

if TYPE_CHECKING:
    from vllm.config import StructuredOutputsConfig
    from vllm.sampling_params import SamplingParams


@dataclass(frozen=True)
class Submission:
    options: Options  # the server's, with the request's own applied
    constraint: Constraint
    compiling: Future[CompiledGrammar]  # a refusal comes as its RefusalError; may be cancelled


def submit(
    service: Service,
    params: SamplingParams,
    config: StructuredOutputsConfig,
    *,
    may_shed: bool = False,
    drops_repeats: bool = False,
) -> Submission:
    """Read a constrained request and start its compile. Never blocks.

    Raises OptionError or RefusalError if its options or its constraint cannot be read.
    """
    options, constraint = _read(service, params, config)
    if drops_repeats:
        constraint = constraint.dropping_repeats()
    return Submission(options, constraint, service.compiler.submit(constraint, may_shed=may_shed))


def receive(
    service: Service,
    params: SamplingParams,
    config: StructuredOutputsConfig,
    serialized: SerializedGrammar | None,
) -> Submission:
    """Do as `submit` does, in an engine, which compiles only what no front end has compiled."""
    options, constraint = _read(service, params, config)
    if serialized is not None:
        sent = constraint.dropping_repeats() if serialized.drops_repeats else constraint
        if serialized.constraint_key == sent.key:
            return Submission(options, sent, service.adopt(serialized))
    return Submission(options, constraint, service.compiler.submit(constraint))


def _read(
    service: Service, params: SamplingParams, config: StructuredOutputsConfig
) -> tuple[Options, Constraint]:
    assert params.structured_outputs is not None
    options = _request_options(service.options, params)
    return options, constraint_of(params.structured_outputs, config, options)


def token_budget(max_tokens: int | None, prompt_length: int, max_model_len: int) -> int:
    """Return how many tokens a request may produce."""
    left_in_context = max_model_len - prompt_length
    return left_in_context if max_tokens is None else min(max_tokens, left_in_context)


def _request_options(server_options: Options, params: SamplingParams) -> Options:
    """Return the server's options with the request's own applied, or raise OptionError."""
    options = server_options.for_request(params.extra_args)
    if _is_prefill_leg(params):
        # Its one token is thrown away. The decode leg has the client's budget, and is steered.
        return options.model_copy(update={"finish_within_budget": False})
    return options


def _is_prefill_leg(params: SamplingParams) -> bool:
    """Return whether this is the prefill of a request that is decoded on another server."""
    transfer = (params.extra_args or {}).get("kv_transfer_params")
    decodes_elsewhere = isinstance(transfer, Mapping) and bool(transfer.get("do_remote_decode"))
    return decodes_elsewhere and params.max_tokens == 1
