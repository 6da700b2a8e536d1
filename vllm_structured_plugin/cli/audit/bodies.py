"""Turns a logged request into a greedy one for chat or completions, which have logprobs."""

from __future__ import annotations

from vllm_structured_plugin.cli.audit import conversations
from vllm_structured_plugin.cli.files import InputError
from vllm_structured_plugin.cli.found import Found
from vllm_structured_plugin.common.json_types import Json, JsonObject

ALTERNATIVES = 5
# With these, a favourite that is not written can only have been forbidden. The model's own
# generation config may set the penalty.
GREEDY = {"temperature": 0, "repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}

# What shapes the prompt, the constraint or the end of the output. The rest is left out, since it
# steers the sampling, or ties the request to a stream, a session or another server.
_KEPT = """model messages prompt tools tool_choice parallel_tool_calls response_format
    structured_outputs max_tokens max_completion_tokens stop stop_token_ids repetition_detection
    reasoning_effort thinking_token_budget chat_template chat_template_kwargs documents
    add_generation_prompt continue_final_message add_special_tokens skip_special_tokens
    truncate_prompt_tokens truncation_side mm_processor_kwargs media_io_kwargs cache_salt""".split()


def for_replay(request: JsonObject, constraints: list[Found]) -> JsonObject:
    """Raise InputError if the request cannot be replayed."""
    fields = _translated(request, constraints)
    body = {name: fields[name] for name in _KEPT if fields.get(name) is not None}
    if "messages" in body:
        body |= {"logprobs": True, "top_logprobs": ALTERNATIVES}
    elif "prompt" in body:
        body["logprobs"] = ALTERNATIVES
    else:
        raise InputError("has no prompt or messages to replay")
    options = {**(constraints[0].extra_args or {}), "logprobs_before_mask": True}
    body["vllm_xargs"] = options
    return {**body, **GREEDY, "return_token_ids": True, "return_tokens_as_token_ids": False}


def _translated(request: JsonObject, constraints: list[Found]) -> JsonObject:
    if isinstance(params := request.get("sampling_params"), dict):  # of /inference/v1/generate
        return {"prompt": request.get("token_ids"), **request, **params}
    if "input" in request:
        chat = conversations.of_responses(request)
    elif conversations.is_anthropic(request):
        chat = conversations.of_anthropic(request)
    else:
        return request
    for found in constraints:
        if found.tool is None:
            fields = vars(found.params).items()
            chat["structured_outputs"] = {
                name: value for name, value in fields if value is not None
            }
    chat["tools"] = conversations.tools_of(request) or None
    chat["tool_choice"] = _tool_choice(constraints) if chat["tools"] else None
    return {**request, **chat}


def _tool_choice(constraints: list[Found]) -> Json:
    may_be_called = [found.tool for found in constraints if found.tool]
    if not may_be_called:
        return "none"
    if not may_be_called[0].is_demanded:
        return "auto"
    if len(may_be_called) > 1:
        return "required"
    return {"type": "function", "function": {"name": may_be_called[0].name}}
