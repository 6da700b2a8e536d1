import re
import subprocess
import sys
from pathlib import Path

import pytest
from vllm.v1.core.sched import scheduler, utils
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.structured_output.request import StructuredOutputRequest

from harness.core import Core
from tests.support.patch_tables import points_of
from vllm_structured_plugin import integration
from vllm_structured_plugin.errors import IncompatibleVllmError
from vllm_structured_plugin.integration.shared import attributes, patching, requirements
from vllm_structured_plugin.integration.shared.patch_points import GROUPS

POINTS = {
    f"{group.__name__}.{name}": point
    for group in GROUPS
    for name, point in points_of(group).items()
}


def test_every_list_fits_the_installed_vllm():
    """Also the parts that only some servers load."""
    for point in POINTS.values():
        assert callable(patching.check(point))
    for methods in vars(requirements).values():
        if isinstance(methods, tuple):
            requirements.check(methods)
    for target, names in attributes.USED.items():
        requirements.check_attributes(target, names)


def test_every_patch_point_is_patched():
    source = "".join(path.read_text() for path in Path(*integration.__path__).rglob("*.py"))
    used = re.findall(r"patching\.(?:wrap|check)\(\s*(\w+\.\w+)", source)
    assert sorted(used) == sorted(POINTS)


@pytest.mark.parametrize(
    "changed",
    [
        lambda request, max_model_len, sampling=None: False,
        lambda request, *, max_model_len: False,
        lambda max_model_len, request: False,
    ],
    ids=["one more parameter", "keyword only", "another order"],
)
def test_a_patched_function_with_another_signature_stops_start_up(monkeypatch, changed):
    changed.__module__ = scheduler.__name__  # as if vLLM had changed
    monkeypatch.setattr(scheduler, "check_stop", changed)
    with pytest.raises(IncompatibleVllmError, match=r"check_stop takes .* not \(request, max_"):
        Core()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda stock: lambda *args, **kwargs: stock(*args, **kwargs),
        lambda stock: lambda request, *args, **kwargs: stock(request, *args, **kwargs),
        lambda stock: lambda request, max_model_len, more=None: stock(request, max_model_len),
    ],
    ids=["passes all on", "passes the rest on", "takes one more"],
)
def test_another_plugins_wrapper_is_no_misfit(core, monkeypatch, wrap):
    monkeypatch.setattr(scheduler, "check_stop", wrap(utils.check_stop))
    with Core() as wrapped:
        request = wrapped.start({"regex": "a+"}, stop=["aa"])
        assert wrapped.commit(request, wrapped.encode("a") * 3)
        assert request.is_finished()


def test_another_plugins_function_that_does_not_fit_is_named(monkeypatch):
    monkeypatch.setattr(scheduler, "check_stop", lambda length, *args, **kwargs: False)
    with pytest.raises(IncompatibleVllmError, match=f"{__name__} has made .*check_stop take"):
        Core()


def test_a_class_without_source_is_no_misfit(monkeypatch):
    made = type("Made", (), {"__module__": scheduler.__name__})
    monkeypatch.setattr(scheduler, "Made", made, raising=False)
    monkeypatch.setitem(attributes.USED, f"{scheduler.__name__}:Made", "anything")
    with Core() as core:
        assert core.takes({"choice": ["a"]}, "a")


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


def test_a_method_with_another_signature_stops_start_up(monkeypatch):
    monkeypatch.setattr(StructuredOutputManager, "_masked_reasoning_ends", lambda self, other: ())
    with pytest.raises(IncompatibleVllmError, match="_masked_reasoning_ends"):
        Core()


def test_a_method_that_is_gone_stops_start_up(monkeypatch):
    monkeypatch.delattr(StructuredOutputRequest, "from_sampling_params")
    with pytest.raises(IncompatibleVllmError, match="no attribute from_sampling_params"):
        Core()


def test_an_attribute_that_no_instance_gets_stops_start_up(monkeypatch):
    monkeypatch.setitem(attributes.USED, "vllm.v1.request:Request", "stop_reason stop_cause")
    with pytest.raises(IncompatibleVllmError, match="Request has no attribute stop_cause"):
        Core()


def test_a_constructor_that_another_plugin_has_wrapped_is_no_misfit(monkeypatch):
    stock = Request.__init__
    monkeypatch.setattr(Request, "__init__", lambda *args, **kwargs: stock(*args, **kwargs))
    with Core() as core:
        assert core.takes({"choice": ["a"]}, "a")
