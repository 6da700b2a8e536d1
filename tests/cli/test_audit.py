"""What `audit` picks from traffic, and what it sends. `tests/engine/test_logprobs.py` replays."""

import json
from collections import Counter

import pytest

from harness.server import free_port
from harness.text import record
from vllm_structured_plugin.cli import sources
from vllm_structured_plugin.cli.audit import traffic
from vllm_structured_plugin.cli.audit.findings import Findings
from vllm_structured_plugin.cli.main import main

SCHEMA = record(city={"type": "string"})
HELLO = {"role": "user", "content": "Hi"}
CALL = {
    "id": "c",
    "type": "function",
    "function": {"name": "save", "arguments": '{"city": "Lima"}'},
}
CHAT_TOOLS = [
    {"type": "function", "function": {"name": "save", "description": "Keep", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "load", "parameters": {}}},
]


@pytest.fixture
def read(tmp_path):
    def jobs_and_problems(*requests):
        path = tmp_path / "log.jsonl"
        path.write_text("\n".join(map(json.dumps, requests)))
        findings = Findings()
        return traffic.read(sources.load(str(path), None), findings), list(findings.problems)

    return jobs_and_problems


def choosing(label, **fields):
    return {"prompt": "Hi", "structured_outputs": {"choice": [label]}, **fields}


def test_a_rare_schema_is_in_the_sample_and_the_sample_is_repeatable(read):
    jobs, _ = read(*[choosing("usual")] * 200, choosing("rare"), *[choosing("other")] * 50)
    sample = traffic.sample(jobs, 9)
    labels = Counter(job.body["structured_outputs"]["choice"][0] for job in sample)
    assert labels == {"usual": 4, "other": 4, "rare": 1}
    assert sample == traffic.sample(jobs, 9)
    assert len(traffic.sample(jobs, 1000)) == len(jobs)


def test_only_the_mask_steers_a_replay(read):
    steering = {"logit_bias": {"5": 100}, "bad_words": ["a"], "n": 3, "use_beam_search": True}
    ties = {"stream": True, "kv_transfer_params": {"remote_host": "elsewhere"}, "request_id": "1"}
    kept = {"cache_salt": "tenant", "vllm_xargs": {"schema_reading": "literal"}}
    (job,), _ = read(choosing("a", temperature=1, extra_body={**steering, **kept}, **ties))
    assert job.body.keys().isdisjoint({**steering, **ties})
    assert (job.body["temperature"], job.body["cache_salt"]) == (0, "tenant")
    assert job.body["vllm_xargs"] == {"schema_reading": "literal", "logprobs_before_mask": True}


RESPONSES = {
    "instructions": "Be brief",
    "input": [
        HELLO,
        {"type": "function_call", "call_id": "c", **CALL["function"]},
        {"type": "function_call_output", "call_id": "c", "output": "ok"},
    ],
    "max_output_tokens": 9,
    "tools": [{"type": "function", **tool["function"]} for tool in CHAT_TOOLS],
    "tool_choice": {"type": "function", "name": "save"},
}
ANTHROPIC = {
    "system": "Be brief",
    "messages": [
        HELLO,
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "c", "name": "save", "input": {"city": "Lima"}}],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "ok"}]},
    ],
    "max_tokens": 9,
    "tools": [
        {"name": "save", "description": "Keep", "input_schema": SCHEMA},
        {"name": "load", "input_schema": {}},
    ],
    "tool_choice": {"type": "tool", "name": "save"},
}


@pytest.mark.parametrize("request_body", [RESPONSES, ANTHROPIC], ids=["responses", "messages"])
def test_another_api_is_replayed_as_the_same_chat(read, request_body):
    chat = {
        "messages": [
            {"role": "system", "content": "Be brief"},
            HELLO,
            {"role": "assistant", "content": "", "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "c", "content": "ok"},
        ],
        "max_tokens": 9,
        "tools": CHAT_TOOLS,
        "tool_choice": {"type": "function", "function": {"name": "save"}},
    }
    (translated, given), _ = read(request_body, chat)
    assert (translated.body, translated.schemas) == (given.body, given.schemas)


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (SCHEMA, "no request to replay"),
        ({"model": "m", "structured_outputs": {"regex": "a"}}, "no prompt"),
        ({**RESPONSES, "previous_response_id": "r"}, "only its server has"),
        ({**RESPONSES, "input": [{"type": "mcp_call"}]}, '"mcp_call"'),
        ({**ANTHROPIC, "messages": 5}, '"int"'),
    ],
)
def test_what_cannot_be_replayed_is_named_and_the_rest_is_kept(read, line, reason):
    jobs, (problem,) = read(line, choosing("a"))
    assert reason in problem
    assert len(jobs) == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--url", "127.0.0.1:99999"], "--url"), (["--api-key", "secret\n2"], "API key")],
)
def test_a_wrong_argument_is_named_and_the_key_is_not_shown(tmp_path, capsys, flags, message):
    path = tmp_path / "request.json"
    path.write_text(json.dumps(choosing("a")))
    assert main(["audit", str(path), "--url", f"127.0.0.1:{free_port()}", *flags]) == 2
    printed = capsys.readouterr().err
    assert message in printed
    assert "secret" not in printed
