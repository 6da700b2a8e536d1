"""Shortened answers on the real engine, as each route's own client reads them.

The model has random weights, so it never ends a value by itself.
"""

import json

import anthropic
import cohere
import jsonschema
import openai
import pytest
from transformers import AutoTokenizer

from harness.server import answer_of, serve
from harness.text import record
from tests.support.with_vllm import small_models

pytestmark = pytest.mark.engine

BUDGET, LOOPS = "finish_within_budget", "end_loops"
SENTENCE = {"type": "string", "pattern": "^[a-z ]*[.]$"}
STORY = record(story=SENTENCE, year={"type": "integer", "minimum": 0, "maximum": 999})
MESSAGES = [{"role": "user", "content": "Tell a long story about a baker, as JSON."}]
FUNCTION = {"name": "save", "parameters": STORY}
TOOL = {"type": "function", "function": FUNCTION}
# Each leaves the story a few tokens.
FOR_TEXT, FOR_A_CALL = 24, 60

whole_and_streamed = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
text_and_call = pytest.mark.parametrize("is_call", [False, True], ids=["text", "call"])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Both options are its defaults, since Cohere's route cannot set any."""
    folder = tmp_path_factory.mktemp("server")
    with serve(
        folder / "log",
        *("--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--enable-scale-out"),
        "--load-format=dummy",
        model=small_models.write(folder),
        environment={"VLLM_ENABLE_COHERE_API": "1"},
        structured_outputs={"backend": "structured_plugin"},
        speculative={"method": "ngram", "num_speculative_tokens": 5},
        additional={"structured_plugin": {BUDGET: True, LOOPS: True, "max_whitespace": 1}},
    ) as started:
        yield started


@pytest.fixture(scope="module")
def runaway(server):
    """A bias under which the model would never close a string."""
    word, digit = AutoTokenizer.from_pretrained(server.model).encode(" very7")
    return {"logit_bias": {str(word): 100, str(digit): 50}}


@pytest.fixture(params=[BUDGET, LOOPS])
def shortened(request, runaway):
    """A mark, and the settings of a chat or completion that earns it."""
    if request.param == BUDGET:
        return BUDGET, {**runaway, "max_tokens": FOR_A_CALL}
    soon = {"max_pattern_size": 4, "min_count": 5}
    return LOOPS, {**runaway, "max_tokens": 200, "repetition_detection": soon}


def story_in(text):
    story = json.loads(text)
    jsonschema.validate(story, STORY)
    return story


def test_a_runaway_is_brought_back_under_speculation(server, runaway):
    loops = server.metric("structured_plugin_outputs_with_loops_ended_total")
    accepted = server.metric("vllm:spec_decode_num_accepted_tokens_total")
    reply = server.chat(
        "A story, as JSON.",
        structured_outputs={"json": STORY},
        max_tokens=400,
        vllm_xargs={BUDGET: False},
        **runaway,
    )
    answer = story_in(answer_of(reply))
    assert answer["story"] == " very" * 200 + "."
    assert answer["year"] == 777  # the shortest completion has one digit
    assert (reply.choices[0].finish_reason, reply.choices[0].stop_reason) == ("length", LOOPS)
    assert server.metric("structured_plugin_outputs_with_loops_ended_total") == loops + 1
    assert server.metric("vllm:spec_decode_num_accepted_tokens_total") > accepted + 150


def test_beam_search_skips_the_default_and_refuses_a_request(server):
    search = {"structured_outputs": {"choice": ["1", "2"]}, "use_beam_search": True}
    reply = server.complete("Age ", vllm_xargs={BUDGET: False}, **search)
    assert reply.choices[0].text in "12"
    with pytest.raises(openai.BadRequestError, match=r"end_loops.* beam search"):
        server.complete("Age ", vllm_xargs={BUDGET: False, LOOPS: True}, **search)


@whole_and_streamed
def test_completions(server, shortened, stream):
    mark, settings = shortened
    reply = server.complete("A story:", stream, structured_outputs={"json": STORY}, **settings)
    choices = [chunk.choices[0] for chunk in (reply if stream else [reply])]
    story_in("".join(choice.text for choice in choices))
    assert (choices[-1].finish_reason, choices[-1].stop_reason) == ("length", mark)


def test_a_request_that_sets_the_option_gets_the_mark_alone(server, shortened):
    mark, settings = shortened
    asked = {"structured_outputs": {"json": STORY}, "vllm_xargs": {mark: True}, **settings}
    (choice,) = server.complete("A story:", **asked).choices
    assert (choice.finish_reason, choice.stop_reason) == ("stop", mark)


@whole_and_streamed
def test_a_chats_tool_call(server, shortened, stream):
    mark, settings = shortened
    body = {"tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": False, **settings}
    if stream:
        choices = [chunk.choices[0] for chunk in server.chat("A story.", stream, **body)]
        calls = [call for choice in choices for call in choice.delta.tool_calls or ()]
        story_in("".join(call.function.arguments or "" for call in calls))
    else:
        reply = server.chat("A story.", **body)
        story_in(answer_of(reply))
        choices = reply.choices
    assert (choices[-1].finish_reason, choices[-1].stop_reason) == ("length", mark)


@whole_and_streamed
@text_and_call
def test_responses(server, is_call, stream):
    asked = {"model": server.model, "input": MESSAGES, "temperature": 0}
    if is_call:
        tools = [{"type": "function", **FUNCTION}]
        asked |= {"tools": tools, "tool_choice": "required", "max_output_tokens": FOR_A_CALL}
    else:
        form = {"type": "json_schema", "name": "story", "schema": STORY}
        asked |= {"text": {"format": form}, "max_output_tokens": FOR_TEXT}
    if stream:
        with server.client.responses.stream(**asked) as streaming:
            events = {event.type: event for event in streaming}
            with pytest.raises(RuntimeError, match=r"response\.completed"):
                streaming.get_final_response()
        assert events["response.output_item.done"].item.status == "incomplete"
        response = events["response.incomplete"].response
    else:
        response = server.client.responses.create(**asked)
    story_in(response.output[-1].arguments if is_call else response.output_text)
    assert response.status == response.output[-1].status == "incomplete"
    details = response.incomplete_details
    assert (details.reason, details.stop_reason) == ("max_output_tokens", BUDGET)


def test_responses_tell_a_loop_from_the_budget(server, runaway):
    form = {"type": "json_schema", "name": "story", "schema": STORY}
    response = server.client.responses.create(
        model=server.model, input=MESSAGES, text={"format": form}, temperature=0, extra_body=runaway
    )
    story_in(response.output_text)
    assert (response.status, response.incomplete_details.stop_reason) == ("incomplete", LOOPS)


def message(server, stream, options=None, **asked):
    client = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)
    body = {"temperature": 0, "vllm_xargs": options}
    asked |= {"model": server.model, "messages": MESSAGES, "extra_body": body}
    if not stream:
        return client.messages.create(**asked)
    with client.messages.stream(**asked) as streaming:
        return streaming.get_final_message()


def forced_call(schema):
    tools = [{"name": "save", "input_schema": schema}]
    return {"tools": tools, "tool_choice": {"type": "tool", "name": "save"}}


@whole_and_streamed
@text_and_call
@pytest.mark.parametrize("options", [None, {BUDGET: True}], ids=["by default", "asked for"])
def test_messages(server, is_call, stream, options):
    if is_call:
        reply = message(server, stream, options, max_tokens=FOR_A_CALL, **forced_call(STORY))
        jsonschema.validate(reply.content[-1].input, STORY)
    else:
        form = {"format": {"type": "json_schema", "schema": STORY}}
        reply = message(server, stream, options, max_tokens=FOR_TEXT, output_config=form)
        story_in(reply.content[-1].text)
    expected = ("stop_sequence", BUDGET) if options else ("max_tokens", None)
    assert (reply.stop_reason, reply.stop_sequence) == expected


def test_a_whole_call_is_not_marked(server):
    reply = message(server, False, max_tokens=300, **forced_call(record(a={"const": 1})))
    assert (reply.stop_reason, reply.stop_sequence) == ("tool_use", None)


@whole_and_streamed
@text_and_call
def test_coheres_chat(server, is_call, stream):
    client = cohere.ClientV2("none", base_url=f"{server.url}/cohere")
    asked = {"model": server.model, "messages": MESSAGES, "temperature": 0}
    if is_call:
        asked |= {"tools": [TOOL], "tool_choice": "REQUIRED", "max_tokens": FOR_A_CALL}
    else:
        form = {"type": "json_object", "json_schema": STORY}
        asked |= {"response_format": form, "max_tokens": FOR_TEXT}
    if stream:
        events = {event.type: event for event in client.chat_stream(**asked)}
        assert ("tool-call-end" in events) == is_call
        assert events["message-end"].delta.finish_reason == "MAX_TOKENS"
    else:
        reply = client.chat(**asked)
        said = reply.message
        story_in(said.tool_calls[0].function.arguments if is_call else said.content[0].text)
        assert reply.finish_reason == "MAX_TOKENS"


def test_tokens_in_and_out_and_back_to_text(server):
    schema = record(**{BUDGET: SENTENCE})  # the mark is no stop string
    chat = {
        "messages": MESSAGES,
        "structured_outputs": {"json": schema},
        "temperature": 0,
        "max_tokens": FOR_TEXT,
        "skip_special_tokens": False,
    }
    rendered = server.post("/v1/chat/completions/render", **chat).json()
    generated = server.post("/inference/v1/generate", **rendered).json()
    assert generated["choices"][0]["stop_reason"] == BUDGET
    reply = server.post(
        "/v1/chat/completions/derender", generate_response=generated, chat_request=chat
    )
    (choice,) = reply.json()["choices"]
    jsonschema.validate(json.loads(choice["message"]["content"]), schema)
    assert choice["stop_reason"] == BUDGET


@pytest.mark.parametrize("with_request", [True, False])
@pytest.mark.parametrize("pattern", ["a;b;c", "a;b;c(;d{300})?"], ids=["end", "stop"])
def test_derender_cuts_at_a_stop_string_only_where_the_engine_did(server, pattern, with_request):
    (semicolon,) = AutoTokenizer.from_pretrained(server.model).encode(";")
    request = {
        "prompt": "Hi",
        "structured_outputs": {"regex": pattern},
        "stop": [";"],
        "logit_bias": {semicolon: 100},
        "vllm_xargs": {BUDGET: False},
    }
    (rendered,) = server.post("/v1/completions/render", **request).json()
    generated = server.post("/inference/v1/generate", **rendered).json()
    assert generated["choices"][0]["stop_reason"] == (";" if "d" in pattern else None)
    reply = server.post(
        "/v1/completions/derender",
        generate_responses=[generated],
        completion_request=request if with_request else None,
    )
    assert reply.json()["choices"][0]["text"] == "a;b;c"


@pytest.fixture(scope="module")
def repeating(server):
    """Settings under which the model writes one label over and over."""
    tokenizer = AutoTokenizer.from_pretrained(server.model)
    bias = {'"': 50, "ham": 100, '",': 100}
    labels = {"type": "array", "items": {"enum": ["ham", "egg"]}, "uniqueItems": True}
    return {
        "structured_outputs": {"json": labels},
        "logit_bias": {str(tokenizer.encode(text)[0]): value for text, value in bias.items()},
        "vllm_xargs": {"max_whitespace": 0},
        "temperature": 0,
        "max_tokens": 200,
    }


@whole_and_streamed
def test_a_model_that_only_repeats_gives_one_item(server, repeating, stream):
    dropped = server.metric("structured_plugin_repeats_dropped_total")
    asked = {**repeating, "n": 2, "temperature": 0.1, "logprobs": 1, "return_token_ids": True}
    reply = server.complete("Toppings:", stream, **asked)
    every = [choice for chunk in (reply if stream else [reply]) for choice in chunk.choices]
    for index in range(2):
        choices = [choice for choice in every if choice.index == index]
        assert "".join(choice.text for choice in choices) == '["ham"]'
        assert sum(len(choice.token_ids) for choice in choices) > 16
        assert (choices[-1].finish_reason, choices[-1].stop_reason) == ("stop", None)
    assert server.metric("structured_plugin_repeats_dropped_total") >= dropped + 8


@pytest.mark.parametrize("with_request", [True, False])
def test_derender_drops_repeats(server, repeating, with_request):
    request = {"prompt": "Toppings:", **repeating}
    (rendered,) = server.post("/v1/completions/render", **request).json()
    generated = server.post("/inference/v1/generate", **rendered).json()
    assert len(generated["choices"][0]["token_ids"]) > 16
    reply = server.post(
        "/v1/completions/derender",
        generate_responses=[generated],
        completion_request=request if with_request else None,
    )
    (choice,) = reply.json()["choices"]
    assert (choice["text"], choice["stop_reason"]) == ('["ham"]', None)


@pytest.mark.parametrize("route", ["completions", "chat/completions"])
def test_derender_drops_repeats_from_a_stream(server, repeating, route):
    is_chat = "chat" in route
    request = {**({"messages": MESSAGES} if is_chat else {"prompt": "Toppings:"}), **repeating}
    rendered = server.post(f"/v1/{route}/render", **request).json()
    rendered = {**(rendered if is_chat else rendered[0]), "stream": True}
    lines = server.post("/inference/v1/generate", **rendered).text.splitlines()
    text, state = "", None
    for chunk in (json.loads(line.removeprefix("data: ")) for line in lines if "{" in line):
        reply = server.post(
            f"/v1/{route}/derender",
            stream=True,
            generate_chunk=chunk,
            stream_state=state,
            prompt_token_ids=rendered["token_ids"],
            **{"chat_request" if is_chat else "completion_request": request},
        ).json()
        state = reply["stream_state"]
        for choice in reply["chunk"]["choices"]:
            text += (choice["delta"].get("content") or "") if is_chat else choice["text"]
    assert text == '["ham"]'
