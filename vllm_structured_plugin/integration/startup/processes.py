"""Starts the backend in each kind of process, with the features that are in use there.

Each function raises IncompatibleVllmError if the backend itself does not fit.
"""

from __future__ import annotations

import logging
import sys
from functools import cache
from typing import TYPE_CHECKING

from vllm_structured_plugin.common.options import BACKEND
from vllm_structured_plugin.integration.compat import features, installation, versions
from vllm_structured_plugin.integration.compat.features import Feature
from vllm_structured_plugin.integration.shared import selection

if TYPE_CHECKING:
    from vllm.config import VllmConfig

logger = logging.getLogger("vllm.structured_plugin")

# A program that has loaded neither of these runs no server and no `AsyncLLM`.
_SERVER_MODULES = ("vllm.entrypoints.launchers", "vllm.v1.engine.async_llm")
_OFFLINE_MODULES = ("vllm.entrypoints.llm", "vllm.entrypoints.generate.beam_search.offline")

_started: set[installation.Process] = set()  # what this process has started as


def note_config(config: VllmConfig) -> None:
    """Register a new config, and start a front end unless this process is a core or a worker.

    Those make their configs again as they start. The render server has nothing but its config.
    """
    if _started and "frontend" not in _started:
        selection.register_engine(config)
    else:
        start_front_end(config)


def start_front_end(config: VllmConfig) -> None:
    """Start the backend, and log the losses of all processes before any model is loaded."""
    selection.register_engine(config)
    _started.add("frontend")
    _mention_untested_version()
    used = _features_in_use(config)
    installation.install(used, "frontend")
    if features.OFFLINE_BEAM_SEARCH in used and installation.loss_of(features.OFFLINE_BEAM_SEARCH):
        installation.install([features.OFFLINE_BEAM_REFUSAL], "frontend")
    # Which parser is chosen is not known until the engine has started. It is patched then.
    parsers = features.PARSERS if features.TOOL_CALLS in used else ()
    installation.report([*used, *parsers])


def start_engine_process(config: VllmConfig, process: installation.Process) -> None:
    """Start the backend in an engine core or a worker, whose front end has logged the losses."""
    _started.add(process)
    used = _features_in_use(config)
    installation.install(used, process)
    installation.check(used)


@cache
def _mention_untested_version() -> None:
    if not versions.is_tested():
        logger.warning(
            'The "%s" backend is not tested with vLLM %s, only with %s, so it goes by its start-up '
            "checks. `vllm-structured doctor` lists what has changed.",
            BACKEND,
            versions.installed(),
            " and ".join(versions.TESTED),
        )


def _features_in_use(config: VllmConfig) -> list[Feature]:
    has_server = any(name in sys.modules for name in _SERVER_MODULES)
    has_masks = selection.takes_constraints(config)
    sends_draft_automaton = selection.sends_draft_automaton(config)
    is_in_use = {
        features.BACKEND: True,
        features.SERVER: has_server,
        features.REASONING: bool(config.structured_outputs_config.reasoning_parser),
        features.WORKER_REPORTS: has_masks,
        features.FAULT_TOLERANCE: has_masks and selection.tolerates_faults(config),
        features.MODEL_RUNNER: has_masks,
        features.MASKS_BY_ID: selection.sends_ids(config),
        features.LOGPROBS_BEFORE_MASK: has_masks,
        features.GRAMMAR_DRAFTS: sends_draft_automaton and selection.drafts_from_grammar(config),
        features.DRAFT_COUNTS: sends_draft_automaton and selection.drafts_from_grammar(config),
        features.GUIDED_DRAFTS: sends_draft_automaton and not selection.drafts_from_grammar(config),
        features.EARLY_REFUSALS: has_server,
        features.RETRY_AFTER: has_server,
        features.FRONT_END_ABORTS: has_server,
        features.ENGINE_ABORTS: has_masks,
        features.ENGINE_METRICS: has_masks,
        features.TAG_VALIDATION: has_server,
        features.STREAMING_INPUT: has_masks,
        features.OFFLINE_BEAM_SEARCH: any(name in sys.modules for name in _OFFLINE_MODULES),
        features.ONLINE_BEAM_SEARCH: has_server,
        features.RESPONSES_MARKS: has_server,
        features.ANTHROPIC_MARKS: has_server,
        features.DERENDER: has_server,
        features.TOOL_CALLS: has_server,
    }
    return [feature for feature, in_use in is_in_use.items() if in_use]
