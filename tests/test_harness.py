"""What the other tests and the benchmarks rely on the harness for."""

import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from harness.core import Core
from harness.text import refused
from vllm_structured_plugin.compile.sandbox import Sandbox


def test_front_end_and_engine_each_compile_a_constraint_once(core, monkeypatch):
    compiled_in = []
    translate = Sandbox.translate

    def noting(sandbox, constraint):
        compiled_in.append(sandbox)
        return translate(sandbox, constraint)

    monkeypatch.setattr(Sandbox, "translate", noting)
    for _ in range(2):
        core.start({"regex": "in no cache yet"})
    assert len(compiled_in) == len(set(compiled_in)) == 2


def test_a_core_leaves_no_compile_process_behind():
    before = set(psutil.Process().children())
    with Core() as core:
        core.start({"regex": "a"})
        started = set(psutil.Process().children()) - before
    assert len(started) >= 2
    assert [process for process in started if process.is_running()] == []


def test_refused_fails_for_a_constraint_that_compiles():
    with pytest.raises(AssertionError, match="not refused"):
        refused("regex", "a")


def test_the_harness_compiles_without_pytest():
    code = "import sys, harness.text; sys.exit('pytest' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[1], check=True)
