import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parent.parent
UV = shutil.which("uv") or ROOT / ".bootstrap/bin/uv"
PROBE = """
import importlib.metadata, sys, vllm_structured_plugin
from importlib.resources import files
from vllm_structured_plugin.cli.main import main

assert vllm_structured_plugin.__file__.startswith(sys.argv[1])
installed = next(importlib.metadata.distributions(path=[sys.argv[1]]))
assert all(callable(entry.load()) for entry in installed.entry_points)
assert files("vllm_structured_plugin.integration.compat").joinpath("fingerprints.json").is_file()
sys.exit(main(["check", "--regex", "a+", "--text", "aa"]))
"""


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_install_works_outside_the_checkout(tmp_path, route):
    source = f"git+file://{ROOT}"
    if route == "wheel":
        subprocess.run([UV, "build", "--quiet", "--wheel", "--out-dir", tmp_path, ROOT], check=True)
        (source,) = tmp_path.glob("*.whl")
    elif not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    target = tmp_path / "site"
    install = [UV, "pip", "install", "--quiet", "--python", sys.executable, "--no-deps"]
    subprocess.run([*install, "--target", target, source], check=True)
    environment = {**os.environ, "PYTHONPATH": str(target)}
    subprocess.run([sys.executable, "-c", PROBE, target], cwd=tmp_path, env=environment, check=True)


def test_no_requirement_would_hold_a_newer_vllm_back():
    """vLLM pins many of our dependencies, so an upper bound on any of them is one on vLLM."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = map(Requirement, project["dependencies"])
    assert {bound.operator for each in requirements for bound in each.specifier} == {">="}
