"""Lists what our own modules import from vLLM. It is read from their source, so no list is kept."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from functools import cache

from vllm_structured_plugin.integration.compat import source

INTEGRATION = "vllm_structured_plugin.integration"


def from_vllm(modules: Iterable[str]) -> list[str]:
    """Return the targets that these modules import, themselves or through others of ours."""
    return sorted(
        target
        for target in {target for module in loaded_with(modules) for target in _imports(module)}
        if is_vllms(target.partition(":")[0])
    )


def loaded_with(modules: Iterable[str]) -> set[str]:
    """Return these modules, and the others in `integration/` that importing them loads."""
    found: set[str] = set()
    waiting = list(modules)
    while waiting:
        module = waiting.pop()
        if module in found or not module.startswith(INTEGRATION) or not source.file_of(module):
            continue
        found.add(module)
        waiting.append(module.rpartition(".")[0])
        for target in _imports(module):
            # `from a import b` loads `a`, and `a.b` too if that is a module.
            waiting += [target.partition(":")[0], target.replace(":", ".")]
    return found


def is_vllms(module: str) -> bool:
    return module.partition(".")[0] == "vllm"


@cache
def _imports(module: str) -> tuple[str, ...]:
    """Only those at the top count. Another feature's module is imported within a function."""
    return tuple(_targets(source.tree_of(module)))


def _targets(tree: ast.Module) -> Iterator[str]:
    for statement in tree.body:
        if isinstance(statement, ast.ImportFrom):
            yield from (f"{statement.module}:{alias.name}" for alias in statement.names)
