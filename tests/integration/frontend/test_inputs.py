"""vLLM's real input processor, which every request passes on its way to an engine."""

import hashlib
import json

import pytest
from prometheus_client import REGISTRY
from vllm.exceptions import VLLMValidationError
from vllm.inputs import tokens_input
from vllm.sampling_params import SamplingParams, StructuredOutputsParams
from vllm.v1.engine.input_processor import InputProcessor

from harness.core import engine_config
from harness.text import record
from tests.support.constraints import DOUBLED
from tests.support.with_vllm.logs import plugin_log
from tests.support.with_vllm.people import PERSON
from vllm_structured_plugin.common.constraint import Constraint
from vllm_structured_plugin.common.errors import Problem
from vllm_structured_plugin.common.stats import Stats
from vllm_structured_plugin.integration.shared import near_misses
from vllm_structured_plugin.integration.shared.request_log import RequestLog

PREFILL = {"kv_transfer_params": {"do_remote_decode": True}}
DECODE = {"kv_transfer_params": {"do_remote_decode": False, "do_remote_prefill": True}}
WITHIN = {"finish_within_budget": True}
TAGS = json.dumps(record(tags={**DOUBLED, "description": "private words"}))
TAGS_HASH = hashlib.sha256(TAGS.encode()).hexdigest()[:12]


@pytest.fixture(scope="module")
def processor():
    return InputProcessor(engine_config())


@pytest.fixture
def logged():
    near_misses._recently_warned.clear()
    with plugin_log() as lines:
        yield lines


def process(processor, schema=PERSON, request_id="first", **sampling):
    params = SamplingParams(structured_outputs=StructuredOutputsParams(json=schema), **sampling)
    return processor.process_inputs(request_id, tokens_input([100]), params, ("generate",))


def counted(name, **labels):
    labels = {"process": "front_end", **labels}
    return REGISTRY.get_sample_value(f"structured_plugin_{name}_total", labels)


@pytest.mark.parametrize(("for_server", "for_request"), [({}, WITHIN), (WITHIN, {})])
def test_only_the_prefill_leg_is_spared_the_budget(for_server, for_request):
    processor = InputProcessor(engine_config(options=for_server))
    process(processor, max_tokens=1, extra_args={**PREFILL, **for_request})
    for max_tokens, leg in [(1, {}), (1, DECODE), (1, {"kv_transfer_params": "x"}), (2, PREFILL)]:
        with pytest.raises(VLLMValidationError, match=r"needs \d+ tokens"):
            process(processor, max_tokens=max_tokens, extra_args={**leg, **for_request})


def test_each_refusal_is_logged_and_counted_though_it_is_cached(processor, logged):
    before = counted("refusals", reason="unsupported")
    for request_id in ("first", "second"):
        with pytest.raises(VLLMValidationError):
            process(processor, TAGS, request_id)
    assert logged == [
        f"Request {request_id}: constraint {TAGS_HASH} is refused: "
        "/properties/tags pattern (unsupported)"
        for request_id in ("first", "second")
    ]
    assert counted("refusals", reason="unsupported") == before + 2


def test_each_relaxed_request_is_logged_and_counted_though_it_is_cached(processor, logged):
    before = counted("relaxed_constraints")
    for request_id in ("first", "second"):
        process(processor, TAGS, request_id, n=3, extra_args={"on_unsupported": "relax"})
    process(processor, PERSON, extra_args={"on_unsupported": "relax"})
    assert logged == [
        f"Request {request_id}: constraint {TAGS_HASH} is relaxed. "
        "Dropped: /properties/tags pattern (unsupported)"
        for request_id in ("first", "second")
    ]
    assert counted("relaxed_constraints") == before + 2


def test_a_clients_text_cannot_forge_or_flood_a_line(processor, logged):
    key = "a\nERROR\u2028\x1b" + "b" * 5000
    with pytest.raises(VLLMValidationError):
        process(processor, record(**{key: DOUBLED}), "id\r\n" + "c" * 5000)
    (line,) = logged
    assert line.isprintable()
    assert len(line) < 400


def test_a_hundred_relaxed_tools_make_one_short_line(logged):
    dropped = [
        Problem("unsupported", "private words", "/properties/tags", keyword, f"tool_{number}")
        for number in range(100)
        for keyword in ("pattern", "contains")
    ]
    log, stats = RequestLog("first"), Stats()
    for _ in range(2):
        log.relaxed(stats, Constraint("structural_tag", TAGS), dropped)
    assert stats.drain()["counts"] == {"relaxed_constraints": 1, "relaxed_tools": 100}
    (line,) = logged
    assert f"Request first: constraint {TAGS_HASH} is relaxed in 100 tools (tool_0, tool_1," in line
    assert "tool_0: /properties/tags contains" in line
    assert "private words" not in line
    assert len(line) < 1000


@pytest.mark.parametrize(
    ("key", "hint"),
    [
        ("finish_within_budgt", 'Did you mean "finish_within_budget"?'),
        ("finishWithinBudget", 'Did you mean "finish_within_budget"?'),
        ("max_white_space", 'Did you mean "max_whitespace"?'),
        ("cache_byte", '"cache_bytes"? That is set for the whole server.'),
        ("structured_plugin", "straight into vllm_xargs"),
    ],
)
def test_a_near_miss_in_a_request_is_served_with_one_warning(processor, logged, key, hint):
    for _ in range(2):
        assert process(processor, extra_args={key: 1}).sampling_params.extra_args[key] == 1
    assert [hint in line for line in logged] == [True]


def test_other_plugins_keys_are_served_in_silence(processor, logged):
    keys = ["any_key_order", "session_id", "kv_transfer_params", "max_tokens", "max_whitespace"]
    process(processor, extra_args=dict.fromkeys(keys, 1))
    assert logged == []


def test_near_misses_cannot_flood_the_log(processor, logged):
    for number in range(200):
        process(processor, extra_args={f"finish_within_budget{number}": 1})
    assert 0 < len(logged) <= 32


def test_logprobs_from_before_the_mask_are_refused_where_vllm_gives_processed_ones(monkeypatch):
    own = {"logprobs_before_mask": True}
    config = engine_config()
    monkeypatch.setattr(config.model_config, "logprobs_mode", "processed_logprobs")
    processor = InputProcessor(config)
    process(processor, extra_args=own)  # it asks for no logprobs
    with pytest.raises(VLLMValidationError, match="--logprobs-mode processed_logprobs"):
        process(processor, logprobs=1, extra_args=own)
    with pytest.raises(ValueError, match="--logprobs-mode processed_logprobs"):
        engine_config(options=own)
