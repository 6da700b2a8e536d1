"""Warns of a name that is almost one of ours, and would otherwise be silently ignored."""

from __future__ import annotations

import difflib
import logging
import re
from collections.abc import Mapping
from functools import cache, lru_cache
from itertools import islice
from threading import Lock

from cachetools import TTLCache

from vllm_structured_plugin.common.options import BACKEND, PER_REQUEST, Options

logger = logging.getLogger("vllm.structured_plugin")

_OPTIONS = tuple(Options.model_fields)
# This is difflib's score. Two wrong letters in our shortest name still count as near, and vLLM's
# own `structured_outputs` does not.
_SIMILARITY = 0.8
# A client chooses a request's keys, so the work and the log lines that they cause are bounded.
_MAX_KEY_LENGTH = 48
_MAX_KEYS = 32
_MAX_WARNINGS = 32
_QUIET_S = 600

_recently_warned: TTLCache[str, bool] = TTLCache(_MAX_WARNINGS, _QUIET_S)
_lock = Lock()


def is_near_backend(name: object) -> bool:
    return name != BACKEND and _closest(name, (BACKEND,)) is not None


def check_config(additional_config: object, *, is_selected: bool) -> None:
    """Warn of keys that will not be read. `is_selected` says whether this backend runs."""
    if not isinstance(additional_config, Mapping):
        return
    for key in additional_config:
        if is_near_backend(key):
            _warn_once(f'additional_config["{key}"] is not read. Did you mean "{BACKEND}"?')
            continue
        option = _closest(key, _OPTIONS)
        if is_selected and option:
            _warn_once(
                f'additional_config["{key}"] is not read by "{BACKEND}". '
                f'Did you mean additional_config["{BACKEND}"]["{option}"]?'
            )
    if BACKEND in additional_config and not is_selected:
        _warn_once(
            f'additional_config["{BACKEND}"] is not read, since another backend is selected. '
            f'Pass --structured-outputs-config \'{{"backend": "{BACKEND}"}}\'.'
        )


def check_request(extra_args: Mapping[str, object] | None) -> None:
    """Warn of a misspelt option. It is not refused, since the key may be another plugin's."""
    for key in islice(extra_args or (), _MAX_KEYS):
        if key in _OPTIONS:
            continue
        meant = _closest(key, (*_OPTIONS, BACKEND))
        if meant and _may_warn(key):
            logger.warning(
                'A request\'s option %r is not read by "%s". %s', key, BACKEND, _hint(meant)
            )


def _hint(meant: str) -> str:
    if meant == BACKEND:
        return "Put its options straight into vllm_xargs or extra_args."
    if meant in PER_REQUEST:
        return f'Did you mean "{meant}"?'
    return f'Did you mean "{meant}"? That is set for the whole server.'


def _may_warn(key: str) -> bool:
    with _lock:
        if key in _recently_warned or len(_recently_warned) >= _MAX_WARNINGS:
            return False
        _recently_warned[key] = True
    return True


@cache
def _warn_once(message: str) -> None:
    """Log a message only once, since vLLM builds its config several times."""
    logger.warning("%s", message)


def _closest(name: object, names: tuple[str, ...]) -> str | None:
    if not isinstance(name, str) or len(name) > _MAX_KEY_LENGTH:
        return None
    return _closest_by_letters(name, names)


@lru_cache(maxsize=1024)
def _closest_by_letters(name: str, names: tuple[str, ...]) -> str | None:
    by_letters = {_letters(known): known for known in names}
    close = difflib.get_close_matches(_letters(name), by_letters, n=1, cutoff=_SIMILARITY)
    return by_letters[close[0]] if close else None


def _letters(name: str) -> str:
    """Drop case and separators, so that `endLoops` and `end-loops` compare as equal."""
    return re.sub(r"[-_. ]", "", name.lower())
