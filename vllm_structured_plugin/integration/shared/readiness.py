"""What a worker can be sent. Each notes that at start-up, and the engine core asks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

if TYPE_CHECKING:
    from vllm.v1.worker.worker_base import WorkerBase


@dataclass
class Obstacles:
    to_ids: str | None = None  # why it cannot take masks as ids
    to_map: str | None = None  # and why not the map of drafts

    @classmethod
    def both(cls, obstacle: str) -> Obstacles:
        return cls(obstacle, obstacle)


_obstacles: WeakKeyDictionary[object, Obstacles] = WeakKeyDictionary()  # by model runner


def note(runner: object, obstacles: Obstacles) -> None:
    _obstacles[runner] = obstacles


def obstacles_of(worker: WorkerBase) -> Obstacles:
    """Runs in the worker."""
    runner = worker.model_runner
    if runner is None or runner not in _obstacles:
        return Obstacles.both(f"{type(runner).__name__} is not vLLM's GPU model runner")
    return _obstacles[runner]


def first_of(all_obstacles: list[Obstacles]) -> Obstacles:
    return Obstacles(
        next((obstacles.to_ids for obstacles in all_obstacles if obstacles.to_ids), None),
        next((obstacles.to_map for obstacles in all_obstacles if obstacles.to_map), None),
    )
