"""`check` says of a tool what the server will do with it."""

import json

import pytest
from vllm.exceptions import VLLMValidationError

from harness.text import record
from tests.support.with_vllm import vllm_versions
from tests.support.with_vllm.tool_front_end import chat, named, shared_models, tool
from vllm_structured_plugin.cli.main import main

DIGIT = record(n={"type": "integer", "minimum": 0, "maximum": 9})
PIN = {"type": "grammar", "syntax": "regex", "definition": "[0-9]{4}"}


@pytest.fixture
def check(tmp_path, capsys):
    def run(request, *flags):
        path = tmp_path / "request.json"
        path.write_text(json.dumps({"model": "m", **request}))
        capsys.readouterr()
        return main(["check", str(path), *flags]), capsys.readouterr().out

    return run


@pytest.mark.parametrize("level", ["auto", "parameter"])
@pytest.mark.parametrize("name", ["hermes", "pythonic", "mimo", "cohere_command3", "hf"])
def test_a_tool_is_called_enforced_if_the_server_enforces_it(tmp_path_factory, check, name, level):
    front = shared_models(tmp_path_factory.getbasetemp()).front_end(name, tool_strict_level=level)
    for choice in ("auto", "required", named("f")):
        for strict in (None, True, False):
            tools = [tool("f", DIGIT, strict=strict)]
            try:
                constraint = front.constraint(chat(tools, choice))
            except VLLMValidationError:
                expected = "refused"
            else:
                expected = "exact" if "maximum" in str(constraint) else "offered"
            flags = ["--json", "--tool-call-parser", name, "--tool-strict-level", level]
            _, printed = check({"tools": tools, "tool_choice": choice}, *flags)
            assert json.loads(printed)["results"][0]["status"] == expected, (choice, strict)


def test_the_report_names_what_has_a_tool_sent(check):
    status, printed = check({"tools": [tool("f", DIGIT)]})
    assert status == 1
    assert "not enforced" in printed
    assert "--tool-strict-level parameter" in printed
    assert check({"tools": [tool("f", DIGIT)]}, "--tool-strict-level", "parameter")[0] == 0


def test_arguments_are_checked_in_the_parsers_notation(check):
    request = {"tools": [tool("f", DIGIT, strict=True)]}
    assert check(request, "--tool-call-parser", "pythonic", "--text", "n=9")[0] == 0
    assert check(request, "--tool-call-parser", "pythonic", "--text", "n=10")[0] == 1
    unwritable = {"tools": [tool("f", record(**{"a b": DIGIT}), strict=True)]}
    assert check(unwritable)[0] == 0
    assert "Rename it" in check(unwritable, "--tool-call-parser", "pythonic")[1]


def test_a_custom_tools_grammar_is_enforced_where_vllm_takes_it(check):
    request = {"input": "Hi", "tools": [{"type": "custom", "name": "pin", "format": PIN}]}
    status, printed = check(request, "--text", '{"input": "1234"}')
    assert (status, "Upgrade it" in printed) == (
        (1, True) if vllm_versions.IS_OLDER else (0, False)
    )
    assert check(request, "--text", '{"input": "123"}')[0] == 1


def test_a_custom_tool_is_refused_in_the_chat_api(check):
    status, printed = check({"tools": [{"type": "custom", "custom": {"name": "pin"}}]})
    assert status == 1
    assert "only on /v1/responses" in printed
