"""The script behind the exactness figure, on a few small files in MaskBench's format."""

import json

import pytest

from benchmarks import exactness
from tests.support.constraints import DOUBLED

OPEN = {"type": "object", "properties": {"a": {"type": "string"}}}


@pytest.fixture
def add(tmp_path):
    def write(name, schema, valid=(), invalid=()):
        tests = [{"valid": True, "data": data} for data in valid]
        tests += [{"valid": False, "data": data} for data in invalid]
        entry = {"schema": schema, "tests": tests} if tests else {"schema": schema}
        (tmp_path / f"{name}.json").write_text(json.dumps(entry))

    return write


@pytest.fixture
def run(tmp_path, capsys):
    def grade(*flags):
        status = exactness.main([str(tmp_path), *flags])
        rows = [line.split() for line in capsys.readouterr().out.splitlines()[-4:]]
        return status, {grade: int(count) for grade, count, _ in rows if count != "0"}

    return grade


def test_each_schema_with_tests_gets_a_grade(add, run):
    add("open", OPEN, valid=[{"a": "größer", "b": 1}], invalid=[{"a": 1}])
    add("constant", {"const": {"a": 1}}, valid=[{"a": 1}], invalid=[{}])
    add("doubled", DOUBLED, valid=["aa"])
    add("untested", OPEN)
    assert run() == (0, {"exact": 2, "refused": 1})
    assert run("--intended") == (0, {"exact": 1, "narrower": 1, "refused": 1})


def test_an_invalid_instance_that_gets_through_fails_the_run(add, run):
    add("mislabelled", {"type": "integer"}, valid=["x"], invalid=[1])
    assert run() == (1, {"unsound": 1})


def test_the_start_of_a_valid_output_does_not_count_as_one(add, run):
    add("twelve", {"const": 12}, valid=[12], invalid=[1])
    assert run() == (0, {"exact": 1})


def test_a_sample_has_the_size_asked_for(add, run):
    for number in range(3):
        add(f"tested{number}", {"const": number}, valid=[number])
        add(f"untested{number}", OPEN)
    assert run("--limit", "2") == (0, {"exact": 2})


def test_the_wrong_folder_is_an_error(run, tmp_path):
    with pytest.raises(SystemExit, match="Give maskbench/data"):
        run()
    (tmp_path / "package.json").write_text('{"name": "x"}')
    with pytest.raises(SystemExit, match="is not a MaskBench file"):
        run()
