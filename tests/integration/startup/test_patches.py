"""These test the start-up checks. `test_incompatibilities.py` runs them on a changed vLLM."""

import inspect
import pkgutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from vllm.exceptions import VLLMValidationError
from vllm.v1.core.sched import scheduler, utils
from vllm.v1.request import Request

from harness.core import Core
from tests.support.with_vllm.handover import ForeignRunner, engine_around, next_step
from tests.support.with_vllm.logs import plugin_log
from tests.support.with_vllm.patch_tables import POINTS
from tests.support.with_vllm.scripted import text_of
from vllm_structured_plugin.common.errors import IncompatibleVllmError
from vllm_structured_plugin.integration.compat import (
    checks,
    features,
    fingerprints,
    installation,
    patch_points,
    patching,
    source,
    versions,
)
from vllm_structured_plugin.integration.compat.features import Feature
from vllm_structured_plugin.integration.compat.methods import Method, Use
from vllm_structured_plugin.integration.compat.patch_points import PatchPoint
from vllm_structured_plugin.integration.shared import worker_reports

ROOT = Path(__file__).parents[3]
OPTIONAL = [feature for feature in features.ALL if not feature.is_required]
by_name = pytest.mark.parametrize("feature", features.ALL, ids=lambda feature: feature.name)


@pytest.fixture(scope="module", autouse=True)
def everything_loaded(core):
    for feature in features.ALL:
        for process in ("frontend", "core", "worker"):
            assert installation.load(feature, process) == []


@pytest.fixture
def new_process(monkeypatch):
    """Nothing has been checked or reported yet."""
    for name, empty in {"_incompatibilities": {}, "_installed": set(), "_reported": set()}.items():
        monkeypatch.setattr(installation, name, empty)


def remove(monkeypatch, target):
    module, _, path = target.partition(":")
    owner_name, _, name = path.rpartition(".")
    owner = pkgutil.resolve_name(f"{module}:{owner_name}")
    for holder in getattr(owner, "__mro__", [owner]):
        if name in vars(holder):
            monkeypatch.delattr(holder, name)


def as_vllms(function):
    function.__module__ = scheduler.__name__
    return function


@by_name
def test_a_feature_fits_by_the_live_objects_and_by_the_source(feature, monkeypatch):
    assert checks.incompatibilities(feature) == []
    monkeypatch.setattr(checks, "_is_loaded", lambda target: False)
    assert checks.incompatibilities(feature) == []
    assert all(map(source.definition, feature.assumes))


@pytest.mark.parametrize("name", [name for name in POINTS if name != "REQUEST_STATE"])
def test_the_source_gives_the_signature_that_python_does(name):
    def outline(signature):
        return [(p.name, p.kind, p.default is p.empty) for p in signature.parameters.values()]

    target = POINTS[name].target
    live = inspect.signature(pkgutil.resolve_name(target))
    assert outline(source.signature_of(source.definition(target))) == outline(live)


@pytest.mark.parametrize("name", POINTS)
def test_a_patch_point_belongs_to_one_feature_and_is_patched_by_it_alone(name):
    (owner,) = [feature for feature in features.ALL if POINTS[name] in feature.patches]
    modules = source.file_of(source.INTEGRATION).parent.rglob("*.py")
    users = {
        ".".join(path.with_suffix("").parts[path.parts.index("integration") + 1 :])
        for path in modules
        if f"patch_points.{name}," in path.read_text().replace(")", ",")
    }
    own = {module.removeprefix(f"{source.INTEGRATION}.") for module in owner.modules}
    assert users - {"startup.triggers", "startup.backend_name"} <= own
    assert users or name == "REQUEST_STATE"  # a subclass replaces its class


def test_every_module_that_imports_vllm_is_checked_for_some_feature():
    checked = source.loaded_with(module for feature in features.ALL for module in feature.modules)
    root = source.file_of(source.INTEGRATION).parent
    for folder in ("frontend", "core", "worker", "shared"):
        for path in (root / folder).rglob("[a-z]*.py"):
            module = ".".join([source.INTEGRATION, *path.relative_to(root).with_suffix("").parts])
            assert module in checked


@pytest.mark.parametrize("feature", OPTIONAL, ids=lambda feature: feature.name)
def test_a_missing_function_costs_only_its_feature(feature, monkeypatch):
    of_backend = source.vllm_imports(features.BACKEND.modules)
    imported = [
        target for target in source.vllm_imports(feature.modules) if target not in of_backend
    ]
    needs = [need.target for need in (*feature.patches, *feature.methods)]
    for target in [*needs, *imported]:
        if source.file_of(target.replace(":", ".")) or target.endswith("__init__"):
            continue  # neither a module nor a constructor can be taken away like this
        with monkeypatch.context() as patch:
            remove(patch, target)
            assert f"{target} is missing." in checks.incompatibilities(feature)
            if isinstance(source.definition(target), source.Function):
                assert not checks.incompatibilities(features.BACKEND) + checks.incompatibilities(
                    features.SERVER
                )


@pytest.mark.parametrize(
    ("changed", "call"),
    [
        (lambda a, b, more=5: (a, b, more), lambda f: f(1, 2, more=3)),
        (lambda more, b, a: (a, b, more), lambda f: f(3, 2, 1)),
        (lambda renamed, a, *, b: (a, b, renamed), lambda f: f(3, a=1, b=2)),
    ],
    ids=["one more parameter", "another order", "by name"],
)
def test_a_patch_finds_what_it_reads_and_passes_on_the_rest(monkeypatch, changed, call):
    monkeypatch.setattr(scheduler, "made_up", as_vllms(changed), raising=False)
    point = PatchPoint(f"{scheduler.__name__}:made_up", "a b", "")
    assert checks.of_patch_point(point) is None
    patching.wrap(point, lambda stock, a, b: stock(10 * a, 10 * b))
    assert call(scheduler.made_up) == (10, 20, 3)


@pytest.mark.parametrize(
    "name",
    ["TokenIdsView", "ReasoningParserManager", "SamplingMask", "StreamingInput", "custom_method"],
)
def test_a_server_does_not_need_what_only_a_feature_does(name):
    for feature in (features.BACKEND, features.SERVER):
        needs = [*source.vllm_imports(feature.modules), *map(" ".join, feature.attributes.items())]
        assert not [need for need in needs if name in need]


def test_a_parameter_that_a_patch_reads_must_be_there(monkeypatch):
    monkeypatch.setattr(scheduler, "check_stop", as_vllms(lambda request, limit: False))
    reason = checks.of_patch_point(patch_points.CHECK_STOP)
    assert reason.endswith("check_stop has no parameter `max_model_len`.")


@pytest.mark.parametrize(
    ("changed", "fitting"),
    [
        (lambda self, a: None, {Use.REPLACED, Use.CALLED, Use.EXTENDED}),
        (lambda self, a, more=None: None, {Use.CALLED, Use.EXTENDED}),
        (lambda self, a, more: None, {Use.EXTENDED}),
        (lambda self, more, a: None, set()),
    ],
)
def test_what_a_method_may_gain_depends_on_its_use(monkeypatch, changed, fitting):
    monkeypatch.setattr(Request, "made_up", as_vllms(changed), raising=False)
    for use in Use:
        method = Method("vllm.v1.request:Request.made_up", "self a", use)
        assert (not checks.incompatibilities(Feature("", "", (), methods=(method,)))) == (
            use in fitting
        )


def test_an_attribute_that_no_instance_gets_is_incompatible():
    attributes = {"vllm.v1.request:Request": "stop_reason stop_cause"}
    reasons = checks.incompatibilities(Feature("", "", (), attributes=attributes))
    assert reasons == ["vllm.v1.request:Request.stop_cause is missing."]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda stock: lambda *args, **kwargs: stock(*args, **kwargs),
        lambda stock: lambda request, *args, **kwargs: stock(request, *args, **kwargs),
        lambda stock: lambda request, max_model_len, more=None: stock(request, max_model_len),
    ],
    ids=["passes all on", "passes the rest on", "takes one more"],
)
def test_another_plugins_wrapper_is_compatible(new_process, monkeypatch, wrap):
    monkeypatch.setattr(scheduler, "check_stop", wrap(utils.check_stop))
    with Core() as wrapped:
        request = wrapped.start({"regex": "a+"}, stop=["aa"])
        assert wrapped.commit(request, wrapped.encode("a") * 3)
        assert request.is_finished()


def test_a_constructor_that_another_plugin_has_wrapped_is_compatible(monkeypatch):
    stock = Request.__init__
    monkeypatch.setattr(Request, "__init__", lambda *args, **kwargs: stock(*args, **kwargs))
    assert checks.incompatibilities(features.BACKEND) == []


ANOTHER_VALIDATOR = """
from vllm.config import StructuredOutputsConfig as Config
from vllm_structured_plugin.integration.startup import backend_name

(validator,) = Config.__pydantic_decorators__.model_validators.values()
stock = validator.func
validator.func = lambda self: print("checked", self.backend) or stock(self)
backend_name.install.__wrapped__()
Config(backend="xgrammar")
"""


def test_another_plugins_validator_of_the_config_still_runs():
    output = subprocess.check_output([sys.executable, "-c", ANOTHER_VALIDATOR], text=True)
    assert "checked xgrammar" in output


def test_an_incompatibility_of_the_backend_stops_start_up_and_lists_the_others(
    new_process, monkeypatch
):
    remove(monkeypatch, patch_points.CHECK_STOP.target)
    remove(monkeypatch, patch_points.SEND_STATS.target)
    with pytest.raises(IncompatibleVllmError, match=r"(?s)check_stop is missing.*make_stats is"):
        Core()


def test_a_lost_feature_is_not_patched_in_any_part_and_is_reported_once(new_process, monkeypatch):
    def unblock(self, request):
        """Stands for vLLM's own, which an earlier test has patched."""

    monkeypatch.setattr(scheduler.Scheduler, "_handle_blocked_waiting_request", unblock)
    remove(monkeypatch, patch_points.QUEUE_TURN.target)
    with plugin_log() as logged, Core() as core:
        assert core.takes({"choice": ["a"]}, "a")
    assert scheduler.Scheduler._handle_blocked_waiting_request is unblock
    (message,) = logged
    assert features.STREAMING_INPUT.cost in message


def test_without_its_patches_streaming_input_is_served_only_unconstrained(
    new_process, monkeypatch, scripted
):
    remove(monkeypatch, patch_points.QUEUE_TURN.target)
    scripted.open()
    with pytest.raises(VLLMValidationError, match=r"Streaming input .*_update_streaming_request"):
        scripted.add("Hi", scripted.params({"choice": ["a"]}), resumable=True)
    scripted.add("Hi", scripted.params(None), resumable=True)
    assert text_of(scripted.run(scripted.core.encode("free"))) == "free"


def test_without_the_hook_for_faults_a_fault_tolerant_engine_gets_whole_rows(
    new_process, monkeypatch
):
    remove(monkeypatch, patch_points.FAULT.target)
    runner = ForeignRunner()
    worker_reports.note(runner, worker_reports.WorkerReport())
    with Core() as core, plugin_log() as logged:
        core.config.parallel_config.enable_fault_tolerance = True
        engine_around(core, runner)._set_kv_connector_handshake_metadata()
        assert type(next_step(core)) is np.ndarray
    assert "on_fault is missing" in logged[-1]


OFFLINE_PROGRAM = """
import sys
from vllm import LLM
from harness.core import Core

Core(options={"send_masks_as": "rows"})
print("loaded:", *sys.modules)
"""


def test_a_feature_that_is_not_in_use_is_not_even_imported():
    output = subprocess.check_output([sys.executable, "-c", OFFLINE_PROGRAM], text=True, cwd=ROOT)
    loaded = set(output.partition("loaded:")[2].split())
    assert set(features.OFFLINE_BEAM_SEARCH.modules) <= loaded
    unused = [features.SERVER, features.TOOL_CALLS, features.MODEL_RUNNER, features.FAULT_TOLERANCE]
    for feature in (*unused, *features.PARSERS):
        assert loaded.isdisjoint(feature.modules), feature.name
    assert loaded.isdisjoint({"vllm.v1.engine.async_llm", "vllm.v1.worker.gpu.model_runner"})


def test_the_fingerprints_of_this_version_are_recorded():
    recorded = fingerprints._recorded()
    assert list(recorded) == list(versions.TESTED)
    remedy = f"run python -m {fingerprints.__name__}"
    assert recorded[versions.installed()] == fingerprints.of_installed_vllm(), remedy
