"""Real engines on a vLLM in which a function behind each optional feature has another name."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest

from harness.server import serve
from harness.text import record, tag
from tests.support.with_vllm import changed_vllm, incompatible_engine, small_models
from vllm_structured_plugin.integration.compat import features

pytestmark = pytest.mark.engine

ROOT = Path(__file__).parents[2]
RUNNER = "v1/worker/gpu/model_runner.py"
IN_THE_SERVER = {
    features.MASKS_BY_ID: {"apply_grammar_bitmask": "v1/worker/gpu"},
    features.LOGPROBS_BEFORE_MASK: {"gather_sampler_output": "v1/worker/gpu"},
    features.GRAMMAR_DRAFTS: {"propose": "v1/worker/gpu"},
    features.DRAFT_COUNTS: {"update_from_output": "v1/core/sched v1/engine/core.py"},
    features.EARLY_REFUSALS: {"_with_kv_transfer_rejection_cleanup": "entrypoints"},
    features.RETRY_AFTER: {"init_exception_handler": "entrypoints"},
    features.FRONT_END_ABORTS: {"abort": "v1/engine/async_llm.py engine/protocol.py"},
    features.ENGINE_ABORTS: {"finish_requests": "v1"},
    features.ENGINE_METRICS: {"make_stats": "v1/core/sched v1/engine"},
    features.TAG_VALIDATION: {"validate_structural_tag_payload": "entrypoints"},
    features.STREAMING_INPUT: {"_update_request_as_session": "v1/core/sched"},
    features.ONLINE_BEAM_SEARCH: {"to_beam_search_params": "entrypoints"},
    features.RESPONSES_MARKS: {"responses_full_generator": "entrypoints"},
    features.ANTHROPIC_MARKS: {"_to_anthropic_stop_reason": "entrypoints"},
    features.DERENDER: {"_decode_output": "renderers"},
    features.BEAM_PARSER: {"_regex_compiles": "parser"},
    features.COHERE_PARSER: {"_apply_structural_tags": "parser"},
    features.DOTS_PARSER: {"_convert_param_value": "tool_parsers/dots_tool_parser.py"},
    features.HY_V3_PARSER: {"_parse_value": "tool_parsers/hy_v3_tool_parser.py"},
    features.HY_V4_PARSER: {"HYV4ToolExtractor": "tool_parsers"},
    features.K2_HORIZON_PARSER: {"_request_tool_format": "tool_parsers"},
    features.KIMI_K3_PARSER: {"_k3_arguments_block": "tool_parsers"},
    features.MUSE_GLIMMER_PARSER: {"_preserve_string_parameters": "tool_parsers"},
}
# Others build on these, so they would hide the losses above.
IN_A_SECOND_SERVER = {
    features.WORKER_REPORTS: {"_set_kv_connector_handshake_metadata": "v1/engine"},
    features.DRAFT_METHOD: {"register_speculative_method": "v1/worker/gpu/spec_decode"},
    features.TOOL_CALLS: {"_get_tool_schema_defs": "tool_parsers"},
}
OFFLINE = {
    features.MODEL_RUNNER: {"sample": RUNNER},
    features.OFFLINE_BEAM_SEARCH: {"_build_beam_sampling_params": "entrypoints"},
}
OFFLINE_AGAIN = {
    features.GUIDED_DRAFTS: {"compute_draft_logits": "v1/worker/gpu/spec_decode"},
    features.OFFLINE_BEAM_SEARCH: {"_init_beam_search_structured_output": "entrypoints"},
}

FLAG = record(flag={"type": "boolean"})
JSON = {"structured_outputs": {"json": FLAG}}
MESSAGES = [{"role": "user", "content": "Hi"}]
TOOL = {"type": "function", "function": {"name": "save", "parameters": FLAG}}
OPTIONS = {"structured_plugin": {"finish_within_budget": True, "max_whitespace": 0}}


def renamed(folder, by_feature):
    renames = {name: paths for each in by_feature.values() for name, paths in each.items()}
    return changed_vllm.write(folder, renames)


def start(folder, by_feature, tool_parser, **configs):
    return serve(
        folder / "log",
        *("--enable-auto-tool-choice", "--tool-call-parser", tool_parser, "--enable-scale-out"),
        "--load-format=dummy",
        model=small_models.write(folder / "model"),
        environment=renamed(folder, by_feature),
        structured_outputs={"backend": "structured_plugin"},
        additional=OPTIONS,
        **configs,
    )


def refusal(reply):
    assert reply.status_code == 400, reply.text
    return reply.text


def check_serves_constraints(server):
    whole = server.chat("Hi", **JSON).choices[0].message.content
    jsonschema.validate(json.loads(whole), FLAG)
    chunks = server.chat("Hi", stream=True, **JSON)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("changed_vllm")


@pytest.fixture(scope="module")
def server(folder):
    grammar = {"method": "grammar", "num_speculative_tokens": 3}
    with start(folder, IN_THE_SERVER, "dots", speculative=grammar) as started:
        yield started


def test_every_optional_feature_is_among_the_cases():
    tried = {*IN_THE_SERVER, *IN_A_SECOND_SERVER, *OFFLINE, *OFFLINE_AGAIN}
    # The first two need another kind of engine: see `test_patches.py`. The last is only a message.
    elsewhere = {features.FAULT_TOLERANCE, features.SAMPLING_MASKS, features.OFFLINE_BEAM_REFUSAL}
    assert tried | elsewhere == {feature for feature in features.ALL if not feature.is_required}


def test_one_message_before_the_model_is_loaded_lists_every_loss_and_its_cost(server, folder):
    log = (folder / "log").read_text()
    early, _, late = log.partition("Initializing a V1 LLM engine")
    assert late
    assert log.count("do not fit vLLM") == early.count("do not fit vLLM") == 1
    assert log.count(f"is not tested with vLLM {changed_vllm.VERSION}") == 1
    listed = re.findall(r"\] - (.*?): ", early)
    assert listed == [feature.name for feature in features.ALL if feature in IN_THE_SERVER]
    for feature, (name,) in IN_THE_SERVER.items():
        assert feature.cost in early
        assert f"{name} is missing" in early


def test_constraints_are_served_with_whole_rows_and_drafts_by_look_up(server, folder):
    check_serves_constraints(server)
    log = (folder / "log").read_text()
    assert re.search("as whole rows, since .*apply_grammar_bitmask", log)
    assert re.search("drafts only by look-up, since .*propose", log)


def test_a_tag_is_still_enforced(server):
    constraint = {"structural_tag": json.dumps(tag({"type": "const_string", "value": "ok"}))}
    assert server.chat("Hi", structured_outputs=constraint).choices[0].message.content == "ok"


def test_a_refused_stream_gets_the_reason_in_an_event(server):
    constraint = {"regex": r"(a)\1"}
    reply = server.post("/v1/completions", prompt="Hi", stream=True, structured_outputs=constraint)
    assert reply.status_code == 200
    assert "Structured output refused" in reply.text


def test_only_a_constrained_beam_search_is_refused(server):
    body = {"prompt": "Hi", "use_beam_search": True, "max_tokens": 2}
    assert "to_beam_search_params" in refusal(server.post("/v1/completions", **body, **JSON))
    assert server.post("/v1/completions", **body).status_code == 200


def test_only_a_request_for_logprobs_from_before_the_mask_is_refused(server):
    body = {"prompt": "Hi", "logprobs": 1, **JSON}
    asking = server.post("/v1/completions", **body, vllm_xargs={"logprobs_before_mask": True})
    assert re.search("logprobs_before_mask.* is missing", refusal(asking))
    assert server.post("/v1/completions", **body).status_code == 200


def test_tools_are_refused_with_the_parser_that_is_lost(server):
    reply = server.post("/v1/chat/completions", messages=MESSAGES, tools=[TOOL])
    assert "_convert_param_value" in refusal(reply)


FORMAT = {"type": "json_schema", "schema": FLAG}
MARKED_ROUTES = {
    "/v1/responses": {
        "input": "Hi",
        "max_output_tokens": 2,
        "text": {"format": {**FORMAT, "name": "a"}},
    },
    "/v1/messages": {"messages": MESSAGES, "max_tokens": 2, "output_config": {"format": FORMAT}},
}


@pytest.mark.parametrize("route", MARKED_ROUTES)
def test_a_route_that_cannot_mark_an_answer_does_not_shorten_it(server, route):
    """Under the server's default, two tokens would be refused as too few for a valid answer."""
    assert server.post("/v1/chat/completions", messages=MESSAGES, max_tokens=2, **JSON).is_error
    reply = server.post(route, **MARKED_ROUTES[route])
    assert re.search("max_output_tokens|max_tokens", reply.raise_for_status().text)
    asking = server.post(route, **MARKED_ROUTES[route], vllm_xargs={"end_loops": True})
    assert "does not work on this route" in refusal(asking)


def test_only_an_unconstrained_output_is_derendered(server):
    chat = {"messages": MESSAGES, "max_tokens": 2}
    rendered = server.post("/v1/chat/completions/render", **chat).json()
    body = {"generate_response": server.post("/inference/v1/generate", **rendered).json()}
    path = "/v1/chat/completions/derender"
    assert server.post(path, **body, chat_request=chat).status_code == 200
    assert "_decode_output" in refusal(server.post(path, **body, chat_request={**chat, **JSON}))


@pytest.mark.slow
def test_without_the_features_that_others_build_on(tmp_path):
    with start(tmp_path, IN_A_SECOND_SERVER, "hermes") as server:
        check_serves_constraints(server)
        reply = server.post("/v1/chat/completions", messages=MESSAGES, tools=[TOOL])
        assert "_get_tool_schema_defs" in refusal(reply)
        rows = server.metric("structured_plugin_mask_rows_total")
        sent = server.metric("structured_plugin_mask_bytes_sent_total")
    assert sent == rows * small_models.TOKENS / 8 > 0
    assert 'method "grammar" is not offered' in (tmp_path / "log").read_text()


@pytest.mark.parametrize(
    ("by_feature", "masks"), [(OFFLINE, "whole rows"), (OFFLINE_AGAIN, "ids")], ids=["rows", "ids"]
)
def test_offline(tmp_path, by_feature, masks):
    command = [sys.executable, "-m", incompatible_engine.__name__, tmp_path]
    environment = os.environ | renamed(tmp_path, by_feature)
    log = subprocess.check_output(command, cwd=ROOT, env=environment, text=True, timeout=600)
    found = json.loads((tmp_path / "found").read_text())
    (in_worker,), (in_beam_search,) = by_feature.values()
    assert re.fullmatch(incompatible_engine.PATTERN, found["text"])
    assert f"{in_beam_search} is missing" in found["beam search"]
    assert f"Masks go to the workers as {masks}" in log
    assert re.search(f'"guide_drafts" has no effect, since .*{in_worker}', log)
    assert log.count("do not fit vLLM") == 1
