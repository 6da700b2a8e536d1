"""Says what a worker can be sent. Each worker notes that at start-up, and the engine core asks."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from vllm_structured_plugin.integration.compat import features, installation

if TYPE_CHECKING:
    from vllm.v1.worker.worker_base import WorkerBase


@dataclass
class WorkerReport:
    ids_obstacle: str | None = None  # why it cannot take masks as ids
    drafts_obstacle: str | None = None  # why it cannot take the draft automaton
    logprobs_obstacle: str | None = None  # why it cannot give logprobs from before the mask
    stride: int | None = None  # the rows that it expects for each request, if it samples

    @classmethod
    def of_obstacle(cls, obstacle: str) -> WorkerReport:
        """Return the report of a worker that can take only whole bitmasks."""
        return cls(obstacle, obstacle, obstacle)


_reports: WeakKeyDictionary[object, WorkerReport] = WeakKeyDictionary()  # by model runner


def note(runner: object, report: WorkerReport) -> None:
    _reports[runner] = report


def report_of(worker: WorkerBase) -> WorkerReport:
    """Return a worker's report. This runs in the worker, which may be of any platform."""
    runner = worker.model_runner
    if runner is not None and runner in _reports:
        report = _reports[runner]
    else:
        is_foreign = f"{type(runner).__name__} is not vLLM's GPU model runner"
        report = WorkerReport.of_obstacle(installation.loss_of(features.MODEL_RUNNER) or is_foreign)
    mask_worker = getattr(runner, "structured_outputs_worker", None)
    return replace(report, stride=getattr(mask_worker, "mask_stride", None))


def combined(reports: list[WorkerReport]) -> WorkerReport:
    """Merge the ranks' reports. All are sent the same, so one rank's obstacle holds for all."""
    return WorkerReport(
        next((report.ids_obstacle for report in reports if report.ids_obstacle), None),
        next((report.drafts_obstacle for report in reports if report.drafts_obstacle), None),
        next((report.logprobs_obstacle for report in reports if report.logprobs_obstacle), None),
        next((report.stride for report in reports if report.stride), None),
    )
