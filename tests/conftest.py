import importlib.abc
import importlib.util
import os
import sys

import hypothesis
import pytest

from tests.support.seeds import SEED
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
    derandomize=not SEED,
    deadline=None,
    database=None,
    max_examples=int(os.environ.get("EXAMPLES", 150)),
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


class SkipAtVllm(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Skips the test, or the whole module, that imports vLLM."""

    def find_spec(self, name, path, target=None):
        return importlib.util.spec_from_loader(name, self) if name == "vllm" else None

    def exec_module(self, module):
        pytest.skip("needs vLLM", allow_module_level=True)


def pytest_addoption(parser):
    parser.addoption("--without-vllm", action="store_true", help="skip the tests that need vLLM")


def pytest_configure(config):
    if config.getoption("--without-vllm"):
        sys.meta_path.insert(0, SkipAtVllm())


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs CUDA")


@pytest.fixture(scope="session")
def new_core():
    """The class `Core`, for a module whose other tests run without vLLM."""
    from harness.core import Core

    return Core


@pytest.fixture(scope="session")
def core(new_core):
    """A manager with three drafts a step."""
    with new_core(drafts=3) as started:
        yield started


@pytest.fixture(scope="session")
def thinker(new_core):
    """The same, with a reasoning parser."""
    from tests.support.with_vllm import thinking

    with new_core(drafts=3, **thinking.SETTINGS) as started:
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
