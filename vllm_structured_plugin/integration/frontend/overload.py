"""Tells a client over HTTP to try again, when the server cannot compile its constraint now.

vLLM's routes give such an error its status 503 and their own shape, but no header.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from http import HTTPStatus
from threading import Event
from typing import TYPE_CHECKING

from vllm_structured_plugin.integration.compat import patch_points, patching

if TYPE_CHECKING:
    from fastapi import FastAPI
    from starlette.types import ASGIApp, Message, Receive, Scope, Send

_RETRY_AFTER = (b"retry-after", b"5")  # seconds; by then some of the slow compiles have ended

# All the tasks and threads that work on one HTTP request share its flag.
_should_retry: ContextVar[Event | None] = ContextVar("should_retry", default=None)


def client_can_retry() -> bool:
    """Return whether this is an HTTP request. Other callers, such as `run-batch`, must wait."""
    return _should_retry.get() is not None


def ask_to_retry() -> None:
    if should_retry := _should_retry.get():
        should_retry.set()


@patching.replaces(patch_points.APP)
def _add_middleware(stock: Callable[[FastAPI], None], app: FastAPI) -> None:
    stock(app)
    app.add_middleware(_RetryAfter)


class _RetryAfter:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        should_retry = Event()

        async def send_with_header(message: Message) -> None:
            if should_retry.is_set() and message.get("status") == HTTPStatus.SERVICE_UNAVAILABLE:
                message["headers"] = [*message.get("headers", ()), _RETRY_AFTER]
            await send(message)

        token = _should_retry.set(should_retry)
        try:
            await self._app(scope, receive, send_with_header)
        finally:
            _should_retry.reset(token)
