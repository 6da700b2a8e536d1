"""Replays one request, and scores the fields of its answers."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from vllm_structured_plugin.cli.audit.bodies import GREEDY
from vllm_structured_plugin.cli.audit.findings import Answer, Schema, Value
from vllm_structured_plugin.cli.audit.server import Server, ServerError
from vllm_structured_plugin.cli.audit.traffic import Job
from vllm_structured_plugin.common.errors import OptionError
from vllm_structured_plugin.common.json_types import JsonObject
from vllm_structured_plugin.confidence import locate, replies
from vllm_structured_plugin.confidence.replies import Reply
from vllm_structured_plugin.confidence.scores import Overruling, Scorer, Wanted, pointer
from vllm_structured_plugin.confidence.spans import Span

_CONTINUATION_TOKENS = 16
_MAX_CONTINUATIONS = 8  # for one answer, since each is a request


async def replay(job: Job, server: Server) -> list[Answer]:
    """Raises ServerError, or OptionError if the reply cannot be read."""
    whole = await server.generate(job.body)
    answers = []
    for choice in whole["choices"]:  # one for each prompt
        reply = replies.read(choice)
        replies.check_logprobs(reply.tokens)
        scorer = Scorer(reply)
        for schema, span in _spans(job, choice, reply):
            values = []
            continuations = 0
            for path, (value, probability, overruling) in scorer.scores(span).items():
                wanted = None
                if overruling and continuations < _MAX_CONTINUATIONS:
                    continuations += 1
                    wanted = await _wanted(overruling, job.body, {**whole, **choice}, server)
                elif overruling:
                    wanted = overruling.wanted(overruling.favourite)
                # All items of an array are one field.
                field = pointer(tuple("*" if isinstance(key, int) else key for key in path))
                values.append(Value(field, value, probability, wanted))
            answers.append(Answer(job.order, job.source, schema, values))
    return answers


def _spans(job: Job, choice: JsonObject, reply: Reply) -> Iterator[tuple[Schema, Span]]:
    calls = choice.get("message", {}).get("tool_calls") or []
    for call, span in zip(calls, locate.find_calls(reply), strict=True):
        if span is None:
            raise OptionError("A tool call's arguments are not in the text of the logprobs.")
        if schema := job.schemas.get(call["function"]["name"]):
            yield schema, span
    if None in job.schemas and not calls:
        schema = job.schemas[None]
        yield schema, locate.find(reply, may_be_json=schema.kind not in ("choice", "regex"))
    elif not calls and reply.is_cut:
        raise OptionError("The reply has no whole call. Raise max_tokens.")


async def _wanted(
    overruling: Overruling, body: JsonObject, reply: JsonObject, server: Server
) -> Wanted:
    """Let the model go on freely from where it was overruled, since one token is seldom a value."""
    continuation = ""
    if _is_only_text(body) and reply.get("prompt_token_ids") and reply.get("token_ids"):
        free = {
            **GREEDY,
            "model": body.get("model"),
            "cache_salt": body.get("cache_salt"),
            "prompt": reply["prompt_token_ids"] + reply["token_ids"][: overruling.token_index],
            "max_tokens": _CONTINUATION_TOKENS,
        }
        with suppress(ServerError):  # the context may be full
            continuation = (await server.generate(free))["choices"][0].get("text")
    return overruling.wanted(continuation or overruling.favourite)


def _is_only_text(body: JsonObject) -> bool:
    """An image is not in the prompt's token ids."""
    contents = (message.get("content") for message in body.get("messages", ()))
    parts = (part for content in contents if isinstance(content, list) for part in content)
    return all(isinstance(part, str) or part.get("type") == "text" for part in parts)
