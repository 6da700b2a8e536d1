"""Installs each feature whole or not at all, and reports the features that are lost."""

from __future__ import annotations

import importlib
import logging
from collections.abc import Iterable, Mapping
from typing import Literal

from vllm_structured_plugin.common.errors import IncompatibleVllmError
from vllm_structured_plugin.common.options import BACKEND
from vllm_structured_plugin.integration.compat import checks, features, patching, source, versions
from vllm_structured_plugin.integration.compat.features import Feature
from vllm_structured_plugin.integration.compat.patch_points import PatchPoint

logger = logging.getLogger("vllm.structured_plugin")

Process = Literal["frontend", "core", "worker"]  # its folder in `integration/`

_WORKERS = "vllm.v1.worker.gpu"

# All three are this process's. An engine may run in the process of its front end.
_incompatibilities: dict[Feature, list[str]] = {}  # of each feature that has been checked
_installed: set[tuple[Feature, Process]] = set()
_reported: set[Feature] = set()


def install(in_use: Iterable[Feature], process: Process) -> None:
    """Patch the part that one kind of process has in each feature, unless the feature is lost."""
    for feature in in_use:
        modules = _modules_for(feature, process)
        if (feature, process) in _installed or not modules:
            continue
        _installed.add((feature, process))
        # Once its modules are loaded, a check sees live objects and not only their source.
        failure = load(feature, process)
        if not _incompatibilities.get(feature):
            _incompatibilities[feature] = checks.incompatibilities(feature) or failure
        if loss_of(feature) is None:
            for name in modules:
                patching.apply(name)
    source.tree_of.cache_clear()


def require(*points: PatchPoint) -> None:
    """Load and check patch points of the backend, or raise IncompatibleVllmError."""
    failures = [failure for point in points for failure in import_all([point.module])]
    if reasons := list(filter(None, map(checks.of_patch_point, points))) or failures:
        raise IncompatibleVllmError(message_about({features.BACKEND: reasons}))


def load(feature: Feature, process: Process) -> list[str]:
    """Import what a feature patches, and our modules for it. Return the failure, if any."""
    patched = [point.module for point in feature.patches]
    if process != "worker":
        patched = [name for name in patched if not name.startswith(_WORKERS)]
    return import_all([*patched, *_modules_for(feature, process)])


def import_all(modules: list[str]) -> list[str]:
    """Import modules until one fails. Return that failure, if any."""
    for name in modules:
        try:
            importlib.import_module(name)
        except Exception as error:  # a class statement can raise anything
            return [f"{name} cannot be imported ({type(error).__name__}: {error})."]
    return []


def reasons_for_loss(feature: Feature) -> list[str]:
    """Return why a feature is lost, or an empty list. The first call runs the check."""
    if feature not in _incompatibilities:
        _incompatibilities[feature] = checks.incompatibilities(feature)
    if feature.builds_on and reasons_for_loss(feature.builds_on):
        return [
            *_incompatibilities[feature],
            f'It builds on the feature "{feature.builds_on.name}".',
        ]
    return _incompatibilities[feature]


def loss_of(feature: Feature) -> str | None:
    """Return why a feature is lost, as a clause for a message, or None if it fits."""
    reasons = reasons_for_loss(feature)
    if not reasons:
        return None
    if feature.builds_on and not _incompatibilities[feature]:
        return loss_of(feature.builds_on)
    cause = reasons[0].removesuffix(".")
    return f'the feature "{feature.name}" does not fit vLLM {versions.installed()} ({cause})'


def loss_if_in_use(feature: Feature) -> str | None:
    """Return the same as `loss_of`, or None if this process has not tried to install it."""
    is_in_use = any(feature is installed for installed, _ in _installed)
    return loss_of(feature) if is_in_use else None


def check(in_use: Iterable[Feature]) -> dict[Feature, list[str]]:
    """Return the lost features with the reasons. Raise IncompatibleVllmError if one is required."""
    losses = {feature: reasons for feature in in_use if (reasons := reasons_for_loss(feature))}
    source.tree_of.cache_clear()
    if any(feature.is_required for feature in losses):
        raise IncompatibleVllmError(message_about(losses))
    return losses


def report(in_use: Iterable[Feature]) -> None:
    """Run `check`, and log in one message the losses that have not been logged before."""
    losses = check(in_use)
    if unreported := {feature: losses[feature] for feature in losses if feature not in _reported}:
        _reported.update(unreported)
        logger.warning("%s", message_about(unreported))


def message_about(losses: Mapping[Feature, list[str]]) -> str:
    lines = [f'Parts of the "{BACKEND}" backend do not fit vLLM {versions.installed()}.']
    for feature, reasons in losses.items():
        lines.append(f"- {feature.name}: {feature.cost}")
        lines += [f"    {reason}" for reason in reasons]
    tested = " or ".join(versions.TESTED)
    lines.append(f"Upgrade the plugin, or use vLLM {tested}. `vllm-structured doctor` says more.")
    return "\n".join(lines)


def _modules_for(feature: Feature, process: Process) -> list[str]:
    return [name for name in feature.modules if name.startswith(f"{source.INTEGRATION}.{process}.")]
