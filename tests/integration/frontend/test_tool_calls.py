"""What the front end does with tools, beyond the table of parsers."""

import copy
import json

import jsonschema
import pytest
from vllm.exceptions import VLLMValidationError

from harness.text import record
from tests.support.constraints import for_llguidance
from tests.support.seeds import seeded
from tests.support.tool_schemas import IMPERFECT, OTHER, PLAIN, TEXT
from tests.support.with_vllm import vllm_versions
from tests.support.with_vllm.tool_front_end import (
    RESPONSE_TEMPLATE,
    FrontEnd,
    chat,
    named,
    responses,
    shared_models,
    tool,
)
from vllm_structured_plugin.common.options import BACKEND
from vllm_structured_plugin.compiler.schema.read import argument_types
from vllm_structured_plugin.integration.frontend.tool_calls import unenforced

DIGIT = record(n={"type": "integer", "minimum": 0, "maximum": 9})
OPTIONAL = {"type": "object", "properties": {"a": {"const": 1}, "b": {"const": 2}}}
A_FIRST = {**OPTIONAL, "required": ["a"]}
ANSWER = {"type": "json_schema", "json_schema": {"name": "answer", "schema": A_FIRST}}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return shared_models(tmp_path_factory.getbasetemp())


@pytest.fixture
def warnings(monkeypatch):
    seen = []
    monkeypatch.setattr(
        unenforced.logger, "warning", lambda text, *values: seen.append(text % values)
    )
    unenforced.warn_once.cache_clear()
    return seen


def hermes(name, arguments):
    return f'<tool_call>{{"name": "{name}", "arguments": {json.dumps(arguments)}}}</tool_call>'


def streamed_arguments(front, request, text):
    assert front.core.takes(front.constraint(request), text)
    reader = front.parser(request)
    streamed = ""
    tokens = front.core.encode(text)
    for count, token in enumerate(tokens, 1):
        piece = front.core.tokenizer.decode([token])
        delta = reader.parse_delta(piece, [token], request, [], finished=count == len(tokens))
        for call in (delta and delta.tool_calls) or ():
            streamed += call.function.arguments or ""
    return json.loads(streamed)


def flat(name, parameters, **more):
    return {"type": "function", "name": name, "parameters": parameters, **more}


@pytest.mark.parametrize(
    ("choice", "strict", "level", "is_enforced"),
    [
        ("required", None, None, True),
        ("required", False, None, False),
        (named("f"), None, None, True),
        (named("f"), False, None, False),
        ("auto", True, None, True),
        (None, True, None, True),
        ("auto", None, None, False),
        ("auto", None, "function", False),
        ("auto", None, "parameter", True),
    ],
)
@pytest.mark.parametrize("name", ["hermes", "poolside_v1"])
def test_which_tools_are_enforced(models, name, choice, strict, level, is_enforced):
    front = models.front_end(name, tool_strict_level=level)
    tools = [tool("f", DIGIT, strict=strict), tool("g", OTHER, strict=True)]
    constraint = front.constraint(chat(tools, choice))

    def takes(n):
        xml = f"<tool_call>f<arg_key>n</arg_key><arg_value>{n}</arg_value></tool_call>"
        return front.core.takes(constraint, hermes("f", {"n": n}) if name == "hermes" else xml)

    assert takes(9)
    assert takes(10) != is_enforced


@pytest.mark.parametrize("name", ["hermes", "pythonic", "mistral", "cohere_command3", "kimi_k3"])
@pytest.mark.parametrize("fault", ["dangling", "twice"])
def test_only_the_clients_own_strict_gets_a_tool_refused(models, name, fault):
    front = models.front_end(name, tool_strict_level="parameter")

    def constraint(strict):
        tools = [tool("good", OTHER), tool("bad", IMPERFECT[fault], strict=strict)]
        return front.constraint(chat(tools, "required"))

    for strict in (None, False):
        assert {problem.tool for problem in front.dropped(constraint(strict))} == {"bad"}
    with pytest.raises(VLLMValidationError, match='tool "bad", at /properties/a:') as caught:
        front.core.start(constraint(True))
    assert str(caught.value).count("bad") == 1


def test_tools_keep_their_own_definitions_in_a_list_of_calls(models):
    front = models.front_end("pythonic")
    tools = [tool(name, IMPERFECT[name]) for name in ("one_item", "another_item")]
    constraint = front.constraint(chat(tools, "required"))
    for name, own in (("one_item", 1), ("another_item", 2)):
        for value in (1, 2):
            text = json.dumps([{"name": name, "parameters": {"a": value}}])
            assert front.core.takes(constraint, text) == (value == own)


@pytest.mark.parametrize("name", ["hermes", "pythonic", "beam", "cohere_command4"])
def test_a_response_echoes_no_mark(models, name):
    request = responses([flat("f", DIGIT)], "required")
    echoed = {"tools", "tool_choice", "text"}
    before = request.model_dump(include=echoed)
    for _ in range(2):  # once for each turn, if the server runs a tool itself
        assert BACKEND in json.dumps(models.front_end(name).constraint(request))
        assert request.model_dump(include=echoed) == before


def test_namespaces_and_custom_tools_are_enforced(models):
    front = models.front_end("hermes")
    space = {"type": "namespace", "name": "box", "description": "", "tools": [flat("f", DIGIT)]}
    constraint = front.constraint(responses([space, {"type": "custom", "name": "sh"}], "required"))
    assert front.core.takes(constraint, hermes("box__f", {"n": 1}))
    assert not front.core.takes(constraint, hermes("box__f", {"n": 10}))
    assert front.core.takes(constraint, hermes("sh", {"input": "ls"}))
    assert not front.core.takes(constraint, hermes("sh", {"input": 1}))


@pytest.mark.skipif(vllm_versions.IS_OLDER, reason="vLLM refuses such a tool itself")
def test_a_grammar_that_is_loaded_later_is_enforced(models):
    front = models.front_end("hermes")
    deferred = {"type": "custom", "name": "pin", "defer_loading": True}
    digits = {"type": "grammar", "syntax": "regex", "definition": "[0-9]{4}"}
    search = [
        {"type": "tool_search_call", "call_id": "1", "arguments": {}},
        {"type": "tool_search_output", "call_id": "1", "tools": [{**deferred, "format": digits}]},
    ]
    constraint = front.constraint(responses([deferred], "auto", input=search))
    assert front.core.takes(constraint, hermes("pin", {"input": "1234"}))
    assert not front.core.takes(constraint, hermes("pin", {"input": "123"}))


def test_a_choice_of_the_servers_own_tool_demands_no_function(models):
    request = responses(
        [flat("f", DIGIT), {"type": "code_interpreter", "container": "auto"}],
        {"type": "code_interpreter"},
    )
    assert not models.front_end("poolside_v1").constraint(request)


def test_cohere_takes_the_answers_format_of_a_response_beside_tools(models):
    front = models.front_end("cohere_command3")
    text = {"format": {"type": "json_schema", "name": "answer", "schema": DIGIT}}
    constraint = front.constraint(responses([flat("f", OTHER)], "auto", text=text))
    assert front.core.takes(constraint, '<|START_RESPONSE|>{"n": 9}<|END_RESPONSE|>')
    assert not front.core.takes(constraint, '<|START_RESPONSE|>{"n": 10}<|END_RESPONSE|>')


@pytest.mark.parametrize("name", ["hermes", "pythonic"])
def test_allowed_tools_are_the_only_ones_called(models, name):
    front = models.front_end(name)
    rng = seeded()
    allowed = [{"type": "function", "name": "g"}]
    choice = {"type": "allowed_tools", "mode": "required", "tools": allowed}
    request = responses([flat("f", DIGIT), flat("g", OTHER)], choice)
    constraint = front.constraint(request)
    calls = [call for _ in range(6) for call in front.calls(request, front.sample(constraint, rng))]
    assert {(called, *arguments) for called, arguments in calls} == {("g", "on")}


@pytest.mark.parametrize(
    ("name", "template"),
    [
        ("hermes", "{}"),
        ("granite4", "{}"),
        ("openai", "<|channel|>final json<|message|>{}"),
        ("cohere_command3", "<|START_RESPONSE|>{}<|END_RESPONSE|>"),
        ("beam", "<answer>{}</answer>"),
    ],
)
def test_an_answer_in_a_tag_keeps_the_order_of_its_keys(models, name, template):
    front = models.front_end(name)
    request = chat([tool("f", DIGIT, strict=True)], "auto", response_format=ANSWER)
    constraint = front.constraint(request)
    assert list(constraint) == ["structural_tag"]
    assert front.core.takes(constraint, template.format('{"a": 1, "b": 2}'))
    assert not front.core.takes(constraint, template.format('{"b": 2, "a": 1}'))


@pytest.mark.parametrize(
    ("name", "template"),
    [
        ("glm47", "<tool_call>f<arg_key>code</arg_key><arg_value>{}</arg_value></tool_call>"),
        ("mimo", "<tool_call><function=f><parameter=code>{}</parameter></function></tool_call>"),
        (
            "minimax_m2",
            '\n<minimax:tool_call>\n<invoke name="f">\n<parameter name="code">{}</parameter>'
            "</invoke>\n</minimax:tool_call>",
        ),
    ],
)
def test_white_space_at_the_ends_of_a_string_counts_and_is_kept(models, name, template):
    front = models.front_end(name)
    code = "    return x\n"
    request = chat([tool("f", record(code={**TEXT, "maxLength": len(code)}))], "required")
    constraint = front.constraint(request)
    assert front.core.takes(constraint, template.format(code))
    assert not front.core.takes(constraint, template.format("\n" + code))
    assert front.calls(request, front.core.encode(template.format(code))) == [("f", {"code": code})]


@pytest.mark.parametrize("name", ["poolside_v1", "dots", "cohere_command3"])
def test_parallel_calls_can_be_ruled_out(models, name):
    front = models.front_end(name)
    rng = seeded()

    def max_calls(parallel):
        request = chat([tool("f", OTHER)], "required", parallel_tool_calls=parallel)
        constraint = front.constraint(request)
        opening = front.core.encode("<|START_ACTION|>" if "cohere" in name else "")
        outputs = [front.sample(constraint, rng, opening) for _ in range(12)]
        return max(len(front.calls(request, tokens)) for tokens in outputs)

    assert max_calls(True) > max_calls(False) == 1


@pytest.mark.parametrize("name", ["cohere_command3", "beam"])
def test_no_parser_runs_xgrammar_on_the_event_loop(models, name, monkeypatch):
    for method in ("from_json_schema", "from_regex"):
        monkeypatch.delattr(f"xgrammar.Grammar.{method}")
    request = chat([tool("f", DIGIT, strict=True)], "auto", response_format=ANSWER)
    assert models.front_end(name).constraint(request)


def test_what_is_not_enforced_is_logged_once(models, warnings, monkeypatch):
    monkeypatch.setenv("VLLM_ENFORCE_STRICT_TOOL_CALLING", "0")
    front = models.front_end("inkling")
    for choice in ("required", "required", named("f"), "auto", "none"):
        front.constraint(chat([tool("f", DIGIT)], choice))
    assert ['"inkling"' in text for text in warnings] == [True, True]
    assert '"required"' in warnings[0]
    assert "named" in warnings[1]


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_gpt_oss_enforces_a_function_beside_a_built_in_tool(models, choice):
    front = models.front_end("openai")
    tools = [flat("f", DIGIT, strict=True), {"type": "code_interpreter", "container": "auto"}]
    constraint = front.constraint(responses(tools, choice))
    call = "<|channel|>commentary to=functions.f json<|message|>"
    assert front.core.takes(constraint, call + '{"n": 9}')
    assert not front.core.takes(constraint, call + '{"n": 10}')
    assert front.core.takes(constraint, "<|channel|>analysis to=python code<|message|>print(1)")


@pytest.mark.parametrize("name", ["hy_v3", "hy_v4"])
def test_hunyuans_markers_may_have_a_suffix(models, name):
    markers = "tool_calls tool_call tool_sep arg_key arg_value".split()
    tokenizer = copy.copy(models.usual.tokenizer)
    tokenizer.get_vocab = lambda: {f"<{end}{key}:a1>": 0 for key in markers for end in ("", "/")}
    tokenizer.init_kwargs = {**tokenizer.init_kwargs, "token_suffix": ":a1"}
    front = FrontEnd(models.usual, name, tokenizer)
    request = chat([tool("f", DIGIT, strict=True)], "auto")
    constraint = front.constraint(request)
    call = "f<tool_sep>" if name == "hy_v3" else "f"
    call += "<arg_key>n</arg_key><arg_value>9</arg_value>"
    text = f"<tool_calls><tool_call>{call}</tool_call></tool_calls>".replace(">", ":a1>")
    assert front.core.takes(constraint, text)
    assert not front.core.takes(constraint, text.replace("9", "10"))
    assert front.calls(request, front.core.encode(text)) == [("f", {"n": 9})]


@pytest.mark.parametrize("notation", ["xml", "xml_typed", "json"])
def test_k2_horizon_is_enforced_in_the_format_that_a_request_chooses(models, notation):
    front = models.front_end("k2_horizon")
    chosen = {"chat_template_kwargs": {"tool_call_format": notation}}
    request = chat([tool("f", PLAIN)], "required", **chosen)
    tokens = front.sample(front.constraint(request), seeded())
    calls = front.calls(request, tokens)
    assert front.streamed(request, tokens)[1] == calls
    jsonschema.validate(calls[0][1], PLAIN)


@pytest.mark.parametrize(
    "call",
    [
        '{"name":"f","parameters":{"n":N}}',
        '\n{\n  "name" : "f",\n  "arguments": {"n": N}\n}',
        '{"type": "function", "name": "f", "parameters": {"n": N}}',
        'Let me see. <|python_tag|>{ "name": "f", "parameters": {"n": N}}',
    ],
)
def test_llamas_call_is_enforced_however_it_is_spaced(models, call):
    front = models.front_end("llama3_json")
    request = chat([tool("f", DIGIT, strict=True)], "auto")
    constraint = front.constraint(request)
    assert front.core.takes(constraint, call.replace("N", "9"))
    assert not front.core.takes(constraint, call.replace("N", "10"))
    assert front.calls(request, front.core.encode(call.replace("N", "9"))) == [("f", {"n": 9})]


@pytest.mark.parametrize("choice", ["auto", "required", {"type": "function", "name": "f"}])
def test_mistral_is_enforced_on_the_responses_api(models, choice):
    front = models.front_end("mistral")
    request = responses([flat("f", DIGIT, strict=True)], choice)
    constraint = front.constraint(request)
    assert mistral_takes(front, constraint, {"n": 9})
    assert not mistral_takes(front, constraint, {"n": 10})
    tokens = front.core.encode('[TOOL_CALLS]f[ARGS]{"n": 9}')
    assert front.calls(request, tokens) == front.streamed(request, tokens)[1] == [("f", {"n": 9})]


def test_beam_enforces_what_it_can_of_xml_arguments(models, warnings):
    tokenizer = copy.copy(models.usual.tokenizer)
    tokenizer.response_template = copy.deepcopy(RESPONSE_TEMPLATE)
    tokenizer.response_template["fields"]["tool_calls"].update(
        content="xml-inline", content_args={"tag_pattern": r"<p (?P<key>\w+)>(?P<value>.*?)</p>"}
    )
    front = FrontEnd(models.usual, "beam", tokenizer)
    tools = [tool("f", DIGIT), *(tool(name, schema) for name, schema in IMPERFECT.items())]
    constraint = front.constraint(chat(tools, "required"))
    assert front.core.takes(constraint, "<call f><p n>9</p></call>")
    assert not front.core.takes(constraint, "<call f><p n>10</p></call>")
    assert sum('"beam"' in text for text in warnings) == 1


def mistral_takes(front, constraint, arguments, name="f"):
    core = front.core
    ids = core.tokenizer.get_vocab()
    request = core.start(constraint)
    call = [ids["[TOOL_CALLS]"], *core.encode(name), ids["[ARGS]"]]
    tokens = [*call, *core.encode(json.dumps(arguments))]
    return core.commit(request, tokens) and core.eos in core.allowed(request)


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({**TEXT, "format": "date"}, "2024-02-28", "soon"),
        ({**TEXT, "pattern": "^a+$", "maxLength": 2}, "aa", "aaa"),
        ({"type": "number", "multipleOf": 0.5}, 1.5, 1.25),
        ({"type": "array", "prefixItems": [TEXT, {"const": 1}]}, ["a", 1], ["a", 2]),
        ({"type": "array", "uniqueItems": True}, [1, 2], [1, 1]),
        ({"patternProperties": {"^x": TEXT}, "type": "object"}, {"x": ""}, {"x": 1}),
    ],
)
@pytest.mark.parametrize("strict", [None, True])
def test_mistral_enforces_keywords(models, schema, valid, invalid, strict):
    front = models.front_end("mistral")
    constraint = front.constraint(chat([tool("f", record(a=schema), strict=strict)], "required"))
    assert not front.dropped(constraint)
    assert mistral_takes(front, constraint, {"a": valid})
    assert not mistral_takes(front, constraint, {"a": invalid})


@pytest.mark.parametrize("strict", [True, None])
def test_a_mistral_tool_keeps_its_additional_properties(models, strict):
    front = models.front_end("mistral")
    schema = {**record(a=TEXT), "additionalProperties": {"type": "integer"}}
    constraint = front.constraint(chat([tool("f", schema, strict=strict)], "required"))
    assert mistral_takes(front, constraint, {"a": "", "b": 1})
    assert not mistral_takes(front, constraint, {"a": "", "b": ""})


def test_a_schema_mistake_does_not_keep_a_stream_from_being_read(models):
    front = models.front_end("k2_horizon")
    request = chat([tool("f", OTHER)], named("f"))
    tokens = front.sample(front.constraint(request), seeded())
    request.tools[0].function.parameters["properties"] = []
    reader = front.parser(request)
    text = front.core.tokenizer.decode(tokens)
    delta = reader.parse_delta(text, tokens, request, [], finished=True)
    assert [call.function.name for call in delta.tool_calls] == ["f"]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"$ref": "#/$defs/Digit"}, '{"n": 1}', {"n": 1}),
        ({"type": "string", "enum": ["a"], "nullable": True}, "null", None),
        ({"type": "str"}, "12", "12"),
        (TEXT, "null", "null"),
        ({"type": ["integer", "boolean"]}, "true", True),
    ],
)
@pytest.mark.parametrize(
    ("name", "template"),
    [
        ("glm47", "<tool_call>f<arg_key>x</arg_key><arg_value>{}</arg_value></tool_call>"),
        (
            "dots",
            '<dots_function_call><invoke name="f"><parameter name="x">{}</parameter></invoke>'
            "</dots_function_call>",
        ),
    ],
)
def test_a_streamed_argument_has_the_type_that_was_meant(
    models, name, template, schema, text, value
):
    front = models.front_end(name)
    parameters = {"$ref": "#/$defs/Root", "$defs": {"Root": record(x=schema), "Digit": DIGIT}}
    request = chat([tool("f", parameters)], "required")
    assert streamed_arguments(front, request, template.format(text)) == {"x": value}


@pytest.mark.parametrize(("text", "value"), [("null", None), ("12", "12")])
def test_hy_v3_streams_null_beside_strings(models, text, value):
    front = models.front_end("hy_v3")
    request = chat([tool("f", record(x={"type": ["string", "null"]}), strict=True)], "auto")
    call = f"<tool_call>f<tool_sep><arg_key>x</arg_key><arg_value>{text}</arg_value></tool_call>"
    assert streamed_arguments(front, request, f"<tool_calls>{call}</tool_calls>") == {"x": value}


def test_a_type_that_only_the_parser_knows_is_left_to_it(models):
    front = models.front_end("glm47")
    request = chat([tool("f", record(x={"type": "int32"}))], "auto")
    text = "<tool_call>f<arg_key>x</arg_key><arg_value>12</arg_value></tool_call>"
    assert front.calls(request, front.core.encode(text)) == [("f", {"x": 12})]


def test_null_beside_strings_has_no_white_space_that_would_make_it_one(models):
    front = models.front_end("glm47")
    constraint = front.constraint(chat([tool("f", record(x={"enum": ["a", None]}))], "required"))
    template = "<tool_call>f<arg_key>x</arg_key><arg_value>{}</arg_value></tool_call>"
    assert front.core.takes(constraint, template.format("null"))
    assert not front.core.takes(constraint, template.format(" null"))


def test_types_are_found_beside_cycles_doubling_references_and_mistakes():
    definitions = {f"d{n}": {"anyOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 50} for n in range(5000)}
    deep = TEXT
    for _ in range(5000):
        deep = {"items": deep}
    properties = {
        "doubling": {"$ref": "#/$defs/d0"},
        "cycle": {"$ref": "#/properties/cycle", "type": "int"},
        "deep": deep,
        "wrong": {"type": [{}], "$ref": "#/required/9", "anyOf": 1, "enum": 2, "properties": 3},
    }
    schema = {"properties": properties, "required": [], "$defs": definitions, "$ref": "#"}
    found = argument_types.spelled_out(schema)["properties"]
    assert [value.get("type") for value in found.values()] == [None, "integer", "array", [{}]]


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"properties": {"a": TEXT}}, {"a": ""}, {"a": "", "b": 1}),
        ({"properties": {"a": TEXT}}, {}, "bare"),
        (record(a={"type": "integer", "nullable": True}), {"a": None}, {"a": ""}),
        ({"type": "array", "items": TEXT}, [""], {}),
        ({"patternProperties": {"^x": TEXT}, "type": "object"}, {"x": ""}, {"x": 1}),
    ],
)
@pytest.mark.parametrize("field", ["response_format", "structured_outputs"])
@pytest.mark.parametrize("tools", [None, [tool("f", DIGIT)]], ids=["alone", "beside tools"])
def test_mistrals_answer_is_read_as_intended(models, tools, field, schema, valid, invalid):
    front = models.front_end("mistral")
    asked = {
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}},
        "structured_outputs": {"json": json.dumps(schema)},
    }
    constraint = front.constraint(chat(tools, "auto" if tools else "none", **{field: asked[field]}))
    assert list(constraint) == ["grammar"]
    assert front.core.takes(constraint, json.dumps(valid))
    assert not front.core.takes(constraint, json.dumps(invalid))


def test_an_answer_that_mistrals_parser_leaves_alone_has_no_mark(models):
    request = chat(None, "none", response_format=ANSWER)
    assert FrontEnd(models.old_tekken, "mistral").constraint(request) == {"json": A_FIRST}


@pytest.mark.parametrize("name", ["dots", "granite4"])
def test_beside_an_answer_that_the_table_cannot_run_only_a_strict_tool_is_refused(models, name):
    front = models.front_end(name)
    asked = {"structured_outputs": {"grammar": for_llguidance('start: "yes"')}}
    constraint = front.constraint(chat([tool("f", DIGIT)], "auto", **asked))
    assert front.core.takes(constraint, "yes")
    with pytest.raises(VLLMValidationError, match=r'"f" cannot be enforced.*own constraint'):
        front.constraint(chat([tool("f", DIGIT, strict=True)], "auto", **asked))


@pytest.mark.parametrize("name", ["hermes", "granite4", "cohere_command3", "beam"])
@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("disable_any_whitespace", True),
        ("disable_additional_properties", True),
        ("whitespace_pattern", " ?"),
    ],
)
def test_a_tag_keeps_the_requests_settings(models, name, setting, value):
    asked = {"json": OPTIONAL, setting: value}
    request = chat([tool("f", DIGIT, strict=True)], "auto", structured_outputs=asked)
    adjusted = models.front_end(name).parser(request).adjust_request(request)
    written = adjusted.to_sampling_params(10, {}).structured_outputs
    assert written.structural_tag
    assert getattr(written, setting) == value


def allowing(*names):
    allowed = [{"type": "function", "name": name} for name in names]
    choice = {"type": "allowed_tools", "mode": "auto", "tools": allowed}
    return responses([flat("f", DIGIT), flat("g", DIGIT)], choice)


@pytest.mark.parametrize("name", ["hermes", "granite4"])
def test_allowed_tools_limit_the_names_when_none_is_strict(models, name):
    front = models.front_end(name)
    constraint = front.constraint(allowing("g"))
    assert front.core.takes(constraint, hermes("g", {"n": 10}))
    assert not front.core.takes(constraint, hermes("f", {"n": 1}))


def test_no_call_is_read_when_no_tool_is_allowed(models):
    front = models.front_end("hermes")
    assert not front.core.takes(front.constraint(allowing()), hermes("f", {"n": 1}))
    assert not front.calls(allowing(), front.core.encode(hermes("f", {"n": 1})))


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": ["string", "integer"]}, "007", "007"),
        ({"type": ["string", "integer"]}, "12", 12),
        ({"anyOf": [TEXT, {"type": "integer", "maximum": 9}]}, "12", "12"),
    ],
)
def test_a_string_becomes_a_number_only_if_the_schema_allows_that_one(models, schema, text, value):
    front = models.front_end("glm47")
    request = chat([tool("f", record(x=schema))], "required")
    call = f"<tool_call>f<arg_key>x</arg_key><arg_value>{text}</arg_value></tool_call>"
    assert front.calls(request, front.core.encode(call)) == [("f", {"x": value})]
    assert streamed_arguments(front, request, call) == {"x": value}


def test_allowed_tools_are_served_by_a_parser_that_enforces_nothing(models):
    assert not models.front_end("hf").constraint(allowing("g"))
