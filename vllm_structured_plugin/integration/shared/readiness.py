"""Whether a worker can take masks as ids. Each notes that at start-up, and the engine core asks."""

from __future__ import annotations

from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

if TYPE_CHECKING:
    from vllm.v1.worker.worker_base import WorkerBase

_obstacles: WeakKeyDictionary[object, str | None] = WeakKeyDictionary()  # by model runner


def note(runner: object, obstacle: str | None) -> None:
    _obstacles[runner] = obstacle


def obstacle_of(worker: WorkerBase) -> str | None:
    """Runs in the worker. None if it can."""
    runner = worker.model_runner
    if runner is None or runner not in _obstacles:
        return f"{type(runner).__name__} is not vLLM's GPU model runner"
    return _obstacles[runner]
