"""What the engine core makes of its workers' answers. `tests/engine/` has real workers."""

from types import SimpleNamespace

import numpy as np
import pytest
from vllm.v1.fault_tolerance.engine_core_sentinel import EngineCoreSentinel
from vllm.v1.structured_output import StructuredOutputManager

from harness.core import Core, engine_config
from tests.support.with_vllm import vllm_versions
from tests.support.with_vllm.handover import ForeignRunner, engine_around, next_step
from tests.support.with_vllm.logs import plugin_log
from vllm_structured_plugin.common.errors import OptionError
from vllm_structured_plugin.device.step import MaskStep
from vllm_structured_plugin.integration.compat import features, installation
from vllm_structured_plugin.integration.shared import selection, worker_reports


def core_with(settings):
    core = Core()
    core.manager.clear_backend()
    core.manager = StructuredOutputManager(settings)
    return core


def test_another_runner_gets_whole_rows_and_the_log_says_so_once():
    with Core() as core, plugin_log() as logged:
        engine = engine_around(core, ForeignRunner())
        for _ in range(2):  # at start-up, and after a sleep
            engine._set_kv_connector_handshake_metadata()
        assert type(next_step(core)) is np.ndarray
    (line,) = logged
    assert "whole rows, since ForeignRunner is not" in line


def test_workers_get_whole_rows_until_they_have_confirmed_ids():
    settings = engine_config()
    settings.cache_config.num_gpu_blocks = 100  # as once the workers have made their caches
    with core_with(settings) as core:
        assert type(next_step(core)) is np.ndarray
        runner = ForeignRunner()
        worker_reports.note(runner, worker_reports.WorkerReport())
        engine_around(core, runner)._set_kv_connector_handshake_metadata()
        assert isinstance(next_step(core), MaskStep)


@pytest.mark.parametrize("stride", [1, 6])
def test_a_request_gets_as_many_rows_as_the_workers_expect(stride):
    runner = ForeignRunner()
    runner.structured_outputs_worker = SimpleNamespace(mask_stride=stride)
    with Core(drafts=3) as core:
        engine_around(core, runner)._set_kv_connector_handshake_metadata()
        assert len(next_step(core)) == stride


@pytest.mark.skipif(vllm_versions.IS_OLDER, reason="the setting is new")
def test_a_prefill_server_that_verifies_no_drafts_gets_one_row_and_no_automaton():
    settings = engine_config(drafts=3)
    settings.speculative_config.prefill_skip_draft_verification = True
    settings.speculative_config.custom_method = "grammar"
    assert not selection.sends_draft_automaton(settings)
    with core_with(settings) as core:
        assert len(next_step(core)) == 1


def test_after_a_fault_every_mask_is_sent_again(core):
    installation.install([features.FAULT_TOLERANCE], "core")
    next_step(core)
    assert not next_step(core).clears_table
    sentinel = SimpleNamespace(engine=engine_around(core, None))
    with pytest.raises(AttributeError, match="resumed"):  # vLLM's own part needs a whole engine
        EngineCoreSentinel.on_fault(sentinel, RuntimeError())
    step = next_step(core)
    assert step.clears_table
    assert len(step.new_words) > 0


def test_own_logprobs_as_the_default_stop_the_start_if_the_workers_cannot_give_them():
    settings = engine_config()
    settings.additional_config = {"structured_plugin": {"logprobs_before_mask": True}}
    with core_with(settings) as core, pytest.raises(OptionError, match="ForeignRunner is not"):
        engine_around(core, ForeignRunner())._set_kv_connector_handshake_metadata()
