import gzip
import json
from argparse import Namespace

import pytest

from benchmarks import cold, maskbench
from benchmarks.workloads import Job


def test_a_request_has_a_mask_for_each_token_and_for_the_end(core):
    timing = cold.time_request(core, Job({"json": {"type": "array"}}, "[1, 2]"))
    assert len(timing.masks) == len(core.encode("[1, 2]")) + 1


@pytest.mark.parametrize("schema", [{"type": "text"}, {"type": "object"}])
def test_a_refused_schema_or_a_rejected_text_has_no_timing(core, schema):
    assert cold.time_request(core, Job({"json": schema}, "[1, 2]")) is None


def test_backends_are_compared_on_the_schemas_that_all_serve():
    usual = cold.Timing(0.005, [1e-6, 2e-6, 6e-6])
    slow = cold.Timing(9.0, [9.0])
    first, second = cold.summary({"first": [usual, slow], "second": [usual, None]})
    assert first == pytest.approx(["first", 2, 3, 2, 6, 6, 5, 5, 5])
    assert second == pytest.approx(["second", 1, 3, 2, 6, 6, 5, 5, 5])


def test_the_data_may_be_one_gzipped_file(tmp_path):
    entry = {"id": "one", "schema": {"type": "null"}, "tests": [{"data": None, "valid": True}]}
    path = tmp_path / "data.jsonl.gz"
    path.write_bytes(gzip.compress(f"{json.dumps(entry)}\n\n".encode()))
    cases = maskbench.choose_cases(Namespace(data=path, limit=None), is_usable=bool)
    assert cases == [("one", '{"type": "null"}', [("null", True)])]
