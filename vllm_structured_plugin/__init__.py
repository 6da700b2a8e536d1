"""A structured-output backend for vLLM. Importing this package changes nothing."""

__all__ = ["register"]


def register() -> None:
    """Offer the backend to vLLM, which calls this itself. Safe to call twice."""
    import logging

    from vllm_structured_plugin.common.errors import IncompatibleVllmError
    from vllm_structured_plugin.integration.startup import backend_name, triggers

    try:
        backend_name.install()
        triggers.install()
    except IncompatibleVllmError as error:  # only those who select the backend are stopped by it
        logging.getLogger("vllm.structured_plugin").warning("%s", error)


def _register_name() -> None:
    """Runs as a platform plugin, only to be early. Returning None claims no platform."""
    from contextlib import suppress

    from vllm_structured_plugin.common.errors import IncompatibleVllmError
    from vllm_structured_plugin.integration.startup import backend_name

    # vLLM may be half imported. It then asks again, and `register` reports a real misfit.
    with suppress(IncompatibleVllmError):
        backend_name.install()
