"""Reads the tokens and the answers of a reply, from the `openai` client, plain JSON or `LLM`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from pydantic import BaseModel

from vllm_structured_plugin.common.errors import OptionError, excerpt
from vllm_structured_plugin.common.json_types import Json, JsonObject

_ASK_FOR_LOGPROBS = (
    "Ask a chat for logprobs=True and top_logprobs=5, and completions or LLM for logprobs=5."
)
_MINUS_INFINITY = -9999.0  # as vLLM sends it
_MAX_RANK_CHECKED = 20  # far down the vocabulary, a model may rule a token out by itself


class Candidate(NamedTuple):
    text: str  # empty for a token that ends within a character
    logprob: float


class Token(NamedTuple):
    written: Candidate
    alternatives: list[Candidate]  # the likeliest first, and without the written one


class Reply(NamedTuple):
    tokens: list[Token]
    content: str
    arguments: list[str]  # of each tool call, in JSON
    is_cut: bool = False  # of a chat, whether it has run out of tokens

    @property
    def text(self) -> str:
        """What the model wrote: also its reasoning, its repeats and the syntax of its calls."""
        return "".join(token.written.text for token in self.tokens)


def read(reply: object) -> Reply:
    """Read a whole reply that has one choice, or one choice of a reply. Raises OptionError."""
    match _fields(reply):
        case {"choices": list(choices)} | {"outputs": list(choices)}:
            if len(choices) != 1:
                raise OptionError(f"The reply has {len(choices)} choices. Pass one of them.")
            return read(choices[0])
        case {"message": dict(message)} as choice:
            chat = _of_chat(message, choice.get("logprobs") or {})
            return chat._replace(is_cut=choice.get("finish_reason") == "length")
        case {"delta": _}:
            raise OptionError("The reply is a chunk of a stream. Pass get_final_completion().")
        case {"error": {"message": message}}:
            raise OptionError(f"The reply is an error: {excerpt(repr(message))}")
        case {"output": list(items)}:
            return _of_response(items)
        case {"text": str(text), "token_ids": token_ids, "cumulative_logprob": _} as output:
            return Reply(list(_offline_tokens(token_ids, output.get("logprobs") or [])), text, [])
        case {"text": str(text)} as choice:
            return _of_completion(text, choice.get("logprobs") or {})
    raise OptionError(
        "The reply must be a chat completion, a completion, a response or an output of LLM, "
        f"not {type(reply).__name__}. Of a list, pass one item."
    )


def check_logprobs(tokens: list[Token]) -> None:
    """Raise OptionError unless the logprobs can show what the model wanted."""
    if not tokens:
        raise OptionError(f"The reply has no logprobs. {_ASK_FOR_LOGPROBS}")
    if 2 * sum(not token.alternatives for token in tokens) > len(tokens):
        raise OptionError(f"The reply's logprobs have no alternatives. {_ASK_FOR_LOGPROBS}")
    for token in tokens:
        for candidate in (token.written, *token.alternatives[:_MAX_RANK_CHECKED]):
            if candidate.logprob <= _MINUS_INFINITY:
                raise OptionError(
                    "The reply's logprobs are from after the mask. Ask a server that runs this "
                    'plugin, with the option "logprobs_before_mask".'
                )
            if candidate.logprob > 0:
                raise OptionError(
                    "The reply has logits, not logprobs. Start vLLM without --logprobs-mode."
                )


def _fields(reply: object) -> Json:
    if isinstance(reply, BaseModel):
        return reply.model_dump(warnings=False)
    return getattr(reply, "__dict__", reply)


def _of_chat(message: JsonObject, logprobs: JsonObject) -> Reply:
    tokens = list(map(_chat_token, logprobs.get("content") or []))
    calls = message.get("tool_calls") or []
    arguments = [call["function"]["arguments"] for call in calls if call.get("function")]
    return Reply(tokens, message.get("content") or "", arguments)


def _of_response(items: list[JsonObject]) -> Reply:
    parts = [
        part
        for item in items
        if item.get("type") == "message"
        for part in item["content"]
        if part.get("type") == "output_text"
    ]
    tokens = [_chat_token(entry) for part in parts for entry in part.get("logprobs") or []]
    if not tokens:
        raise OptionError(
            'The response has no logprobs. Ask for include=["message.output_text.logprobs"] and '
            "top_logprobs=5. vLLM gives none for the tool calls of /v1/responses: use a chat."
        )
    arguments = [item["arguments"] for item in items if item.get("type") == "function_call"]
    return Reply(tokens, "".join(part["text"] for part in parts), arguments)


def _chat_token(entry: JsonObject) -> Token:
    return _token(_chat_candidate(entry), map(_chat_candidate, entry.get("top_logprobs") or []))


def _chat_candidate(entry: JsonObject) -> Candidate:
    # The bytes are the token's text even where "token" is its id.
    spelled = entry.get("bytes")
    text = entry["token"] if spelled is None else bytes(spelled).decode(errors="replace")
    return Candidate(text, entry["logprob"])


def _of_completion(text: str, logprobs: JsonObject) -> Reply:
    columns = (logprobs.get(name) or [] for name in ("tokens", "token_logprobs", "top_logprobs"))
    tokens = []
    for written, logprob, top in zip(*columns, strict=False):
        if logprob is None:
            raise OptionError("The reply has its prompt in it. Leave echo off.")
        if written.startswith("token_id:"):
            raise OptionError(
                "The reply's logprobs have no text. Turn return_tokens_as_token_ids off."
            )
        listed = (Candidate(*pair) for pair in (top or {}).items())
        tokens.append(_token(Candidate(written, logprob), listed))
    return Reply(tokens, text, [])


def _offline_tokens(token_ids: Iterable[int], logprobs: Iterable[Json]) -> Iterable[Token]:
    for token_id, top in zip(token_ids, logprobs, strict=False):
        if top[token_id].decoded_token is None:
            raise OptionError("The reply's logprobs have no text. Leave detokenize on.")
        listed = {key: Candidate(entry.decoded_token, entry.logprob) for key, entry in top.items()}
        yield _token(listed[token_id], listed.values())


def _token(written: Candidate, listed: Iterable[Candidate]) -> Token:
    alternatives = sorted(listed, key=lambda candidate: -candidate.logprob)
    if written in alternatives:
        alternatives.remove(written)
    return Token(written, alternatives)
