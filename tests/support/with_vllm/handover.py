"""An engine core with one worker and no model, for the tests of what the two agree on."""

from types import SimpleNamespace

from vllm.v1.engine.core import EngineCore
from vllm.v1.worker.worker_base import WorkerBase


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
