"""Patches the engine core, just before its manager is made."""

from __future__ import annotations

from vllm_structured_plugin.integration.core import aborts, handover, stop_check, turns
from vllm_structured_plugin.integration.shared import metrics, requirements


def install() -> None:
    requirements.check(requirements.CORE)
    aborts.install()
    handover.install()
    stop_check.install()
    turns.install()
    metrics.install_sender()
    requirements.check_loaded_classes()  # last, since patching loads them
