"""Tells which of the functions that we rely on have changed since the tested versions of vLLM.

Most changes of meaning show in no signature. So `fingerprints.json` has a hash of each function for
each tested version. Run this module under a version to record its hashes there.
"""

from __future__ import annotations

import ast
import hashlib
import json
from collections.abc import Iterator
from pathlib import Path

from vllm_structured_plugin.integration.compat import features, source, versions
from vllm_structured_plugin.integration.compat.features import Feature

_FILE = Path(__file__).with_suffix(".json")


def changed(feature: Feature) -> list[str]:
    """Return the feature's functions that match no tested version."""
    recorded = _recorded().values()
    return [
        target
        for target in _relied_on(feature)
        if any(target in version for version in recorded)
        and not any(version.get(target) == _fingerprint(target) for version in recorded)
    ]


def of_installed_vllm() -> dict[str, str]:
    targets = sorted({target for feature in features.ALL for target in _relied_on(feature)})
    return {target: found for target in targets if (found := _fingerprint(target))}


def _relied_on(feature: Feature) -> list[str]:
    """Return all of a feature's targets. Those that are not functions have no fingerprint."""
    targets = [point.target for point in feature.patches]
    targets += [method.target for method in feature.methods]
    targets += source.vllm_imports(feature.modules)
    for owner, names in feature.attributes.items():
        targets += [f"{owner}.{name}" for name in names.split()]
    return sorted({*targets, *feature.assumes})


def _fingerprint(target: str) -> str:
    """Return a hash of a function's code, or an empty string for any other target."""
    function = source.definition(target)
    if not isinstance(function, source.Function):
        return ""
    return hashlib.sha256(" ".join(_words(function)).encode()).hexdigest()[:12]


def _words(node: ast.AST) -> Iterator[str]:
    """Serialize code without comments, docstrings or types. `ast.dump` differs by version."""
    match node:
        case ast.Expr(value=ast.Constant()):
            return
    yield f"({type(node).__name__}"
    for name, value in ast.iter_fields(node):
        if name in ("annotation", "returns"):
            continue
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, ast.AST):
                yield name
                yield from _words(item)
            elif item is not None:
                yield repr(item)
    yield ")"


def _recorded() -> dict[str, dict[str, str]]:
    by_version: dict[str, dict[str, str]] = json.loads(_FILE.read_bytes())
    return by_version


if __name__ == "__main__":
    known = _recorded() | {versions.installed(): of_installed_vllm()}
    kept = {version: known[version] for version in versions.TESTED if version in known}
    _FILE.write_text(json.dumps(kept, indent=1) + "\n")
