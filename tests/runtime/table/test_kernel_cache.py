"""Compiled kernels on disk. Each start is a new process, on a package of two tiny kernels."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest

from vllm_structured_plugin.runtime.table.kernels.support import cache, jit

pytestmark = pytest.mark.processes

ROOT_PACKAGE = Path(jit.__file__).parents[4]
CALLEE = """
from vllm_structured_plugin.runtime.table.kernels.support.jit import kernel

@kernel
def pick(record, index):
    return record.first[index] + {added}
"""
CALLER = """
import numpy as np
from tiny import callee
from vllm_structured_plugin.runtime.table.kernels.support.jit import compiled, entry_point

@entry_point
def pick(records, index):
    return callee.pick(records[0], index)

# Index 2 is past the first array, but still within the record.
records = np.array([([10, 20], [30])], [("first", np.int64, 2), ("second", np.int64, 1)])
try:
    result = compiled(pick, records, 0)(records, 2)
except IndexError:
    result = "IndexError"
print(result, "loaded" if pick.stats.cache_hits else "compiled")
"""


@pytest.fixture
def package(tmp_path):
    folder = tmp_path / "tiny"
    folder.mkdir()
    (folder / "callee.py").write_text(CALLEE.format(added=1))
    (folder / "caller.py").write_text(CALLER)
    return folder


def launch(package, **settings):
    environment = {name: value for name, value in os.environ.items() if "NUMBA" not in name}
    environment["PYTHONPATH"] = str(ROOT_PACKAGE.parent)
    return subprocess.Popen(
        [sys.executable, "-B", "-c", "import tiny.caller"],
        cwd=package.parent,
        env=environment | settings,
        stdout=subprocess.PIPE,
        text=True,
    )


def output(process):
    printed, _ = process.communicate()
    assert process.returncode == 0
    return printed.strip()


def start(package, **settings):
    return output(launch(package, **settings))


def test_an_edit_to_a_callee_in_another_file_is_noticed(package):
    assert start(package) == "31 compiled"
    assert start(package) == "31 loaded"
    (package / "callee.py").write_text(CALLEE.format(added=2))
    assert start(package) == "32 compiled"


def test_bounds_checks_bite_and_share_no_code_with_ordinary_runs(package):
    assert start(package) == "31 compiled"
    assert start(package, NUMBA_BOUNDSCHECK="1") == "IndexError compiled"
    assert start(package) == "31 loaded"


def test_only_the_newest_folders_are_kept(package):
    caches = package / "__pycache__"
    older = [caches / f"kernels-{age}" for age in range(10)]
    for age, folder in enumerate(older):
        folder.mkdir(parents=True)
        (folder / "stale.nbi").touch()
        os.utime(folder, (1000 - age, 1000 - age))
    start(package)
    assert [folder for folder in older if folder.exists()] == older[: cache.KEPT_FOLDERS - 1]
    assert len(list(caches.iterdir())) == cache.KEPT_FOLDERS


def test_a_read_only_install_uses_the_folder_that_it_is_given_or_none(package, tmp_path):
    # A file in a folder's place stops even root from writing.
    blocked = package / "__pycache__"
    blocked.touch()
    read_only = {"XDG_CACHE_HOME": str(blocked), "HOME": str(blocked)}
    assert start(package, **read_only) == "31 compiled"
    volume = {"NUMBA_CACHE_DIR": str(tmp_path / "volume")}
    assert start(package, **read_only, **volume) == "31 compiled"
    assert start(package, **read_only, **volume) == "31 loaded"


def test_processes_that_start_at_once_leave_a_cache_that_works(package):
    processes = [launch(package) for _ in range(3)]
    assert [output(process).split()[0] for process in processes] == ["31"] * 3
    assert start(package) == "31 loaded"


def imported_files(source):
    """Of this package, which is imported by `from` alone."""
    for node in ast.walk(ast.parse(source.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith(ROOT_PACKAGE.name):
            path = ROOT_PACKAGE.parent.joinpath(*node.module.split("."))
            if path.is_dir():
                yield from (path / f"{alias.name}.py" for alias in node.names)
            else:
                yield path.with_suffix(".py")


def test_the_key_covers_every_file_that_kernels_import():
    covered = set(jit.sources_of(jit.kernel))
    imported = {file for source in covered for file in imported_files(source)}
    assert ROOT_PACKAGE / "program" / "instructions.py" in imported
    assert imported <= covered
