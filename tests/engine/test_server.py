"""`vllm serve` through the `openai` client: async scheduling, with drafts from the grammar."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
from transformers import AutoTokenizer

from tests.support import thinking
from tests.support.core import MODEL
from tests.support.people import PERSON, PROMPTS, is_person
from tests.support.server import serve
from tests.support.text import record, tag

pytestmark = pytest.mark.engine

PROMPT = PROMPTS[0]
JSON = {"structured_outputs": {"json": PERSON}}
WITHIN = {"vllm_xargs": {"finish_within_budget": True}}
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
        *("--reasoning-parser-plugin", thinking.__file__),
        structured_outputs={"backend": "structured_plugin", **thinking.SETTINGS},
        speculative={"method": "grammar", "num_speculative_tokens": 4},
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
    strict = {**TOOL, "function": {**TOOL["function"], "strict": True}}
    assert content(server.chat("Say hello.", tools=[strict], tool_choice="auto", max_tokens=4))


def test_beam_search_keeps_the_constraint(server):
    reply = server.chat(
        PROMPT, structured_outputs={"choice": ["qz", "zq"]}, use_beam_search=True, n=2
    )
    assert {choice.message.content for choice in reply.choices} <= {"qz", "zq"}


def test_a_refusal_is_a_400_with_the_place(server):
    schema = record(tags={"type": "array", "uniqueItems": True})
    with pytest.raises(openai.BadRequestError, match=r"/properties/tags.*uniqueItems"):
        server.chat(PROMPT, structured_outputs={"json": schema})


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
    with pytest.raises(openai.APIStatusError, match="allowed_token_ids"):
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
    ambiguous = 'root ::= part+ "!"\npart ::= [a-z ] | [a-z ] part+ part+'
    hostile = [
        {"structured_outputs": {"json": chain}},
        {"response_format": tag({"type": "json_schema", "json_schema": chain})},
        {"structured_outputs": {"json": chain}, "tools": [TOOL], "parallel_tool_calls": False},
        {"structured_outputs": {"choice": [f"item {n}" for n in range(500_000)]}},
        {"structured_outputs": {"grammar": ambiguous}, "logit_bias": {token(" information"): 100}},
        {"structured_outputs": {"json": {"$ref": "#"}}},
        {"structured_outputs": {"grammar": "root ::= root"}},
        {**JSON, "stop_token_ids": [-1]},
        {**JSON, "stop_token_ids": [10**7]},
    ]
    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        streams = [pool.submit(server.chat, prompt, stream=True, **JSON) for prompt in PROMPTS]
        for body in hostile:
            with pytest.raises(openai.APIStatusError):
                server.chat(PROMPT, **body)
    for stream in streams:
        assert is_person("".join(chunk.choices[0].delta.content or "" for chunk in stream.result()))


def test_operators_can_see_what_happens(server, log):
    test_a_refusal_is_a_400_with_the_place(server)
    server.chat(PROMPT, **JSON, max_tokens=12, **WITHIN)
    with pytest.raises(openai.APIStatusError):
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
        next(reply.iter_lines())
    while server.metric("vllm:num_requests_running"):
        time.sleep(0.2)
    assert server.metric("vllm:generation_tokens_total") - before < 400


def test_a_stop_string_may_share_its_token_with_half_a_character(server, token):
    bias = {token(" 😀"): 100, token("<|im_end|>"): -100, token("<|endoftext|>"): -100}
    reply = server.complete(
        "Say", structured_outputs={"regex": "a b( 😀)?"}, stop=[" "], logit_bias=bias
    )
    assert reply.choices[0].text == "a b"


def test_an_end_token_stays_hidden_where_markup_is_shown(server):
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


def test_the_responses_api_marks_a_steered_output(server):
    form = {"format": {"type": "json_schema", "name": "person", "schema": PERSON}}
    reply = server.client.responses.create(
        model=server.model,
        input=PROMPT,
        text=form,
        max_output_tokens=12,
        temperature=0,
        extra_body=WITHIN,
    )
    assert is_person(reply.output_text)
    assert reply.incomplete_details.reason == "max_output_tokens"
