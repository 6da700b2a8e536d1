"""Works out the options that hold for one request."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from vllm_structured_plugin.common.options import Options

if TYPE_CHECKING:
    from vllm.sampling_params import SamplingParams


def request_options(server_options: Options, params: SamplingParams) -> Options:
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
