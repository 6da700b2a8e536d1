"""What the engine core makes of its workers' answers. `tests/engine/` has real workers."""

from types import SimpleNamespace

import numpy as np
import pytest
from vllm.v1.engine.core import EngineCore
from vllm.v1.fault_tolerance.engine_core_sentinel import EngineCoreSentinel
from vllm.v1.worker.worker_base import WorkerBase

from harness.core import Core
from tests.support.logs import plugin_log


class ForeignRunner:
    """As a platform plugin brings."""


def engine_around(core, runner):
    """With only the parts that the hand-over uses."""
    worker = object.__new__(WorkerBase)
    worker.model_runner = runner
    engine = object.__new__(EngineCore)
    engine.vllm_config = core.config
    engine.structured_output_manager = core.manager
    engine.scheduler = SimpleNamespace(get_kv_connector=lambda: None)
    engine.collective_rpc = lambda method: [method(worker)]
    return engine


def next_step(core):
    request = core.start({"choice": ["a"]})
    return core.manager.grammar_bitmask({"id": request}, ["id"], {})


def test_another_runner_gets_whole_rows_and_the_log_says_so_once():
    with Core() as core, plugin_log() as logged:
        engine = engine_around(core, ForeignRunner())
        for _ in range(2):  # at start-up, and after a sleep
            engine._set_kv_connector_handshake_metadata()
        assert type(next_step(core)) is np.ndarray
    (line,) = logged
    assert "whole rows, since ForeignRunner is not" in line


def test_after_a_fault_every_mask_is_sent_again(core):
    next_step(core)
    assert not next_step(core).clears_table
    sentinel = SimpleNamespace(engine=engine_around(core, None))
    with pytest.raises(AttributeError, match="resumed"):  # vLLM's own part needs a whole engine
        EngineCoreSentinel.on_fault(sentinel, RuntimeError())
    step = next_step(core)
    assert step.clears_table
    assert len(step.new_words) > 0
