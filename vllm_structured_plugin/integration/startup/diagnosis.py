"""Checks every feature against the installed vLLM, for `vllm-structured doctor`."""

from __future__ import annotations

from importlib.metadata import entry_points
from typing import NamedTuple

from vllm import envs

from vllm_structured_plugin.common.errors import IncompatibleVllmError, OptionError
from vllm_structured_plugin.common.options import BACKEND
from vllm_structured_plugin.integration.compat import features, fingerprints, installation
from vllm_structured_plugin.integration.compat.features import Feature
from vllm_structured_plugin.integration.shared import selection


class Finding(NamedTuple):
    feature: Feature
    misfits: list[str]
    changed: list[str]  # the functions whose bodies differ from those of every tested version


def findings() -> list[Finding]:
    """This imports all that a server could, so that the checks see live objects."""
    for feature in features.ALL:
        # What fails to import may only lack an optional package, and is then checked by its source.
        installation.load(feature, "frontend")
        installation.load(feature, "core")
        installation.load(feature, "worker")
    return [
        Finding(feature, installation.reasons_for_loss(feature), fingerprints.changed(feature))
        for feature in features.ALL
    ]


def obstacles() -> list[str]:
    """Return what keeps the backend from running here, one sentence for each."""
    found = [
        f'The feature "{feature.name}" is lost.'
        for feature in (features.BACKEND, features.SERVER)
        if installation.loss_of(feature)
    ]
    if not entry_points(group="vllm.general_plugins", name=BACKEND):
        found.append("The plugin is not installed, so vLLM does not load it.")
    elif envs.VLLM_PLUGINS is not None and BACKEND not in envs.VLLM_PLUGINS:
        found.append(f'VLLM_PLUGINS does not list "{BACKEND}".')
    try:
        selection.require_python_front_end()
    except OptionError as error:
        found.append(str(error))
    return found or _obstacles_to_selection()


def _obstacles_to_selection() -> list[str]:
    """Add the backend's name to vLLM's config, which takes more than a check can see."""
    from vllm_structured_plugin.integration.startup import backend_name

    try:
        backend_name.install()
    except IncompatibleVllmError as error:
        return [str(error)]
    return []
