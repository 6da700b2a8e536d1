"""`vllm-structured doctor` says whether the plugin fits the vLLM that is installed."""

from __future__ import annotations

import json
import os
import platform
import sys
from contextlib import redirect_stdout
from importlib.metadata import distributions
from typing import TypedDict

_PACKAGES = ("vllm-structured-plugin", "vllm", "torch", "triton", "numba", "llguidance", "xgrammar")


class _Feature(TypedDict):
    name: str
    state: str  # "ok" or "lost"
    misfits: list[str]
    cost: str | None  # of the loss
    changed_functions: list[str]


class _Report(TypedDict):
    """This is the output of `--json`, and so is public."""

    can_run: bool
    obstacles: list[str]
    versions: dict[str, str | None]
    is_tested: bool
    tested_versions: list[str]
    features: list[_Feature]


def run(*, as_json: bool) -> int:
    # vLLM logs to standard output, already while it is imported.
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    with redirect_stdout(sys.stderr):
        report = _examine()
    print(json.dumps(report, indent=2) if as_json else "\n".join(_lines(report)))
    return 0 if report["can_run"] else 1


def _examine() -> _Report:
    installed = {name: _version(name) for name in _PACKAGES}
    report = _Report(
        can_run=False,
        obstacles=[],
        versions={"python": platform.python_version(), **installed},
        is_tested=False,
        tested_versions=[],
        features=[],
    )
    try:
        from vllm_structured_plugin.integration.compat import (
            features,
            fingerprints,
            installation,
            versions,
        )
        from vllm_structured_plugin.integration.startup import diagnosis
    except Exception as error:  # a broken installation can raise anything
        report["obstacles"] = [f"vLLM cannot be imported ({type(error).__name__}: {error})."]
        return report
    report["versions"]["vllm"] = versions.installed()
    report["is_tested"] = versions.is_tested()
    report["tested_versions"] = list(versions.TESTED)
    diagnosis.load_all_features()
    for feature in features.ALL:
        reasons = installation.reasons_for_loss(feature)
        entry = _Feature(
            name=feature.name,
            state="lost" if reasons else "ok",
            misfits=reasons,
            cost=feature.cost if reasons else None,
            changed_functions=fingerprints.changed(feature),
        )
        report["features"].append(entry)
    report["obstacles"] = diagnosis.obstacles()
    report["can_run"] = not report["obstacles"]
    return report


def _version(package: str) -> str | None:
    return next((found.version for found in distributions(name=package)), None)


def _lines(report: _Report) -> list[str]:
    lines = [f"{name:24}{found or 'not installed'}" for name, found in report["versions"].items()]
    if report["features"]:
        tested = " and ".join(report["tested_versions"])
        verdict = "is tested" if report["is_tested"] else f"is not tested, only {tested} are"
        lines += ["", f"This version of vLLM {verdict}.", ""]
    for feature in report["features"]:
        lines.append(f"{feature['state']:6}{feature['name']}")
        lines += [f"        {text}" for text in (*feature["misfits"], feature["cost"]) if text]
    lines += _changes(report["features"])
    lines += ["", *report["obstacles"]]
    return [*lines, "The backend can run." if report["can_run"] else "The backend cannot run."]


def _changes(all_features: list[_Feature]) -> list[str]:
    lines = []
    for feature in all_features:
        if feature["changed_functions"]:
            lines.append(f"  {feature['name']}:")
            lines += [f"    {target}" for target in feature["changed_functions"]]
    heading = "The plugin relies on these functions, which differ from those that were tested:"
    return ["", heading, *lines] if lines else []
