"""Talks to the operator's server. Nothing in the traffic has a say in where a request goes."""

from __future__ import annotations

import json
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import httpx
from pydantic import HttpUrl, ValidationError

from vllm_structured_plugin.cli.audit.bodies import ALTERNATIVES, GREEDY
from vllm_structured_plugin.common.errors import OptionError, excerpt
from vllm_structured_plugin.common.json_types import Json, JsonObject
from vllm_structured_plugin.common.options import BACKEND
from vllm_structured_plugin.confidence import replies

_TIMEOUT = httpx.Timeout(600, connect=10)
_MAX_ERROR_LENGTH = 400
# Few tokens are allowed here, so logprobs from after the mask show at once.
_PROBE = {
    **GREEDY,
    "prompt": "a",
    "max_tokens": 1,
    "logprobs": ALTERNATIVES,
    "structured_outputs": {"choice": ["a"]},
    "vllm_xargs": {"logprobs_before_mask": True},
}


class ServerError(Exception):
    """The server cannot be reached, or has refused a request."""


class Server:
    def __init__(self, client: httpx.AsyncClient, models: list[str]) -> None:
        self._client = client
        self._models = models

    def model_for(self, body: JsonObject) -> str:
        """A log may name a model by a gateway's alias, which the server does not know."""
        return str(body["model"]) if body.get("model") in self._models else self._models[0]

    async def generate(self, body: JsonObject) -> JsonObject:
        route = "chat/completions" if "messages" in body else "completions"
        match await _send(self._client, route, {**body, "model": self.model_for(body)}):
            case {"choices": [dict(), *_]} as reply:
                return dict(reply)
        raise ServerError("The server's reply has no choices.")


@asynccontextmanager
async def connect(url: str, api_key: str | None, model: str | None) -> AsyncIterator[Server]:
    """Raise ServerError unless the server gives logprobs from before the mask."""
    async with httpx.AsyncClient(
        base_url=_base_url(url),
        headers=_authorization(api_key or ""),
        timeout=_TIMEOUT,
        limits=httpx.Limits(max_keepalive_connections=0),  # a server closes idle ones
    ) as client:
        server = Server(client, await _models(client, model))
        try:
            replies.check_logprobs(replies.read(await server.generate(_PROBE)).tokens)
        except OptionError:
            raise ServerError(
                "The server gives no logprobs from before the mask. Start it with "
                f"""--structured-outputs-config '{{"backend": "{BACKEND}"}}', """
                "and without --logprobs-mode."
            ) from None
        yield server


def _base_url(url: str) -> str:
    """Take the server's address, or that of any of its routes."""
    root = re.sub(r"/v1(/.*)?$|/+$", "", url.strip())
    try:
        checked = HttpUrl(root if "://" in root else f"http://{root}")
    except ValidationError as error:
        raise ServerError(f"--url cannot be used: {error.errors()[0]['msg']}.") from None
    return f"{str(checked).rstrip('/')}/v1"


def _authorization(api_key: str) -> dict[str, str]:
    """httpx would quote a key that it cannot send."""
    key = api_key.strip()
    if not (key.isascii() and key.isprintable()):
        raise ServerError("The API key has a character that no HTTP header can hold.")
    return {"Authorization": f"Bearer {key}"} if key else {}


async def _models(client: httpx.AsyncClient, chosen: str | None) -> list[str]:
    match await _send(client, "models"):
        case {"data": [{"id": str()}, *_] as listed}:
            served = [entry["id"] for entry in listed]
        case _:
            raise ServerError("The server lists no model. Is --url that of vllm serve?")
    if chosen and chosen not in served:
        raise ServerError(f'The server has no model "{chosen}". It has {", ".join(served)}.')
    return [chosen] if chosen else served


async def _send(client: httpx.AsyncClient, route: str, body: JsonObject | None = None) -> Json:
    try:
        if body is None:
            response = await client.get(route)
        else:
            # In ASCII, since a log may hold half of a surrogate pair.
            headers = {"Content-Type": "application/json"}
            response = await client.post(route, content=json.dumps(body), headers=headers)
    except httpx.HTTPError as error:
        cause = str(error) or type(error).__name__
        raise ServerError(f"The server at --url does not answer: {cause}") from None
    try:
        reply = response.json()
    except ValueError:
        reply = None
    if response.is_success:
        return reply
    match reply:
        case _ if response.status_code == httpx.codes.UNAUTHORIZED:
            message = "Give the server's key with --api-key or VLLM_API_KEY."
        case {"error": {"message": str(message)}}:
            pass
        case _:
            message = response.text
    message = excerpt(message, _MAX_ERROR_LENGTH)
    raise ServerError(f"/v1/{route} answered HTTP {response.status_code}: {message}")
