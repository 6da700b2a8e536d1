import os

import hypothesis
import pytest

from vllm_structured_plugin.cli.demo import has_gpu
from vllm_structured_plugin.integration.cpu_engine import environment

if not has_gpu():
    environment.prepare()
os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")

# EXAMPLES=5000 searches harder than the quick run does.
hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=int(os.environ.get("EXAMPLES", 150)),
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs CUDA")


@pytest.fixture(scope="session")
def core():
    """A manager with three drafts a step."""
    from harness.core import Core

    with Core(drafts=3) as started:
        yield started


@pytest.fixture(scope="session")
def thinker():
    """The same, with a reasoning parser."""
    from harness.core import Core
    from tests.support.with_vllm import thinking

    with Core(drafts=3, **thinking.SETTINGS) as started:
        yield started


@pytest.fixture(scope="session")
def scripted(thinker):
    from tests.support.with_vllm.scripted import Engine

    return Engine(thinker)


@pytest.fixture(params=[False, True], ids=["sync", "async"])
def scheduled(scripted, request, monkeypatch):
    """The scripted engine, under each of vLLM's schedulers."""
    monkeypatch.setattr(scripted, "lookahead", request.param)
    return scripted
