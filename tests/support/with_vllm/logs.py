"""The plugin's warnings, which vLLM's logger keeps from pytest's `caplog`."""

import logging
from contextlib import contextmanager


@contextmanager
def plugin_log():
    lines = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: lines.append(record.getMessage())
    logger = logging.getLogger("vllm.structured_plugin")
    logger.addHandler(handler)
    try:
        yield lines
    finally:
        logger.removeHandler(handler)
