"""`vllm serve` through the `openai` client: async scheduling, with drafts from the grammar."""

import hashlib
import json
import re
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress

import httpx
import openai
import psutil
import pytest
from transformers import AutoTokenizer

from harness.server import running, serve
from harness.text import MODEL, record, tag
from tests.support.compiles import endless_schema
from tests.support.constraints import DOUBLED
from tests.support.with_vllm import thinking
from tests.support.with_vllm.people import PERSON, PROMPTS, is_person

pytestmark = pytest.mark.engine

PROMPT = PROMPTS[0]
JSON = {"structured_outputs": {"json": PERSON}}
WITHIN = {"vllm_xargs": {"finish_within_budget": True}}
UNENFORCEABLE = record(tags=DOUBLED)
TOOL = {"type": "function", "function": {"name": "save", "parameters": PERSON}}
CALL = {
    "type": "tag",
    "begin": "<p>",
    "content": {"type": "json_schema", "json_schema": PERSON},
    "end": "</p>",
}


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return tmp_path_factory.mktemp("server") / "log"


@pytest.fixture(scope="module")
def server(log):
    with serve(
        log,
        *("--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--async-scheduling"),
        *("--reasoning-parser-plugin", thinking.__file__, "--enable-scale-out"),
        environment={"VLLM_ENABLE_RESPONSES_API_STORE": "1", "VLLM_ENABLE_COHERE_API": "1"},
        structured_outputs={"backend": "structured_plugin", **thinking.SETTINGS},
        speculative={
            "method": "grammar",
            "num_speculative_tokens": 4,
            "num_speculative_tokens_per_batch_size": [[1, 1, 4]],  # so that no clock decides
        },
        additional={
            "structured_plugin": {
                "align_all_streams": True,
                "max_whitespace": 4,
                "mask_budget_ms": 2,
            }
        },
    ) as started:
        yield started


@pytest.fixture(scope="module")
def token():
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    return lambda text: tokenizer.encode(text)[0]


def content(reply):
    return reply.choices[0].message.content


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"\d{2}-[a-c]"}, r"\d{2}-[a-c]"),
        ({"choice": ["-1", "0", "1"]}, "-1|0|1"),
        ({"grammar": 'root ::= "<repo_name>" [0-9]'}, r"<repo_name>\d"),
        ({"grammar": 'start: "age=" /[0-9]{2}/'}, r"age=\d\d"),
        ({"structural_tag": json.dumps(tag(CALL))}, r"<p>\{.*\}</p>"),
    ],
)
def test_each_kind_of_constraint(server, constraint, pattern):
    assert re.fullmatch(
        pattern, content(server.chat(PROMPT, structured_outputs=constraint)), re.DOTALL
    )


def test_transformers_without_vllm_gives_the_servers_greedy_answers(server):
    script = [sys.executable, "-m", "tests.support.without_vllm"]
    printed = subprocess.check_output([*script, MODEL, json.dumps(PERSON), *PROMPTS], timeout=600)
    assert json.loads(printed) == [content(server.chat(prompt, **JSON)) for prompt in PROMPTS]


def test_response_format_with_several_samples(server):
    form = {"type": "json_schema", "json_schema": {"name": "person", "schema": PERSON}}
    reply = server.chat(PROMPT, response_format=form, n=2, temperature=0.7, seed=1)
    assert [is_person(choice.message.content) for choice in reply.choices] == [True, True]


def test_json_object(server):
    reply = server.chat(PROMPT, response_format={"type": "json_object"}, max_tokens=16, **WITHIN)
    assert isinstance(json.loads(content(reply)), dict)


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "save"}}])
def test_a_demanded_tool_call_obeys_its_schema_without_strict(server, choice, token):
    reply = server.chat(
        PROMPT, tools=[TOOL], tool_choice=choice, logit_bias={token(" the"): 100}, **WITHIN
    )
    assert is_person(reply.choices[0].message.tool_calls[0].function.arguments)


def test_a_tool_that_is_only_offered_leaves_text_free(server):
    """The model's chat template leaves tools out, so both prompts are the same."""
    strict = {**TOOL, "function": {**TOOL["function"], "strict": True}}
    offered = server.chat("Say hello.", tools=[strict], tool_choice="auto", max_tokens=4)
    free = server.chat("Say hello.", max_tokens=4)
    assert content(offered) == content(free) != ""


def test_beam_search_finds_each_choice_that_the_model_would_begin(server):
    # Each digit is a token of its own, so two beams cannot spell the same choice.
    reply = server.complete(
        "Age ", structured_outputs={"choice": ["107", "209"]}, use_beam_search=True, n=2
    )
    assert sorted(choice.text for choice in reply.choices) == ["107", "209"]


def test_beam_search_keeps_a_chats_constraint(server):
    reply = server.chat(
        PROMPT, structured_outputs={"choice": ["qz", "zq"]}, use_beam_search=True, n=2
    )
    assert reply.choices
    assert {choice.message.content for choice in reply.choices} <= {"qz", "zq"}


@pytest.mark.xfail(
    strict=True,
    raises=AssertionError,
    reason="of the allowed tokens that are not among the model's top ones, a beam gets only one",
)
def test_beam_search_finds_each_choice_that_the_model_dislikes(server):
    reply = server.chat(
        PROMPT, structured_outputs={"choice": ["17", "71"]}, use_beam_search=True, n=2
    )
    assert sorted(choice.message.content for choice in reply.choices) == ["17", "71"]


def test_a_refusal_is_a_400_with_the_location(server):
    with pytest.raises(openai.BadRequestError, match=r"/properties/tags.*pattern"):
        server.chat(PROMPT, structured_outputs={"json": UNENFORCEABLE})


def test_no_stop_setting_cuts_the_value(server, token):
    stops = {"stop": [",", "a"], "stop_token_ids": [token(","), token('",')]}
    choice = server.chat(PROMPT, **JSON, **stops).choices[0]
    assert is_person(choice.message.content)
    assert choice.finish_reason == "stop"


@pytest.mark.parametrize("include", [False, True])
def test_a_stop_string_in_an_accepted_draft_ends_the_request_there(server, include, token):
    reply = server.complete(
        "Say",
        structured_outputs={"grammar": 'root ::= "Hi." ("\\nYou: and so on and on")?'},
        stop=["\nYou:"],
        include_stop_str_in_output=include,
        logit_bias={
            token("<|im_end|>"): -100,
            **{token(t): 100 for t in ("Hi", "You", " and", " so")},
        },
    )
    assert (reply.choices[0].text, reply.choices[0].stop_reason) == (
        "Hi." + "\nYou:" * include,
        "\nYou:",
    )
    assert reply.usage.completion_tokens == 5


def test_nothing_runs_on(server):
    choice = (reply := server.chat(PROMPT, **JSON, ignore_eos=True, max_tokens=40)).choices[0]
    assert is_person(choice.message.content)
    assert (choice.finish_reason, reply.usage.completion_tokens) == ("length", 40)
    assert is_person(content(server.chat(PROMPT, **JSON, min_tokens=70)))


def test_white_space_is_bounded(server, token):
    reply = server.chat(
        PROMPT, structured_outputs={"json": {"const": [1]}}, logit_bias={token("\n"): 100}
    )
    assert content(reply) == "[\n\n\n\n1\n\n\n\n]"


def test_settings_that_leave_no_token_fail_with_the_cause(server, token):
    with pytest.raises(openai.InternalServerError, match="allowed_token_ids"):
        server.chat(PROMPT, **JSON, allowed_token_ids=[token("x")])


@pytest.mark.parametrize("constraint", [JSON, {}])
def test_each_chunks_text_is_that_of_its_tokens(server, constraint):
    settings = {"stop": ['"no such text', " is nothing"], "max_tokens": 24, **constraint}
    chunks = [c.choices[0] for c in server.complete(PROMPT, stream=True, logprobs=1, **settings)]
    pairs = [(c.text, c.logprobs.tokens if c.logprobs else []) for c in chunks]
    chunks = [c.choices[0] for c in server.chat(PROMPT, stream=True, logprobs=True, **settings)]
    pairs += [
        (c.delta.content or "", [t.token for t in c.logprobs.content] if c.logprobs else [])
        for c in chunks
    ]
    assert [text for text, _ in pairs] == ["".join(t).replace("<|im_end|>", "") for _, t in pairs]
    assert sum(bool(text) for text, _ in pairs) > 6


def test_a_stream_never_shows_its_stop_string(server):
    body = {
        "structured_outputs": {"regex": r"a(<<end>> more)?"},
        "min_tokens": 1,
        "stop": ["<<end>>"],
    }
    chunks = server.complete("Say", stream=True, logprobs=1, logit_bias={2: -100}, **body)
    assert "".join(chunk.choices[0].text for chunk in chunks) == "a"
    assert len([t for chunk in chunks for t in chunk.choices[0].logprobs.tokens]) == 2


def test_a_cut_answer_is_steered_to_a_close_and_marked(server, token):
    schema = record(story={"type": "string"}, year={"type": "integer"})
    reply = server.complete(
        "A story:",
        structured_outputs={"json": schema},
        max_tokens=20,
        logit_bias={token(" the"): 100},
        **WITHIN,
    )
    assert json.loads(reply.choices[0].text).keys() == {"story", "year"}
    assert (reply.choices[0].finish_reason, reply.choices[0].stop_reason) == (
        "stop",
        "finish_within_budget",
    )
    with pytest.raises(openai.BadRequestError, match=r"needs \d+ tokens"):
        server.chat(PROMPT, **JSON, max_tokens=3, **WITHIN)


def test_the_constraint_begins_where_reasoning_ends(server, token):
    schema = record(a_long_key_to_draft={"type": "null"})
    accepted = server.metric("vllm:spec_decode_num_accepted_tokens_total")
    reply = server.complete(
        thinking.START,
        structured_outputs={"json": schema},
        logit_bias={token(thinking.END): 100},
        skip_special_tokens=False,
    )
    assert json.loads(reply.choices[0].text.removeprefix(thinking.END)) == {
        "a_long_key_to_draft": None
    }
    assert server.metric("vllm:spec_decode_num_accepted_tokens_total") > accepted


def test_hostile_requests_leave_ordinary_streams_whole(server, token):
    links = {f"d{n}": {"$ref": f"#/$defs/d{n + 1}"} for n in range(5000)}
    chain = {"$ref": "#/$defs/d0", "$defs": {**links, "d5000": {"const": 1}}}
    beside_tools = {"tools": [TOOL], "parallel_tool_calls": False}
    choices = [f"item {n}" for n in range(500_000)]
    refused = [
        ({"structured_outputs": {"json": chain}}, "max_reference_depth"),
        (
            {"response_format": tag({"type": "json_schema", "json_schema": chain})},
            "max_reference_depth",
        ),
        ({"structured_outputs": {"json": chain}, **beside_tools}, "max_reference_depth"),
        ({"structured_outputs": {"choice": choices}}, "max_constraint_bytes"),
        ({"structured_outputs": {"json": {"$ref": "#"}}}, "Structured output refused"),
        ({"structured_outputs": {"grammar": "root ::= root"}}, "never end"),
        ({**JSON, "stop_token_ids": [-1]}, "stop_token_ids"),
        ({**JSON, "stop_token_ids": [10**7]}, "stop_token_ids"),
    ]
    # This one compiles, and fails only once its masks take too much work.
    ambiguous = {"grammar": 'root ::= part+ "!"\npart ::= [a-z ] | [a-z ] part+ part+'}
    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        streams = [pool.submit(server.chat, prompt, stream=True, **JSON) for prompt in PROMPTS]
        with pytest.raises(openai.InternalServerError, match="mask_budget_ms"):
            server.chat(
                PROMPT, structured_outputs=ambiguous, logit_bias={token(" information"): 100}
            )
        for body, reason in refused:
            with pytest.raises(openai.BadRequestError, match=reason):
                server.chat(PROMPT, **body)
    for stream in streams:
        assert is_person("".join(chunk.choices[0].delta.content or "" for chunk in stream.result()))


def test_operators_can_see_what_happens(server, log):
    with pytest.raises(openai.BadRequestError):
        server.chat(PROMPT, structured_outputs={"json": UNENFORCEABLE})
    server.chat(PROMPT, **JSON, max_tokens=12, **WITHIN)
    with pytest.raises(openai.InternalServerError):
        server.chat(PROMPT, **JSON, allowed_token_ids=[0])
    server.chat(PROMPT, **JSON)
    names = """compile_seconds_count refusals_total compile_cache_lookups_total compile_cache_bytes
        fill_seconds_count mask_rows_total mask_table_misses_total mask_table_bytes
        requests_failed_total outputs_steered_total"""
    assert [name for name in names.split() if not server.metric(f"structured_plugin_{name}")] == []
    assert len(re.findall(r"structured_plugin is active \(.*llguidance \d", log.read_text())) == 1


def test_a_client_that_disconnects_is_aborted(server):
    body = {"model": server.model, "prompt": "Say", "max_tokens": 450, "ignore_eos": True}
    before = server.metric("vllm:generation_tokens_total")
    with httpx.stream(
        "POST",
        f"{server.url}/v1/completions",
        json={**body, **JSON, "stream": True, "stop": ["x"]},
        timeout=600,
    ) as reply:
        assert next(reply.iter_lines()).startswith("data: ")
    while server.metric("vllm:num_requests_running"):
        time.sleep(0.2)
    assert 0 < server.metric("vllm:generation_tokens_total") - before < 400


def test_a_stop_string_may_share_its_token_with_half_a_character(server, token):
    bias = {token(" 😀"): 100, token("<|im_end|>"): -100, token("<|endoftext|>"): -100}
    reply = server.complete(
        "Say", structured_outputs={"regex": "a b( 😀)?"}, stop=[" "], logit_bias=bias
    )
    assert reply.choices[0].text == "a b"


def test_a_stop_token_stays_hidden_where_markup_is_shown(server):
    grammar = {"grammar": 'root ::= "<repo_name>" "1"'}
    assert (
        content(server.chat(PROMPT, structured_outputs=grammar, ignore_eos=True, max_tokens=9))
        == "<repo_name>1"
    )


def test_beams_survive_a_constraint_that_the_model_dislikes(server):
    reply = server.chat(
        PROMPT, structured_outputs={"regex": "[a-z]+"}, use_beam_search=True, n=2, max_tokens=2
    )
    assert re.fullmatch("[a-z]+", content(reply))


def post_message(server, stream, **body):
    """To Anthropic's route."""
    messages = [{"role": "user", "content": PROMPT}]
    return server.post(
        "/v1/messages", messages=messages, max_tokens=80, temperature=0, stream=stream, **body
    )


def content_blocks(reply, stream):
    """Those of a message. A stream's are put together from its events."""
    assert reply.status_code == 200
    if not stream:
        return reply.json()["content"]
    lines = (line for line in reply.text.split("\n") if line.startswith("data: {"))
    events = [json.loads(line.removeprefix("data: ")) for line in lines]
    assert events[-1]["type"] == "message_stop"
    blocks = []
    for start in (event for event in events if event["type"] == "content_block_start"):
        block = start["content_block"]
        deltas = [
            event["delta"]
            for event in events
            if event["type"] == "content_block_delta" and event["index"] == start["index"]
        ]
        if block["type"] == "tool_use":
            block["input"] = json.loads("".join(delta["partial_json"] for delta in deltas))
        else:
            block["text"] = "".join(delta["text"] for delta in deltas)
        blocks.append(block)
    return blocks


whole_and_streamed = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@whole_and_streamed
def test_a_message_obeys_its_output_format(server, stream):
    form = {"type": "json_schema", "schema": PERSON}
    reply = post_message(server, stream, output_config={"format": form})
    (block,) = content_blocks(reply, stream)
    assert is_person(block["text"])


@whole_and_streamed
def test_a_messages_forced_tool_call_obeys_its_schema(server, stream):
    # Nothing in the prompt tells the model these arguments.
    tools = [
        {"name": "save", "input_schema": PERSON},
        {"name": "shelve", "input_schema": record(shelf={"const": 907})},
    ]
    choice = {"type": "tool", "name": "shelve"}
    reply = post_message(server, stream, tools=tools, tool_choice=choice)
    (block,) = content_blocks(reply, stream)
    assert (block["type"], block["name"], block["input"]) == ("tool_use", "shelve", {"shelf": 907})


@whole_and_streamed
def test_a_messages_strict_tool_is_refused_by_name(server, stream):
    tool = {"name": "label", "input_schema": UNENFORCEABLE, "strict": True}
    reply = post_message(server, stream, tools=[tool], tool_choice={"type": "any"})
    assert reply.status_code == 400
    error = reply.json()["error"]
    assert error["type"] == "invalid_request_error"
    assert re.search(r'tool "label".*/properties/tags.*pattern', error["message"])


def test_every_metric_is_there_at_zero_before_the_first_request(server):
    at_start = {
        name.removeprefix("structured_plugin_"): value
        for name, value in server.series_at_start.items()
        if name.startswith("structured_plugin_") and "_created{" not in name
    }
    assert set(at_start.values()) == {0}
    assert at_start.keys() >= {
        'refusals_total{process="front_end",reason="crash"}',
        'refusals_total{process="engine_0",reason="budget"}',
        'relaxed_tools_total{process="front_end"}',
        'requests_failed_total{process="engine_0"}',
        'mask_table_bytes{process="engine_0"}',
    }
    server.chat(PROMPT, **JSON, max_tokens=12, **WITHIN)
    later = {name for name in server.series() if name.startswith("structured_plugin_")}
    assert later <= server.series_at_start.keys()


def chat_body(schema, max_tokens, options):
    return {
        "messages": [{"role": "user", "content": PROMPT}],
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}},
        "max_tokens": max_tokens,
        "vllm_xargs": options,
    }


def completion_body(schema, max_tokens, options):
    return {
        "prompt": PROMPTS[:2],
        "n": 2,
        "structured_outputs": {"json": schema},
        "max_tokens": max_tokens,
        "vllm_xargs": options,
    }


def response_body(schema, max_tokens, options):
    return {
        "input": PROMPT,
        "text": {"format": {"type": "json_schema", "name": "a", "schema": schema}},
        "max_output_tokens": max_tokens,
        "vllm_xargs": options,
    }


def message_body(schema, max_tokens, options):
    return {
        "messages": [{"role": "user", "content": PROMPT}],
        "output_config": {"format": {"type": "json_schema", "schema": schema}},
        "max_tokens": max_tokens,
        "vllm_xargs": options,
    }


def tokens_body(schema, max_tokens, options):
    sampling = {
        "structured_outputs": {"json": schema},
        "max_tokens": max_tokens,
        "extra_args": options,
    }
    return {"token_ids": [100, 200], "sampling_params": sampling}


STREAM = {"stream": True}
ROUTES = {
    "chat": ("/v1/chat/completions", chat_body, STREAM),
    "beam search": ("/v1/chat/completions", chat_body, {"use_beam_search": True, **STREAM}),
    "completions": ("/v1/completions", completion_body, STREAM),
    "completions, whole": ("/v1/completions", completion_body, {}),
    "responses": ("/v1/responses", response_body, STREAM),
    "background": ("/v1/responses", response_body, {"background": True}),
    "background stream": ("/v1/responses", response_body, {"background": True, **STREAM}),
    "messages": ("/v1/messages", message_body, STREAM),
    "messages, whole": ("/v1/messages", message_body, {}),
    "tokens in": ("/inference/v1/generate", tokens_body, STREAM),
    "batch": (
        "/v1/chat/completions/batch",
        chat_body,
        {"messages": [[{"role": "user", "content": "Hi"}]] * 2},
    ),
}


def new_schema(**properties):
    """One that is not in the cache, with prose that must not reach the log."""
    return {**record(**properties), "description": f"private words {uuid.uuid4()}"}


@pytest.fixture
def new_log(log):
    """What the server has logged since the test began."""
    start = log.stat().st_size
    return lambda: log.read_bytes()[start:].decode()


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("tags", "options", "reason"),
    [
        (DOUBLED, {}, r"/properties/tags.*pattern"),
        ({"const": "a b c d"}, {"finish_within_budget": 1}, "finish_within_budget"),
        ({"const": 1}, {"on_unsupported": "private words"}, 'must be "refuse" or "relax"'),
    ],
    ids=["schema", "budget", "option"],
)
def test_a_refusal_is_a_400_on_every_route(server, new_log, route, tags, options, reason):
    path, body, extra = ROUTES[route]
    refusals = server.metric("structured_plugin_refusals_total")
    reply = server.post(path, **{**body(new_schema(tags=tags), 2, options), **extra})
    assert reply.status_code == 400
    error = reply.json()["error"]
    assert re.search(reason, error["message"])
    assert error["type"] == (
        "invalid_request_error" if path == "/v1/messages" else "BadRequestError"
    )
    assert server.metric("structured_plugin_refusals_total") == refusals + 1
    assert len(re.findall(r"Request \S+: constraint [0-9a-f]{12} is refused", new_log())) == 1
    assert "private words" not in new_log()
    assert "Traceback" not in new_log()


@pytest.mark.parametrize("route", ROUTES)
def test_a_fault_of_the_host_is_a_503_on_every_route(server, new_log, route):
    path, body, extra = ROUTES[route]
    schema = new_schema(never=endless_schema())
    with ThreadPoolExecutor(1) as pool:
        replying = pool.submit(server.post, path, **{**body(schema, 2, {}), **extra})
        while not wait([replying], timeout=0.02).done:
            for process in server.compile_processes():
                with suppress(psutil.NoSuchProcess):
                    process.kill()
    reply = replying.result()
    assert reply.status_code == 503
    assert int(reply.headers["Retry-After"]) > 0
    error = reply.json()["error"]
    assert "Try again" in error["message"]
    assert error["type"] == (
        "overloaded_error" if path == "/v1/messages" else "Service Unavailable"
    )
    assert "Traceback" not in new_log()


@pytest.mark.parametrize("stream", [False, True])
def test_a_budget_with_no_room_to_end_reasoning_is_a_400(server, stream):
    request = {"structured_outputs": {"regex": "7"}, "max_tokens": 2, "stream": stream, **WITHIN}
    assert server.post("/v1/completions", prompt="Hi", **request).status_code == 200
    reply = server.post("/v1/completions", prompt=thinking.START, **request)
    assert reply.status_code == 400
    assert "needs 3 tokens" in reply.json()["error"]["message"]
    assert (
        server.series()['structured_plugin_refusals_total{process="engine_0",reason="budget"}'] == 0
    )


def test_a_refused_stream_is_a_400_on_coheres_route(server):
    reply = server.post(
        "/cohere/v2/chat",
        messages=[{"role": "user", "content": PROMPT}],
        response_format={"type": "json_object", "json_schema": record(tags=DOUBLED)},
        stream=True,
    )
    assert reply.status_code == 400
    assert "pattern" in reply.json()["message"]


@pytest.mark.parametrize("route", [name for name in ROUTES if name != "background"])
def test_a_relaxed_request_is_served_and_logged_once_on_every_route(server, new_log, route):
    path, body, extra = ROUTES[route]
    schema = new_schema(tags=DOUBLED)
    relaxed = server.metric("structured_plugin_relaxed_constraints_total")
    reply = server.post(path, **{**body(schema, 1, {"on_unsupported": "relax"}), **extra})
    assert reply.status_code == 200
    assert '"error":{' not in reply.text.replace(" ", "")
    assert server.metric("structured_plugin_relaxed_constraints_total") == relaxed + 1
    assert new_log().count("is relaxed. Dropped: /properties/tags pattern") == 1


def test_a_refusal_is_logged_with_the_id_that_the_client_gave(server, new_log):
    body = {"prompt": "Say", "structured_outputs": {"regex": "(a"}, "request_id": "mine"}
    assert server.post("/v1/completions", stream=True, **body).status_code == 400
    digest = hashlib.sha256(b"(a").hexdigest()[:12]
    assert f"Request cmpl-mine-0: constraint {digest} is refused" in new_log()


def test_one_prompt_that_leaves_too_few_tokens_refuses_the_whole_stream(server):
    prompts = [[100], [100] * 509]
    reply = server.post(
        "/v1/completions", prompt=prompts, max_tokens=None, **JSON, **WITHIN, **STREAM
    )
    assert reply.status_code == 400
    assert "leave 3" in reply.json()["error"]["message"]


def test_a_background_response_is_kept_only_if_it_is_accepted(server):
    for name, schema, status in [("good", {"const": 7}, 200), ("bad", {"$ref": "#"}, 400)]:
        body = response_body(schema, 8, {})
        reply = server.post("/v1/responses", request_id=f"resp_{name}", background=True, **body)
        assert reply.status_code == status
    with pytest.raises(openai.NotFoundError):
        server.client.responses.retrieve("resp_bad")
    while (response := server.client.responses.retrieve("resp_good")).status == "queued":
        time.sleep(0.2)
    assert response.output_text.strip() == "7"


def test_a_streams_headers_do_not_wait_for_its_first_token(server):
    engine = next(
        child
        for child in psutil.Process(server.process.pid).children()
        if "EngineCore" in " ".join(child.cmdline())
    )
    body = {"model": server.model, "prompt": "Say", "structured_outputs": {"regex": "held"}}
    server.complete("Say", max_tokens=1)  # the first request asks the engine what it supports
    engine.suspend()
    try:
        url = f"{server.url}/v1/completions"
        with httpx.stream("POST", url, json={**body, **STREAM}, timeout=120) as reply:
            assert reply.status_code == 200
            engine.resume()
            assert reply.read().endswith(b"[DONE]\n\n")
    finally:
        engine.resume()


@pytest.mark.slow
def test_what_a_render_server_emits_is_served(server, tmp_path, token):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    chat = {"messages": [{"role": "user", "content": PROMPT}], "temperature": 0, "max_tokens": 60}
    unreadable = tag({"type": "regex", "pattern": "("})
    with running(
        tmp_path / "log",
        *("--enable-auto-tool-choice", "--tool-call-parser", "hermes"),
        model=MODEL,
        verb="launch render",
        structured_outputs={"backend": "structured_plugin"},
    ) as renderer:
        path = "/v1/chat/completions/render"
        call = renderer.post(
            path,
            tools=[TOOL],
            tool_choice="required",
            logit_bias={token(" the"): 100},
            **{**chat, **WITHIN},
        )
        unchecked = renderer.post(path, response_format=unreadable, stream=True, **chat)

    generated = server.post("/inference/v1/generate", **call.json()).json()
    text = tokenizer.decode(generated["choices"][0]["token_ids"])
    first_call = json.loads(re.search(r"<tool_call>(.*?)</tool_call>", text, re.DOTALL)[1])
    assert is_person(json.dumps(first_call["arguments"]))

    # No other backend has judged it on the way: the refusal is ours.
    assert unchecked.status_code == 200
    refused = server.post("/inference/v1/generate", **unchecked.json())
    assert refused.status_code == 400
    assert "Structured output refused" in refused.json()["error"]["message"]
