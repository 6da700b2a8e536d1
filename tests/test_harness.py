"""What the other tests and the benchmarks rely on the harness for."""

import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from harness.core import Core
from harness.text import refused


def test_the_engine_compiles_only_what_the_front_end_has_not(core):
    def engines_compiles():
        report = core.manager.service.stats.drain()
        return len(report["timings"].get("compile_seconds", ()))

    core.manager.service.stats.drain()
    core.start({"regex": "in no cache yet"})
    assert engines_compiles() == 0
    core.start({"regex": "nor is this"}, validate=False)
    assert engines_compiles() == 1


def test_a_core_leaves_no_compile_process_behind():
    before = set(psutil.Process().children())
    with Core() as core:
        core.start({"regex": "a"})
        core.start({"regex": "b"}, validate=False)
        started = set(psutil.Process().children()) - before
    assert len(started) >= 2
    assert [process for process in started if process.is_running()] == []


def test_refused_fails_for_a_constraint_that_compiles():
    with pytest.raises(AssertionError, match="not refused"):
        refused("regex", "a")


def test_the_harness_compiles_without_pytest():
    code = "import sys, harness.text; sys.exit('pytest' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[1], check=True)
