"""Carries the mark of a shortened output through the routes that would lose or misread it.

Chat, completions and tokens pass a stop reason on as it is. For the Responses API see
`responses_api.py`.
"""

from __future__ import annotations

from collections.abc import Callable
from importlib.util import find_spec
from typing import TYPE_CHECKING, Concatenate, ParamSpec, TypeAlias, TypeVar

from vllm import envs

from vllm_structured_plugin.integration.shared import patching
from vllm_structured_plugin.integration.shared.messages import MARKS
from vllm_structured_plugin.integration.shared.patch_points import Marks

if TYPE_CHECKING:
    from vllm.renderers.online_derenderer import OnlineDerenderer
    from vllm.tokenizers import TokenizerLike

_StopReason: TypeAlias = int | str | None
_Result = TypeVar("_Result")
_Rest = ParamSpec("_Rest")


def install_routes() -> None:
    patching.wrap(Marks.ANTHROPIC, _anthropic_stop_reason)
    if envs.VLLM_ENABLE_COHERE_API and find_spec("cohere"):  # else vLLM has no such route
        patching.wrap(Marks.COHERE, _cohere_finish_reason)


def install_derenderer() -> None:
    patching.wrap(Marks.DERENDER_TOKENS, _drop_stop_token)
    patching.wrap(Marks.DERENDER_TEXT, _decode_output)


def _anthropic_stop_reason(
    stock: Callable[[str | None, _StopReason, bool, bool], _Result],
    finish_reason: str | None,
    stop_reason: _StopReason,
    tool_used: bool,
    tool_complete: bool,
) -> _Result:
    """vLLM then answers as for a call that a stop string has cut, which an agent must not run."""
    return stock(finish_reason, stop_reason, tool_used, tool_complete and stop_reason not in MARKS)


def _cohere_finish_reason(
    stock: Callable[[str | None, _StopReason], _Result],
    reason: str | None,
    stop_reason: _StopReason = None,
) -> _Result:
    is_shortened_call = reason == "tool_calls" and stop_reason in MARKS
    return stock("stop" if is_shortened_call else reason, stop_reason)


def _drop_stop_token(
    stock: Callable[
        Concatenate[OnlineDerenderer, list[int], str | None, _StopReason, _Rest],
        tuple[list[int], _StopReason],
    ],
    derenderer: OnlineDerenderer,
    token_ids: list[int],
    finish_reason: str | None,
    stop_reason: _StopReason,
    *args: _Rest.args,
    **kwargs: _Rest.kwargs,
) -> tuple[list[int], _StopReason]:
    if stop_reason not in MARKS:
        return stock(derenderer, token_ids, finish_reason, stop_reason, *args, **kwargs)
    kept, _ = stock(derenderer, token_ids, finish_reason, None, *args, **kwargs)
    return kept, stop_reason


def _decode_output(
    stock: Callable[
        Concatenate[OnlineDerenderer, TokenizerLike, list[int], str | None, _StopReason, _Rest],
        tuple[str, _StopReason],
    ],
    derenderer: OnlineDerenderer,
    tokenizer: TokenizerLike,
    token_ids: list[int],
    finish_reason: str | None,
    stop_reason: _StopReason,
    *args: _Rest.args,
    **kwargs: _Rest.kwargs,
) -> tuple[str, _StopReason]:
    if stop_reason not in MARKS:
        return stock(derenderer, tokenizer, token_ids, finish_reason, stop_reason, *args, **kwargs)
    text, _ = stock(derenderer, tokenizer, token_ids, finish_reason, None, *args, **kwargs)
    return text, stop_reason
