import logging
import subprocess
import sys

import pytest
from vllm import config
from vllm.exceptions import VLLMValidationError
from vllm.v1.structured_output import StructuredOutputManager

from tests.support.core import Core, engine_config
from tests.support.text import record
from vllm_structured_plugin.errors import IncompatibleVllmError

OPEN = {"json": {"properties": {"a": {}}}}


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
    assert core.takes(OPEN, text)
    assert not core.takes({**OPEN, setting: True}, text)
    with Core(**{setting: True}) as strict:
        assert strict.takes(OPEN, '{"a":1}')
        assert not strict.takes(OPEN, text)


def test_relax_is_per_request_and_logs_what_it_dropped_by_hash(core, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    tags = {"json": record(tags={"uniqueItems": True, "description": "private words"})}
    assert core.takes(tags, '{"tags": [1, 1]}', extra_args={"on_unsupported": "relax"})
    assert "/properties/tags uniqueItems" in caplog.text
    assert "private words" not in caplog.text
    with pytest.raises(VLLMValidationError, match="uniqueItems"):
        core.start(tags)


def test_another_backend_is_left_as_it_is(core):
    with Core(backend="xgrammar", options={"unread": 1}) as stock:
        assert type(stock.manager) is StructuredOutputManager
        request = stock.start({"choice": ["a"]})
        assert type(request.structured_output_request.grammar).__name__ == "XgrammarGrammar"
    with pytest.raises(ValueError, match="only supported"):
        config.StructuredOutputsConfig(backend="outlines", disable_any_whitespace=True)
    with pytest.raises(ValueError, match="backend"):
        config.StructuredOutputsConfig(backend="misspelt")


def test_a_seam_that_does_not_fit_stops_start_up(monkeypatch):
    monkeypatch.setattr(StructuredOutputManager, "_masked_reasoning_ends", lambda self, other: ())
    with pytest.raises(IncompatibleVllmError, match="_masked_reasoning_ends"):
        Core()


def test_grammar_drafts_need_the_backend(core):
    speculation = config.SpeculativeConfig(method="grammar", num_speculative_tokens=2)
    with pytest.raises(ValueError, match="structured-outputs-config"):
        config.VllmConfig(model_config=core.config.model_config, speculative_config=speculation)


def test_importing_the_package_loads_nothing():
    code = "import sys, vllm_structured_plugin; print({'vllm', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
