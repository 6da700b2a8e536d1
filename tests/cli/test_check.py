"""`vllm-structured check`."""

import hashlib
import io
import json
import subprocess
import sys

import pytest

from harness.text import record
from tests.support.constraints import DOUBLED, for_llguidance
from vllm_structured_plugin.cli.main import main

GOOD = record(size={"enum": ["small", "no", "größer"]}, count={"type": "integer"})
GOOD_AS_YAML = """\
type: object
properties:
  size:
    enum: [small, no, größer]
  count: {type: integer}
required: [size, count]
additionalProperties: false
"""
BAD = record(tags=DOUBLED)


@pytest.fixture
def check(tmp_path, capsys):
    def run(content, *flags, name="input"):
        data = content if isinstance(content, bytes | str) else json.dumps(content)
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        status = main(["check", str(tmp_path / name), *flags])
        printed = capsys.readouterr().out
        return status, json.loads(printed)["results"] if "--json" in flags else printed

    return run


def tool(name, schema):
    return {"type": "function", "function": {"name": name, "parameters": schema}}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda schema: schema,
        lambda schema: {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}},
        lambda schema: {"text": {"format": {"type": "json_schema", "name": "x", "schema": schema}}},
        lambda schema: {"name": "f", "input_schema": schema},
        lambda schema: [tool("f", schema)],
        lambda schema: {"model": "m", "structured_outputs": {"json": schema}},
    ],
)
def test_a_schema_is_found_in_whatever_holds_it(check, wrap):
    assert check(wrap(GOOD))[0] == 0
    status, (result,) = check(wrap(BAD), "--json")
    assert status == 1
    assert [(p["pointer"], p["keyword"]) for p in result["problems"]] == [
        ("/properties/tags", "pattern")
    ]


def test_each_tool_gets_its_own_result(check):
    strict = {"name": "strict", "input_schema": BAD, "strict": True}
    status, printed = check([tool("fine", GOOD), tool("flawed", BAD), strict])
    assert status == 1
    assert "[fine] (schema): enforced exactly" in printed
    assert "[flawed] (schema): enforced without" in printed
    assert "[strict] (schema): refused" in printed


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("mark", ["", "\ufeff"], ids=["bare", "with_bom"])
@pytest.mark.parametrize("as_yaml", [False, True])
def test_files_as_people_save_them(check, encoding, mark, as_yaml):
    text = GOOD_AS_YAML if as_yaml else json.dumps(GOOD, indent=1, ensure_ascii=False)
    data = (mark + text).replace("\n", "\r\n").encode(encoding)
    _, (result,) = check(data, "--json")
    assert result["status"] == "exact"
    assert result["hash"] == hashlib.sha256(json.dumps(GOOD).encode()).hexdigest()[:12]


@pytest.mark.parametrize(
    ("content", "location"),
    [
        ('{\n "type": ,}', "line 2, column 10"),
        ("a: 1\n b: [", "line 2, column 3"),
        (b'{\n"\xe9"}', "line 2, column 2: not UTF-8."),
        (b'\xef\xbb\xbf{\n"\xe9"}', "line 2, column 2: not UTF-8."),
    ],
)
def test_a_broken_file_gets_line_and_column(check, content, location):
    status, printed = check(content)
    assert status == 1
    assert location in printed


@pytest.mark.parametrize(
    ("content", "text", "column", "expected"),
    [
        (GOOD, '{"size": "big"}', 11, ['`größer"`', '`no"`', '`small"`']),
        (GOOD, '{"size": "no"', 14, ["`,`", "white space"]),
        (r"\d{2}-x", "1a", 2, ["one of 0-9"]),
        ('root ::= "yes" | "no"', "nope", 3, ["the end"]),
        ('start: "on" ("ce" | "ly")', "one", 3, ["`ce`", "`ly`"]),
        (for_llguidance('start: "on" ("ce" | "ly")'), "one", 3, ["`ce`", "`ly`"]),
        ({"items": {"pattern": "^ab?$"}, "uniqueItems": True}, '["a","a"]', 8, ['`b"`']),
    ],
)
def test_a_text_is_traced_to_its_first_forbidden_character(check, content, text, column, expected):
    status, (result,) = check(content, "--text", text, "--json")
    assert status == 1
    assert (result["text"]["column"], result["text"]["expected"]) == (column, expected)


def test_a_pydantic_model(tmp_path, monkeypatch, capsys):
    source = (
        "import pydantic\n"
        "class Basket(pydantic.BaseModel):\n"
        "    fruit: str = pydantic.Field(json_schema_extra={'pattern': '(?>a)'})\n"
    )
    (tmp_path / "shop_models.py").write_text(source)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert main(["check", "shop_models:Basket"]) == 1
    assert '/properties/fruit: "pattern"' in capsys.readouterr().out


def test_standard_input(monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(json.dumps(GOOD).encode())))
    assert main(["check"]) == 0
    assert "enforced exactly" in capsys.readouterr().out


def test_it_loads_nothing_heavy():
    code = (
        "import sys; from vllm_structured_plugin.cli.main import main; "
        "main(['check', '--text', '1']); print({'vllm', 'torch', 'numba'} & set(sys.modules))"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], input="{}", text=True)
    assert printed.splitlines()[-2:] == ["  the text is allowed", "set()"]


def test_a_request_is_read_with_its_own_options(check):
    request = {
        "response_format": {"type": "text"},
        "structured_outputs": {"json": BAD},
        "vllm_xargs": {"on_unsupported": "relax"},
    }
    assert [result["status"] for result in check(request, "--json")[1]] == ["relaxed"]


def test_a_file_that_is_no_constraint_does_not_pass(check):
    assert check({"name": "a", "age": 3}, "--json")[1][0]["status"] == "unreadable"
