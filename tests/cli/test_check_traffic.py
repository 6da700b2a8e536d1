"""`vllm-structured check` on logs, folders and MCP replies."""

import gzip
import json

import pytest

from harness.text import record
from tests.support.constraints import DOUBLED, for_llguidance
from vllm_structured_plugin.cli.main import main

TEXT = {"type": "string"}
OPEN = {"type": "object", "properties": {"a": TEXT}, "required": ["a"]}
SET = record(tags=DOUBLED)
CHAT = {"model": "m", "messages": [{"role": "user", "content": "Grüße\u2028"}]}


def answering(schema):
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    return {**CHAT, "response_format": form}


def calling(schema, choice, **more):
    function = {"name": "f", "parameters": schema, **more}
    return {**CHAT, "tools": [{"type": "function", "function": function}], "tool_choice": choice}


REQUESTS = [
    answering(OPEN),
    CHAT,
    answering(SET),
    answering(OPEN),
    calling(SET, "required"),
    calling(SET, "auto"),
    calling(SET, "auto", strict=True),
    {"prompt": "x", "structured_outputs": {"grammar": for_llguidance('start: "a"')}},
    {**CHAT, "output_config": {"format": {"type": "json_schema", "schema": OPEN}}},
]
SUMMARY = {
    "constraints": 8,
    "distinct": 6,
    "unconstrained_requests": 1,
    "only_offered": 1,
    "exact": 2,
    "relaxed": 1,
    "offered": 1,
    "refused": 2,
    "unreadable": 0,
    "cautioned": 0,
    "reasons": [
        {"status": "refused", "category": "unsupported", "keyword": "pattern", "count": 2},
        {"status": "relaxed", "category": "unsupported", "keyword": "pattern", "count": 1},
        {"status": "offered", "category": "unsupported", "keyword": "pattern", "count": 1},
    ],
    "changes": {"closed": 1, "digits": 2, "repeats": 2},
    "runs_on": {"table": 3, "llguidance": 1},
}


def lines(documents):
    return "".join(json.dumps(document, ensure_ascii=False) + "\n" for document in documents)


@pytest.fixture
def report(tmp_path, capsys):
    def run(files, *flags, source=None, encoding="utf-8"):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_bytes(text.encode(encoding))
        status = main(["check", str(tmp_path / (source or next(iter(files)))), "--json", *flags])
        found = json.loads(capsys.readouterr().out)
        assert (status == 0) == found["ok"]
        return found

    return run


BATCH = [{"custom_id": "1", "method": "POST", "url": "/v1/x", "body": body} for body in REQUESTS]


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("log.jsonl", lines(REQUESTS), "utf-8"),
        ("log.txt", lines(REQUESTS).replace("\n", "\r\n\r\n"), "utf-8-sig"),
        ("batch.json", lines(BATCH), "utf-16"),
        ("web.log.1", lines({"request_body": json.dumps(body)} for body in REQUESTS), "utf-8"),
        ("app.jsonl", lines({"type": "in", "request": {"body": b}} for b in REQUESTS), "utf-8"),
        ("list.json", json.dumps(REQUESTS, indent=1), "utf-8"),
    ],
)
def test_traffic_is_summed_up_without_its_duplicates(report, name, text, encoding):
    assert report({name: text}, encoding=encoding)["summary"] == SUMMARY


def test_a_folder_is_searched_for_known_files(report):
    files = {f"in/{number}.json": json.dumps(body) for number, body in enumerate(REQUESTS[:4])}
    files |= {"in/more/rest.jsonl": lines(REQUESTS[4:]), "in/notes.txt": "(", "in/.old.json": "("}
    assert report(files, source="in")["summary"] == SUMMARY


def test_a_broken_line_loses_no_other(report):
    text = lines([answering(OPEN)]) + '{"model": \n' + lines([answering(SET)])
    results = report({"log.jsonl": text})["results"]
    assert [result["status"] for result in results] == ["exact", "unreadable", "refused"]
    assert results[1]["problems"][0]["reason"].startswith("line 2, column")


def test_a_log_that_was_cut_within_a_character_loses_only_that_line(report):
    text = json.dumps(answering(OPEN)) + '\n{"prompt": "\xc3'
    results = report({"log.jsonl": text}, encoding="latin-1")["results"]
    assert [result["status"] for result in results] == ["exact", "unreadable"]


@pytest.mark.parametrize("wrapping", ["{}", "event: message\ndata: {}\n\n"])
def test_an_mcp_reply(report, wrapping):
    tools = [{"name": "find", "inputSchema": OPEN}, {"name": "tag", "inputSchema": SET}]
    reply = json.dumps({"jsonrpc": "2.0", "id": 1, "result": {"tools": tools}})
    results = report({"reply": wrapping.format(reply)})["results"]
    assert [result["status"] for result in results] == ["exact", "relaxed"]
    assert results[1]["problems"][0]["tool"] == "tag"


def test_the_other_messages_of_an_mcp_session_are_no_error(report):
    session = [
        {"jsonrpc": "2.0", "id": 0, "result": {"protocolVersion": "1", "capabilities": {}}},
        {"jsonrpc": "2.0", "method": "notifications/initialized"},
        {"jsonrpc": "2.0", "id": 1, "result": {"tools": [{"name": "f", "inputSchema": OPEN}]}},
    ]
    assert report({"session.jsonl": lines(session)})["ok"]


def test_a_compressed_log(report):
    packed = gzip.compress(lines(REQUESTS).encode()).decode("latin-1")
    assert report({"log.jsonl.gz": packed}, encoding="latin-1")["summary"] == SUMMARY


def test_traffic_without_a_constraint_does_not_pass(report):
    assert not report({"log.jsonl": lines([CHAT, CHAT])})["ok"]


def test_a_tool_that_cannot_be_called_is_no_constraint(report):
    found = report({"log.jsonl": lines([calling(SET, "none", strict=True)])})
    assert (found["results"], found["summary"]["unconstrained_requests"]) == ([], 1)


def pet(key, **more):
    return {"type": "object", "properties": {key: TEXT}, **more}


@pytest.mark.parametrize(
    ("schema", "keywords"),
    [
        ({**TEXT, "pattern": "[A-Z]{2}"}, ["pattern"]),
        ({**TEXT, "pattern": "(?i)(^a$|^b$)"}, []),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, []),
        ({"type": "integer", "oneOf": [{"maximum": 5}, {"minimum": 3}]}, ["oneOf"]),
        ({"oneOf": [{"type": "integer"}, TEXT]}, []),
        ({"oneOf": [pet("purr"), pet("bark")]}, []),
        ({"oneOf": [pet(key, required=[key]) for key in ("purr", "bark")]}, []),
    ],
)
def test_what_may_make_answers_worse_gets_a_caution(report, schema, keywords):
    (result,) = report({"s.json": json.dumps(record(x=schema))})["results"]
    assert [(c["pointer"], c["keyword"]) for c in result["cautions"]] == [
        ("/properties/x", keyword) for keyword in keywords
    ]


LITERAL = {"schema_reading": "literal"}
CLOSING = {"disable_additional_properties": True}


@pytest.mark.parametrize(
    ("flags", "is_open"),
    [
        ({}, False),
        ({"--additional-config": {"structured_plugin": LITERAL}}, True),
        ({"--options": LITERAL, "--structured-outputs-config": {"backend": "auto"}}, True),
        ({"--options": LITERAL, "--structured-outputs-config": CLOSING}, False),
        ({"--options": LITERAL | CLOSING}, False),
    ],
)
def test_the_servers_flags_count(report, flags, is_open):
    given = [part for flag, value in flags.items() for part in (flag, json.dumps(value))]
    found = report({"s.json": json.dumps(OPEN)}, "--text", '{"a": "", "b": ""}', *given)
    assert found["ok"] == is_open


def test_a_misspelt_setting_is_an_error(capsys):
    flags = ["--structured-outputs-config", '{"disable_whitespace": true}']
    assert main(["check", "--regex", "a", *flags]) == 2
    assert "disable_whitespace" in capsys.readouterr().err


def test_the_text_report_shows_only_what_needs_attention(tmp_path, capsys):
    (tmp_path / "log.jsonl").write_text(lines(REQUESTS))
    main(["check", str(tmp_path / "log.jsonl")])
    printed = capsys.readouterr().out
    assert "log.jsonl:1" not in printed
    assert "log.jsonl:5 [tools f] (schema): enforced without" in printed
    assert "1 only offered, and so not enforced" in printed
    assert '2 "pattern" unsupported' in printed


def test_a_clients_keys_and_names_stay_text(tmp_path, capsys):
    forged = "x\nforged: enforced exactly\x1b[2J\u202e"
    function = {"name": forged, "parameters": record(**{forged: SET}), "strict": True}
    (tmp_path / "tools.json").write_text(json.dumps([{"type": "function", "function": function}]))
    assert main(["check", str(tmp_path / "tools.json")]) == 1
    printed = capsys.readouterr().out.split("\n")
    assert all(line.isprintable() and not line.startswith("forged") for line in printed)
    assert sum(r"x\nforged" in line for line in printed) == 2


def test_a_one_of_that_is_read_as_any_of_is_listed(report):
    schema = record(x={"oneOf": [{"type": "integer"}, {"type": "number"}]})
    (result,) = report({"s.json": json.dumps(schema)})["results"]
    assert "overlap" in result["changes"]
