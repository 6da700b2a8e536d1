"""Logprobs from before the mask, the confidence in each field and `audit`, on a real server."""

import json
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForCausalLM

from harness.server import free_port, serve
from harness.text import MODEL, record
from vllm_structured_plugin import OptionError, field_confidence
from vllm_structured_plugin.cli.main import main

pytestmark = pytest.mark.engine

OWN = {"vllm_xargs": {"logprobs_before_mask": True}}
PLACE = record(city={"type": "string"}, country={"enum": ["Spain", "Italy", "Germany"]})
FORMAT = {"type": "json_schema", "json_schema": {"name": "place", "schema": PLACE}}
TOOLS = [{"type": "function", "function": {"name": "save", "parameters": PLACE}}]
EXAMPLES = [("Lisbon", "Portugal"), ("Rome", "Italy")]
LINES = "".join(f'{{"city": "{city}", "country": "{country}"}}\n' for city, country in EXAMPLES)


def conversation(city):
    messages = []
    for example, country in EXAMPLES:
        answer = json.dumps({"city": example, "country": country})
        messages.append({"role": "user", "content": f"Where is {example}?"})
        messages.append({"role": "assistant", "content": answer})
    return [*messages, {"role": "user", "content": f"Where is {city}?"}]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve(
        tmp_path_factory.mktemp("server") / "log",
        *("--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--async-scheduling"),
        structured_outputs={"backend": "structured_plugin"},
        speculative={
            "method": "grammar",
            "num_speculative_tokens": 4,
            "num_speculative_tokens_per_batch_size": [[1, 8, 4]],  # so that no clock decides
        },
    ) as started:
        yield started


@pytest.fixture(scope="module")
def judge():
    """The logprobs before each generated token, as transformers computes them."""
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)

    def logprobs(choice):
        with torch.no_grad():
            logits = model(torch.tensor([choice.prompt_token_ids + choice.token_ids])).logits
        return logits[0, len(choice.prompt_token_ids) - 1 : -1].log_softmax(dim=-1)

    return logprobs


def by_id(top):
    return {int(name.removeprefix("token_id:")): logprob for name, logprob in top.items()}


def test_in_a_mixed_batch_with_drafts_only_those_who_ask_get_the_models_own(server, judge):
    ids = {"return_token_ids": True, "return_tokens_as_token_ids": True, "max_tokens": 24}
    constrained = {"structured_outputs": {"json": PLACE}, **ids}
    bodies = [
        {**constrained, "logprobs": 3},
        {**constrained, "logprobs": 3, **OWN},
        {**constrained, **OWN},
        {**ids, "logprobs": 5, **OWN},
        {**constrained, "logprobs": 1, "temperature": 1.5, "seed": 1, **OWN},
    ]
    accepted = server.metric("vllm:spec_decode_num_accepted_tokens_total")
    with ThreadPoolExecutor(len(bodies)) as pool:
        choices = list(pool.map(lambda body: server.complete(LINES, **body).choices[0], bodies))
    assert server.metric("vllm:spec_decode_num_accepted_tokens_total") > accepted
    masked, own, without_logprobs, free, sampled = choices
    assert masked.text == own.text == without_logprobs.text
    assert without_logprobs.logprobs is None
    assert sum(masked.logprobs.token_logprobs) > sum(own.logprobs.token_logprobs) + 0.1
    for choice, count in ((own, 3), (free, 5), (sampled, 1)):
        rows = zip(choice.token_ids, choice.logprobs.top_logprobs, judge(choice), strict=True)
        for token, top, expected in rows:
            tokens = {token, *expected.topk(count).indices.tolist()}
            assert by_id(top) == pytest.approx(
                {each: float(expected[each]) for each in tokens}, abs=0.01
            )


def test_a_forbidden_token_that_is_asked_for_by_id(server, judge):
    body = {"logprobs": 1, "logprob_token_ids": [500], "return_tokens_as_token_ids": True, **OWN}
    constraint = {"choice": [" Spain"]}
    reply = server.complete("Paris", structured_outputs=constraint, return_token_ids=True, **body)
    (choice,) = reply.choices
    given = [by_id(top)[500] for top in choice.logprobs.top_logprobs]
    assert given == pytest.approx(judge(choice)[:, 500].tolist(), abs=0.01)


def test_beam_search_is_refused(server):
    body = {"prompt": "Hi", "structured_outputs": {"choice": ["a"]}, "use_beam_search": True}
    reply = server.post("/v1/completions", **body, **OWN)
    assert reply.status_code == 400
    assert "logprobs_before_mask" in reply.text


def ask(server, city, **body):
    return server.chat("", messages=conversation(city), logprobs=True, top_logprobs=5, **body)


def test_a_missing_label_shows_only_before_the_mask(server):
    paris = field_confidence(ask(server, "Paris", response_format=FORMAT, **OWN))
    assert (paris["/country"].overruled, paris["/country"].wanted) == (True, "France")
    assert paris["/country"].probability < 0.2 < paris["/city"].probability
    berlin = field_confidence(ask(server, "Berlin", response_format=FORMAT, **OWN))
    assert berlin["/country"].value == "Germany"
    assert not any(field.overruled for field in berlin.values())
    with pytest.raises(OptionError, match="from after the mask"):
        field_confidence(ask(server, "Paris", response_format=FORMAT))


def test_a_tool_call(server):
    tools = {"tools": TOOLS, "parallel_tool_calls": False}
    reply = ask(server, "Paris", **tools, tool_choice="required", **OWN)
    assert field_confidence(reply, schema=PLACE)["/country"].wanted == "France"


def test_a_response_and_a_stream_give_what_a_chat_does(server):
    expected = field_confidence(ask(server, "Paris", response_format=FORMAT, **OWN))["/country"]
    shared = {"model": MODEL, "temperature": 0, "top_logprobs": 5, "extra_body": OWN}
    response = server.client.responses.create(
        input=conversation("Paris"),
        text={"format": {"type": "json_schema", **FORMAT["json_schema"]}},
        include=["message.output_text.logprobs"],
        **shared,
    )
    chat = {"messages": conversation("Paris"), "response_format": FORMAT, "logprobs": True}
    with server.client.chat.completions.stream(**chat, **shared) as stream:
        streamed = stream.get_final_completion()
    for reply in (response, streamed):
        field = field_confidence(reply)["/country"]
        assert (field.value, field.wanted) == (expected.value, "France")
        assert field.probability == pytest.approx(expected.probability, rel=0.02)


def test_a_repeat_that_the_model_really_writes(server):
    prompt = '{"seen": [7, 7, 9]}\n' * 3
    numbers = record(seen={"type": "array", "items": {"type": "integer"}, "uniqueItems": True})
    reply = server.complete(prompt, structured_outputs={"json": numbers}, logprobs=5, **OWN)
    logprobs = reply.choices[0].logprobs
    assert "7, 7, 9" in "".join(logprobs.tokens)
    field = field_confidence(reply)["/seen/1"]
    assert field.value == 9
    nine = math.exp(logprobs.token_logprobs[logprobs.tokens.index("9")])
    assert field.probability == pytest.approx(nine, rel=0.05)


def audit(tmp_path, capsys, lines, *flags):
    path = tmp_path / "requests.jsonl"
    path.write_text(
        "\n".join(each if isinstance(each, str) else json.dumps(each) for each in lines)
    )
    status = main(["audit", str(path), *flags])
    printed = capsys.readouterr()
    return status, (printed.out + printed.err * (status == 2)).replace(str(path), "log")


def logged(city, **body):
    sampling = {"temperature": 1.3, "stream": True, "n": 2, "max_tokens": 40, "model": "alias"}
    return {"messages": conversation(city), "response_format": FORMAT, **sampling, **body}


def test_audit_finds_the_missing_label(server, tmp_path, capsys):
    lines = [logged("Berlin"), logged("Paris"), {"messages": conversation("Oslo")}]
    status, printed = audit(tmp_path, capsys, lines, "--url", f"{server.url}/v1/completions")
    assert status == 0
    assert printed.splitlines()[:2] == [
        'schema "place", as in log:1',
        '  /country: 50% overruled; wanted "France" (1 of 2)',
    ]
    assert printed.splitlines()[2].startswith("    log:2: wrote ")
    assert "Requests with no constraint: 1." in printed


def test_audit_replays_each_api_and_goes_on_after_a_bad_line(server, tmp_path, capsys):
    messages = conversation("Paris")
    days = {"prompt": "Monday, Tuesday, Wednesday, Thursday,", "max_tokens": 8}
    lines = [
        {"input": messages, "text": {"format": {"type": "json_schema", **FORMAT["json_schema"]}}},
        {
            "messages": messages,
            "max_tokens": 60,
            "tools": [{"name": "save", "input_schema": PLACE}],
            "tool_choice": {"type": "any"},
        },
        {"body": {**days, "structured_outputs": {"choice": [" Sunday"]}}},
        '{"messages": ',
        logged("Paris", max_tokens=10**6),
        logged("Paris", response_format=None, max_tokens=3, tool_choice="required", tools=TOOLS),
    ]
    status, printed = audit(tmp_path, capsys, lines, "--url", server.url, "--json")
    report = json.loads(printed)
    worst = {schema["kind"]: schema["fields"][0] for schema in report["schemas"]}
    assert [worst[kind]["pointer"] for kind in ("json", "tool", "choice")] == ["/country"] * 2 + [
        ""
    ]
    assert worst["json"]["wanted"] == [{"text": "France", "is_string": True, "count": 1}]
    assert worst["choice"]["examples"][0]["wanted"].startswith("Friday")
    not_replayed = sorted(problem["sources"] for problem in report["problems"])
    assert not_replayed == [["log:4"], ["log:5"], ["log:6"]]
    assert (status, report["ok"], report["summary"]["replayed"]) == (1, False, 3)


def test_audit_goes_on_from_the_start_of_a_character(server, tmp_path, capsys):
    """After a prompt that ends within a character, vLLM answers with the prompt's own text."""
    schema = record(k={"enum": ["👀", "👎"]})
    line = {"prompt": '{"k": "😀"}\n' * 3, "structured_outputs": {"json": schema}}
    _, printed = audit(tmp_path, capsys, [line], "--url", server.url)
    assert '/k: 100% overruled; wanted "😀" (1 of 1)' in printed


def test_audit_keeps_the_traffics_text_inert(server, tmp_path, capsys):
    forged = "\x1b[2J\nforged"
    schema = {"title": forged, **record(**{forged: {"const": f"\u202e{forged}"}})}
    line = {"prompt": LINES, "max_tokens": 60, "structured_outputs": {"json": schema}}
    _, printed = audit(tmp_path, capsys, [line], "--url", server.url)
    assert "100% overruled" in printed
    assert all(each.isprintable() and not each.startswith("forged") for each in printed.split("\n"))


def test_audit_stops_at_once_for_a_wrong_server_or_model(server, tmp_path, capsys):
    lines = [logged("Paris")]
    status, printed = audit(tmp_path, capsys, lines, "--url", f"127.0.0.1:{free_port()}")
    assert (status, "does not answer" in printed) == (2, True)
    status, printed = audit(tmp_path, capsys, lines, "--url", server.url, "--model", "other")
    assert (status, MODEL in printed) == (2, True)
