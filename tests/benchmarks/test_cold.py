import gzip
import json
from argparse import Namespace

import pytest

from benchmarks import maskbench
from benchmarks.cold import contenders
from benchmarks.cold.summary import summary
from benchmarks.cold.timing import Timing, time_request
from benchmarks.workloads import Job
from harness.text import MODEL

SETTINGS = contenders.Settings(MODEL, "intended")
A_SET = {"type": "array", "uniqueItems": True, "items": {"type": "string"}}


def job(schema, text):
    return Job({"json": json.dumps(schema)}, text)


@pytest.fixture(scope="module", params=["structured_plugin", "plugin_api", "llguidance", "glrmask"])
def contender(request):
    if request.param == "glrmask":
        pytest.importorskip("glrmask")
    with contenders.started(request.param, SETTINGS) as started:
        yield started


def test_a_request_has_a_mask_for_each_token_and_for_the_end(contender, core):
    timing = time_request(contender, job({"type": "array"}, "[1, 2]"))
    assert len(timing.masks) == len(core.encode("[1, 2]")) + 1


@pytest.mark.parametrize(
    ("schema", "text"),
    [({"type": "text"}, "[1, 2]"), ({"type": "object"}, "[1, 2]"), ({"type": "array"}, "[1, 2")],
    ids=["refused", "rejected", "incomplete"],
)
def test_a_refused_schema_or_a_rejected_text_has_no_timing(contender, schema, text):
    assert time_request(contender, job(schema, text)) is None


def test_the_default_reading_leaves_repeats_to_be_dropped_as_a_server_does():
    with contenders.started("structured_plugin", SETTINGS) as plugin:
        assert time_request(plugin, job(A_SET, '["a", "a"]'))


def test_llguidance_is_looked_for_in_the_given_folder_alone(tmp_path):
    settings = SETTINGS._replace(llguidance=str(tmp_path / "empty"))
    with pytest.raises(LookupError, match="uv pip install --target"):
        contenders.label("llguidance", settings)

    package = tmp_path / "llguidance-9.8.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Name: llguidance\nVersion: 9.8\n")
    settings = SETTINGS._replace(llguidance=str(tmp_path))
    assert contenders.label("llguidance", settings) == "llguidance 9.8"


def test_contenders_are_compared_on_the_schemas_that_all_serve():
    usual = Timing(0.005, [1e-6, 2e-6, 6e-3])
    slow = Timing(9.0, [9.0])
    first, second = summary({"first": [usual, slow], "second": [usual, None]})
    assert first == pytest.approx(["first", 2, 2001, 2, 6000, 6000, 1, 5, 5, 5])
    assert second == pytest.approx(["second", 1, 2001, 2, 6000, 6000, 1, 5, 5, 5])


def test_the_data_may_be_one_gzipped_file(tmp_path):
    entry = {"id": "one", "schema": {"type": "null"}, "tests": [{"data": None, "valid": True}]}
    path = tmp_path / "data.jsonl.gz"
    path.write_bytes(gzip.compress(f"{json.dumps(entry)}\n\n".encode()))
    cases = maskbench.choose_cases(Namespace(data=path, limit=None), is_usable=bool)
    assert cases == [("one", '{"type": "null"}', [("null", True)])]
