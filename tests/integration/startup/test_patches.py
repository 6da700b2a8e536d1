import re
from pathlib import Path

import pytest
from vllm.v1.core.sched import scheduler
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
    monkeypatch.setattr(scheduler, "check_stop", changed)
    with pytest.raises(IncompatibleVllmError, match=r"check_stop takes .* not \(request, max_"):
        Core()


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
