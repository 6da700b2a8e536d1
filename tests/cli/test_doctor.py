"""`vllm-structured doctor`, on the installed vLLM and on changed copies of it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import vllm

from tests.support.with_vllm import changed_vllm
from vllm_structured_plugin.integration.compat import features
from vllm_structured_plugin.integration.cpu_engine.environment import REQUIRED

COMMAND = str(Path(sys.executable).with_name("vllm-structured"))


def doctor(*flags, **environment):
    """As an operator runs it, and so without the CPU engine."""
    plain = {name: value for name, value in os.environ.items() if name not in REQUIRED}
    command = [COMMAND, "doctor", *flags]
    return subprocess.run(command, env=plain | environment, capture_output=True, text=True)


def test_everything_fits_a_tested_version():
    result = doctor("--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["can_run"], report["is_tested"]) == (0, True, True)
    assert report["versions"]["vllm"] == vllm.__version__
    assert report["features"] == [
        {"name": feature.name, "state": "ok", "misfits": [], "cost": None, "changed_functions": []}
        for feature in features.ALL
    ]


def test_an_untested_version_lists_what_is_lost_and_the_bodies_that_have_changed(tmp_path):
    environment = changed_vllm.write(tmp_path, {"_decode_output": "renderers"})
    copy = tmp_path / "vllm"
    assert changed_vllm.edit(copy / "v1/core/sched/utils.py", "= last_token_id\n", "= None\n")
    assert changed_vllm.edit(copy / "v1/engine/async_llm.py", "Add new request to", "Reworded")
    result = doctor(**environment)
    assert result.returncode == 0
    assert f"{changed_vllm.VERSION}\n" in result.stdout
    assert "This version of vLLM is not tested" in result.stdout
    lost = [line for line in result.stdout.splitlines() if line.startswith("lost")]
    assert lost == [f"lost  {features.DERENDER.name}"]
    assert features.DERENDER.cost in result.stdout
    changed = result.stdout.partition("differ from those that were tested")[2].split()
    assert [word.partition(":")[2] for word in changed if word.startswith("vllm.")] == [
        "check_stop",
        "OnlineDerenderer._decode_output",
    ]


def test_it_exits_1_if_the_backend_cannot_run(tmp_path):
    environment = changed_vllm.write(tmp_path, {"check_stop": "v1/core/sched"})
    result = doctor("--json", **environment, VLLM_PLUGINS="another")
    report = json.loads(result.stdout)
    assert (result.returncode, report["can_run"]) == (1, False)
    (reason,) = report["features"][0]["misfits"]
    assert reason == "vllm.v1.core.sched.scheduler:check_stop is missing."
    assert len(report["obstacles"]) == 2
    assert "VLLM_PLUGINS" in report["obstacles"][1]


def test_a_vllm_that_cannot_be_imported_is_reported(tmp_path):
    (tmp_path / "vllm.py").write_text("raise OSError('no libcuda')")
    result = doctor(PYTHONPATH=str(tmp_path))
    assert result.returncode == 1
    assert "vLLM cannot be imported (OSError: no libcuda)" in result.stdout
