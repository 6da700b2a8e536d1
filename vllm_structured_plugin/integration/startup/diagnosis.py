"""Checks every feature against the installed vLLM, for `vllm-structured doctor`."""

from __future__ import annotations

from importlib.metadata import entry_points
from typing import get_args

from vllm import envs

from vllm_structured_plugin.common.errors import IncompatibleVllmError, OptionError
from vllm_structured_plugin.common.options import BACKEND
from vllm_structured_plugin.integration.compat import features, installation
from vllm_structured_plugin.integration.shared import selection
from vllm_structured_plugin.integration.startup import backend_name


def load_all_features() -> None:
    """Import all that a server could, so that the checks see live objects."""
    for feature in features.ALL:
        # What fails to import may only lack an optional package, and is then checked by its source.
        for process in get_args(installation.Process):
            installation.load(feature, process)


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
    if not found:
        try:
            backend_name.install()  # this takes more of vLLM than a check can see
        except IncompatibleVllmError as error:
            found.append(str(error))
    return found
