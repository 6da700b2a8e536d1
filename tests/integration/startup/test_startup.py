import subprocess
import sys

import pytest
from vllm import config
from vllm.exceptions import VLLMValidationError
from vllm.pooling_params import PoolingParams
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from harness.core import Core, engine_config
from harness.text import MODEL, record
from tests.support.constraints import DOUBLED
from tests.support.with_vllm import vllm_versions
from tests.support.with_vllm.logs import plugin_log
from vllm_structured_plugin.integration.shared import draft_schedule

OPEN = {"json": {"properties": {"a": {}}}}


@pytest.fixture
def logged():
    with plugin_log() as lines:
        yield lines


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_whitespaces": 1}, 'Did you mean "max_whitespace"'),
        ({"finish_within_budget": "yes"}, "finish_within_budget.* true or false"),
        ({"cache_bytes": True}, "cache_bytes.* an integer"),
        ({"on_unsupported": "ignore"}, 'on_unsupported.* "refuse" or "relax"'),
    ],
)
def test_a_bad_option_stops_start_up_and_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        engine_config(options=options)


@pytest.mark.parametrize("extra", [{"max_whitespace": -1}, {"cache_bytes": 2**30}])
def test_a_bad_option_in_a_request_is_refused(core, extra):
    with pytest.raises(VLLMValidationError, match=next(iter(extra))):
        core.start(OPEN, extra_args=extra)


@pytest.mark.parametrize(
    ("setting", "text"),
    [("disable_any_whitespace", '{"a": 1}'), ("disable_additional_properties", '{"b":1}')],
)
def test_vllms_own_options_hold_for_a_server_and_for_a_request(core, setting, text):
    literal = {"schema_reading": "literal"}
    assert core.takes(OPEN, text, extra_args=literal)
    assert not core.takes({**OPEN, setting: True}, text, extra_args=literal)
    with Core(options=literal, **{setting: True}) as strict:
        assert strict.takes(OPEN, '{"a":1}')
        assert not strict.takes(OPEN, text)


def test_relax_is_per_request(core):
    tags = {"json": record(tags=DOUBLED)}
    assert core.takes(tags, '{"tags": [1, 1]}', extra_args={"on_unsupported": "relax"})
    with pytest.raises(VLLMValidationError, match="pattern"):
        core.start(tags)


@pytest.mark.parametrize("name", ["structured-plugin", "vllm_structured_plugin"])
def test_a_near_miss_of_the_backends_name_is_refused_with_the_right_one(core, name):
    with pytest.raises(ValueError, match="or 'structured_plugin'"):
        config.StructuredOutputsConfig(backend=name)


@pytest.mark.parametrize(
    ("backend", "additional", "warning"),
    [
        (
            "structured_plugin",
            {"structured-plugin": {"max_whitespace": 1}},
            'mean "structured_plugin"',
        ),
        ("auto", {"vllm-structured-plugin": {}}, 'mean "structured_plugin"'),
        ("auto", {"structured_plugin": {}}, '{"backend": "structured_plugin"}'),
        ("structured_plugin", {"max_whitespace": 1}, '["structured_plugin"]["max_whitespace"]'),
        ("structured_plugin", {"structured_plugin": {}, "structured_outputs": 1, 2: 3}, None),
        ("auto", {"cache_bytes": 1}, None),
    ],
)
def test_options_that_would_be_ignored_get_one_warning(core, logged, backend, additional, warning):
    for _ in range(2):
        config.VllmConfig(
            model_config=core.config.model_config,
            device_config=config.DeviceConfig("cpu"),
            structured_outputs_config=config.StructuredOutputsConfig(backend=backend),
            additional_config=additional,
        )
    assert [warning in line for line in logged] == ([True] if warning else [])


def test_another_backend_is_left_as_it_is(core):
    with Core(backend="xgrammar", options={"unread": 1}) as stock:
        assert type(stock.manager) is StructuredOutputManager
        request = stock.start({"choice": ["a"]})
        assert type(request.structured_output_request.grammar).__name__ == "XgrammarGrammar"
    with pytest.raises(ValueError, match="only supported"):
        config.StructuredOutputsConfig(backend="outlines", disable_any_whitespace=True)
    with pytest.raises(ValueError, match="backend"):
        config.StructuredOutputsConfig(backend="misspelt")


def test_grammar_drafts_need_the_backend(core):
    speculation = config.SpeculativeConfig(method="grammar", num_speculative_tokens=2)
    with pytest.raises(ValueError, match="structured-outputs-config"):
        config.VllmConfig(model_config=core.config.model_config, speculative_config=speculation)


def with_grammar_drafts(core, max_requests, **speculation):
    return config.VllmConfig(
        model_config=core.config.model_config,
        structured_outputs_config=config.StructuredOutputsConfig(backend="structured_plugin"),
        speculative_config=config.SpeculativeConfig(method="grammar", **speculation),
        scheduler_config=config.SchedulerConfig(
            max_num_seqs=max_requests, max_model_len=1024, is_encoder_decoder=False
        ),
    )


@pytest.mark.parametrize(
    ("drafts", "max_requests", "expected"),
    [
        (8, 1024, {8: 56, 4: 102, 2: 170, 0: 1024}),
        (8, 64, {8: 56, 4: 62, 2: 63, 0: 64}),
        (8, 16, {8: 16, 4: 15, 2: 14, 0: 13}),
        (8, 1, {8: 1}),
        (1, 512, {1: 256, 0: 512}),
    ],
)
def test_vllm_captures_graphs_for_each_count_of_drafts(core, drafts, max_requests, expected):
    made = with_grammar_drafts(core, max_requests, num_speculative_tokens=drafts)
    requests_by_width = made.get_decode_cudagraph_query_lens(1 + drafts)
    assert {width - 1: requests for width, requests in requests_by_width.items()} == expected
    assert draft_schedule.is_ours(made)


@pytest.mark.parametrize(
    ("drafts", "schedule"),
    [
        (8, [(1, 4, 8), (5, 64, 1)]),
        (1, [(1, 256, 1), (257, 512, 0)]),  # which gives each load the count that ours does
    ],
)
def test_an_operators_schedule_of_drafts_is_kept(core, drafts, schedule):
    made = with_grammar_drafts(
        core, 512, num_speculative_tokens=drafts, num_speculative_tokens_per_batch_size=schedule
    )
    assert made.speculative_config.num_speculative_tokens_per_batch_size == schedule
    assert not draft_schedule.is_ours(made)


def test_a_draft_model_beside_the_method_grammar_is_refused(core):
    config.SpeculativeConfig(method="grammar", num_speculative_tokens=2)
    with pytest.raises(ValueError, match=r'runs no draft model.*"guide_drafts"'):
        config.SpeculativeConfig(method="grammar", num_speculative_tokens=2, model=MODEL)


DRAFT_MODEL = {"method": "draft_model", "model": MODEL}


@pytest.mark.parametrize(
    ("speculation", "options", "reason"),
    [
        (None, {}, "needs a speculative config"),
        ({"method": "ngram"}, {}, 'cannot guide the method "ngram'),
        ({"method": "grammar"}, {}, 'no use with the method "grammar"'),
        ({**DRAFT_MODEL, "use_local_argmax_reduction": True}, {}, "use_local_argmax_reduction off"),
        (DRAFT_MODEL, {"send_masks_as": "rows"}, "needs the masks on the GPU"),
    ],
)
def test_drafts_that_cannot_be_guided_stop_start_up(core, speculation, options, reason):
    model = core.config.model_config
    target = {"target_model_config": model, "target_parallel_config": config.ParallelConfig()}
    with pytest.raises(ValueError, match=f'"guide_drafts" .*{reason}'):
        config.VllmConfig(
            model_config=model,
            device_config=config.DeviceConfig("cpu"),
            structured_outputs_config=core.config.structured_outputs_config,
            speculative_config=speculation
            and config.SpeculativeConfig(**speculation, **target, num_speculative_tokens=2),
            additional_config={"structured_plugin": {"guide_drafts": True, **options}},
        )


def test_an_embedding_model_starts_though_it_has_no_vocabulary_to_constrain():
    model = config.ModelConfig(model="sentence-transformers/all-MiniLM-L6-v2")
    settings = config.VllmConfig(
        model_config=model,
        device_config=config.DeviceConfig("cpu"),
        structured_outputs_config=config.StructuredOutputsConfig(backend="structured_plugin"),
    )
    manager = StructuredOutputManager(settings)
    request = InputProcessor(settings).process_inputs(
        "id", {"type": "token", "prompt_token_ids": [101]}, PoolingParams(task="embed"), ("embed",)
    )
    manager.grammar_init(Request.from_engine_core_request(request, None))
    manager.clear_backend()
    assert manager.tokenizer.eos_token_id is None


def test_the_rust_front_end_is_refused(monkeypatch):
    monkeypatch.setenv("VLLM_USE_RUST_FRONTEND", "1")
    with pytest.raises(ValueError, match="needs the Python front end"):
        engine_config()


@pytest.mark.skipif(vllm_versions.IS_OLDER, reason="the value is new")
def test_vllm_may_choose_its_front_end(monkeypatch):
    monkeypatch.setenv("VLLM_USE_RUST_FRONTEND", "auto")
    with Core() as core:
        assert core.takes({"choice": ["a"]}, "a")


def test_importing_the_package_loads_nothing():
    code = "import sys, vllm_structured_plugin; print({'vllm', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
