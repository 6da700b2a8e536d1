"""Every tool parser that vLLM registers, from the request to the parsed call."""

import json
import re

import jsonschema
import pytest
from vllm.exceptions import VLLMValidationError
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager

from harness.text import record
from tests.support import tool_parsers
from tests.support.seeds import seeded
from tests.support.tool_parsers import JSON, LARK, OLD_MISTRAL, REFUSED, TAG
from tests.support.tool_schemas import IMPERFECT, OTHER, PLAIN, RICH, RICH_AS_MEANT
from tests.support.with_vllm import vllm_versions
from tests.support.with_vllm.tool_front_end import (
    FrontEnd,
    chat,
    named,
    responses,
    shared_models,
    tool,
)
from vllm_structured_plugin.integration.frontend.tool_calls import formats, unenforced
from vllm_structured_plugin.program.program import Program

ROWS = {name: tool_parsers.ROWS[name] for name in vllm_versions.of_this_version(tool_parsers.ROWS)}
CHOICES = {"required": "required", "named": named("save"), "auto": "auto"}
KINDS = {"structural_tag": TAG, "json": JSON, "grammar": LARK}
# How a call starts, where no trigger says so and a random walk would stay in free text.
OPENINGS = {
    "beam": "<call save>",
    "kimi_k3": "<|close|>response<|sep|><|open|>tools<|sep|>",
    "openai": "<|channel|>commentary to=functions.",
    "llama3_json": '{"name": "',
    "llama4_json": '{"name": "',
    "pythonic": "[save(",
    "llama4_pythonic": "[save(",
    "xlam": '[{"name": "save", "arguments"',
    **dict.fromkeys(
        ("muse", "muse_glimmer", "musespark"), " to=save<|message|><atem:function_calls>"
    ),
    "cohere_command3": "<|START_ACTION|>",
    "cohere_command4": "<|START_ACTION|>",
}
ANSWER_OPENINGS = {
    "inkling": "<|content_text|>",
    **dict.fromkeys(("muse", "muse_glimmer", "musespark"), " to=user<|message|>"),
}
OPENING_TOKENS = {"mistral": "[TOOL_CALLS]", OLD_MISTRAL: "[TOOL_CALLS]", "ergo": "<ctrl3>"}
STEPS = (1, 1, 4)  # of each sample, the tokens in a delta of its stream


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return shared_models(tmp_path_factory.getbasetemp())


def front_end(models, name, **settings):
    if name == OLD_MISTRAL:
        return FrontEnd(models.old_tekken, "mistral")
    return models.front_end(name, **settings)


def test_the_table_has_every_parser_that_vllm_registers():
    assert ROWS.keys() - {OLD_MISTRAL} == set(ToolParserManager.list_registered())
    assert set(vllm_versions.of_this_version(formats.PARSERS)) == ROWS.keys() - {OLD_MISTRAL}


@pytest.mark.parametrize("case", CHOICES)
@pytest.mark.parametrize("name", ROWS)
def test_a_parser_enforces_what_the_table_says(models, name, case, monkeypatch):
    warnings = []
    monkeypatch.setattr(unenforced, "warn_once", warnings.append)
    front = front_end(models, name)
    found = _outcome(front, case)
    assert found == getattr(ROWS[name], case)
    assert not warnings
    if found == REFUSED:
        return
    if case == "required":
        assert (found == JSON) == (name in formats.DEMANDED_AS_JSON), "`check` goes by this"

    schemas = {"save": RICH, "other": OTHER}
    request = _request(schemas, case)
    constraint = front.constraint(request)
    meant = {**schemas, "save": RICH_AS_MEANT}
    rng = seeded()
    for step in STEPS:
        tokens = front.sample(constraint, rng, _opening(front, name, case, constraint))
        text = front.core.tokenizer.decode(tokens, skip_special_tokens=False)
        calls = _calls(front, name, request, tokens)
        assert calls, text
        if name != "openai":
            assert front.streamed(request, tokens, step)[1] == calls, text
        for called, arguments in calls:
            assert called == "save" or case != "named", text
            jsonschema.validate(arguments, meant[called])


@pytest.mark.parametrize("name", [name for name, row in ROWS.items() if row.required != REFUSED])
def test_tools_that_are_not_strict_are_served_whatever_their_schemas(models, name):
    front = front_end(models, name)
    imperfect = [tool(key, schema) for key, schema in IMPERFECT.items()]
    for tools, choice in (
        (imperfect, "required"),
        ([*imperfect, tool("save", PLAIN, strict=True)], "auto"),
    ):
        request = chat(tools, choice)
        before = request.model_dump(include={"tools", "tool_choice"})
        if constraint := front.constraint(request):
            assert front.core.allowed(front.core.start(constraint))
        assert request.model_dump(include={"tools", "tool_choice"}) == before


@pytest.mark.parametrize("name", [name for name, row in ROWS.items() if row.auto in (TAG, LARK)])
def test_a_schema_mistake_does_not_keep_a_call_from_being_read(models, name):
    front = front_end(models, name)
    constraint = front.constraint(_request({"save": OTHER}, "auto"))
    opening = _opening(front, name, "auto", constraint)
    tokens = front.sample(constraint, seeded(), opening)
    for properties in ([], None, {"on": True}):
        # Only our reader takes every ending that our tag for xLAM allows.
        faulty = tool("save", {"type": "object", "properties": properties}, strict=name == "xlam")
        request = chat([faulty], "auto")
        assert _calls(front, name, request, tokens)[0][0] == "save"


@pytest.mark.parametrize("case", ["auto", "required"])
@pytest.mark.parametrize(
    "name", [name for name, row in ROWS.items() if row.auto == TAG and name != "openai"]
)
def test_a_call_without_its_wrapper_does_not_escape_the_schema(models, name, case):
    front = front_end(models, name)
    request = _request({"save": record(n={"type": "integer", "enum": [777]})}, case)
    constraint = front.constraint(request)
    tokens = front.sample(constraint, seeded(), _opening(front, name, case, constraint))
    good = front.core.tokenizer.decode(tokens, skip_special_tokens=False)
    bad = good[: good.index("777")] + "999" + good[good.index("777") + 3 :]
    for marker in re.finditer(r"[<{]", bad[: bad.index("999")]):
        for text in (bad[marker.start() :], good + bad[marker.start() :]):
            if front.core.takes(constraint, text):
                assert ("save", {"n": 999}) not in front.calls(request, front.core.encode(text)), (
                    text
                )


ENFORCING = [name for name, row in ROWS.items() if row.auto != REFUSED]
# Each needs escapes in JSON and in Python, and has what a careless parser takes for its markup.
GRAMMARS = {
    "lark": r"""
        start: "edit\n" line+ "done"
        line: ("+" | "-") /["'\\{})\]é a]{1,4}/ LF
        %import common.LF""",
    "regex": r"""edit\n([+-]["'\\{})\]é a]{1,4}\n)+done""",
}


@pytest.mark.skipif(vllm_versions.IS_OLDER, reason="vLLM refuses such a tool itself")
@pytest.mark.parametrize(("syntax", "case"), [("lark", "auto"), ("regex", "named")])
@pytest.mark.parametrize("name", ENFORCING)
def test_a_custom_tools_input_matches_its_grammar(models, name, syntax, case):
    front = front_end(models, name)
    grammar = {"type": "grammar", "syntax": syntax, "definition": GRAMMARS[syntax]}
    tools = [{"type": "custom", "name": "save", "format": grammar}]
    request = responses(tools, "auto" if case == "auto" else {"type": "custom", "name": "save"})
    constraint = front.constraint(request)
    assert isinstance(front.compiled(constraint).target, Program)
    tokens = front.sample(constraint, seeded(), _opening(front, name, case, constraint))
    calls = _calls(front, name, request, tokens)
    assert calls
    assert all(re.fullmatch(GRAMMARS["regex"], arguments["input"]) for _, arguments in calls), calls
    if name != "openai":
        assert front.streamed(request, tokens, step=3)[1] == calls


@pytest.mark.parametrize("name", [name for name in ENFORCING if name != "beam"])
def test_under_none_the_model_cannot_open_a_call(models, name):
    front = front_end(models, name)
    core = front.core
    offered = front.constraint(_request({"save": OTHER}, "auto"))
    call = front.sample(offered, seeded(), _opening(front, name, "auto", offered))
    forbidden = front.constraint(chat([tool("save", OTHER)], "none"))
    assert isinstance(front.compiled(forbidden).target, Program)
    assert not core.commit(core.start(forbidden), call)
    answer = ANSWER_OPENINGS.get(name, "") + "No tool is needed: [1] < {2}."
    assert core.takes(forbidden, answer)


@pytest.mark.parametrize("name", ENFORCING)
def test_no_request_that_vllm_builds_reaches_a_grammar_library(models, name):
    has_reasoning = name in ReasoningParserManager.list_registered()
    settings = {"reasoning_parser_name": name} if has_reasoning else {}
    front = front_end(models, name, **settings)
    answers = [
        {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": PLAIN}}},
        {"response_format": {"type": "json_object"}},
        {"parallel_tool_calls": False},
    ]
    tools = [tool("save", PLAIN, strict=True), tool("other", OTHER)]
    for more in answers:
        for request in (chat(None, "none", **more), chat(tools, "auto", **more)):
            if constraint := front.constraint(request):
                assert isinstance(front.compiled(constraint).target, Program), more


@pytest.mark.parametrize("name", [name for name in ENFORCING if name != "openai"])
def test_a_marker_within_a_value_arrives_whole_or_is_kept_out(models, name):
    front = front_end(models, name)
    request = _request({"save": record(s={"type": "string", "pattern": "^777$"})}, "auto")
    constraint = front.constraint(request)
    tokens = front.sample(constraint, seeded(), _opening(front, name, "auto", constraint))
    call = front.core.tokenizer.decode(tokens, skip_special_tokens=False)
    request = _request({"save": record(s={"type": "string"})}, "auto")
    constraint = front.constraint(request)
    garbled = []
    for marker in dict.fromkeys(re.findall(r"<[^<>\n]+>|\[[A-Z_]+\]", call)):
        text = call.replace("777", f"a {marker} b", 1)
        if front.core.takes(constraint, text):
            tokens = front.core.encode(text)
            try:
                read = [front.calls(request, tokens), front.streamed(request, tokens)[1]]
            except ValueError:
                read = []
            if [calls[:1] for calls in read] != [[("save", {"s": f"a {marker} b"})]] * 2:
                garbled.append(marker)
    assert not garbled


def _request(schemas, case):
    strict = {"strict": True} if case == "auto" else {}
    return chat([tool(key, schema, **strict) for key, schema in schemas.items()], CHOICES[case])


def _outcome(front, case):
    try:
        constraint = front.constraint(_request({"save": RICH, "other": OTHER}, case))
    except VLLMValidationError:
        return REFUSED
    assert front.compiled(constraint).dropped == ()
    assert isinstance(front.compiled(constraint).target, Program), "it runs on a grammar library"
    (kind,) = constraint
    return KINDS[kind]


def _opening(front, name, case, constraint):
    if name in OPENING_TOKENS:
        return [front.core.tokenizer.get_vocab()[OPENING_TOKENS[name]]]
    if "json" in constraint:
        return []
    if name == "inkling" and case != "auto":
        return front.core.encode("<|content_invoke_tool_json|>")
    if name in OPENINGS or case != "auto":
        return front.core.encode(OPENINGS.get(name, ""))
    trigger = json.loads(constraint["structural_tag"])["format"]["triggers"][0]
    return front.core.encode("Let me see. " + trigger)


def _calls(front, name, request, tokens):
    if name != "openai":
        return front.calls(request, tokens)
    # Harmony's parser reads only the token ids of gpt-oss, whose vocabulary it would download.
    text = front.core.tokenizer.decode(tokens, skip_special_tokens=False)
    found = re.fullmatch(r"(?s).*?functions\.(\w+).*?<\|message\|>(.*?)(?:<\|end\|>)?", text)
    return [(found[1], json.loads(found[2]))]


@pytest.mark.skipif(vllm_versions.IS_OLDER, reason="the parser is new")
def test_no_control_token_is_text_within_ergos_arguments(models):
    front = front_end(models, "ergo")
    core = front.core
    constraint = front.constraint(_request({"save": record(note={"type": "string"})}, "auto"))
    request = core.start(constraint)
    before_text = len(core.encode("\n"))  # which takes the space that SentencePiece puts first
    opened = core.encode('\n{"name":"save","arguments":{"note":"a')[before_text:]
    assert core.commit(request, [*core.encode("<ctrl3>"), *opened])
    assert len(core.allowed(request)) > 1000
    assert set(core.allowed(request)).isdisjoint(core.tokenizer.all_special_ids)
