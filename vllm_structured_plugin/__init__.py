"""A structured-output backend for vLLM. Importing this package changes nothing."""

__all__ = ["register"]


def register() -> None:
    """Offer the backend to vLLM, which calls this itself. Safe to call twice."""
    from vllm_structured_plugin.integration import plugin

    plugin.install()


def _register_name() -> None:
    """Runs as a platform plugin, only to be early. Returning None claims no platform."""
    from vllm_structured_plugin.integration import backend_name

    backend_name.install()
