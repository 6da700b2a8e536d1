"""The JSON Pointers to the parts of a document, for refusals to name."""

from __future__ import annotations

from typing import NamedTuple

from vllm_structured_plugin.common.json_types import Json

# A longer pointer loses its middle. Or else 1,000 mistakes under a long key would each copy it.
_LONGEST = 1000


class _Step(NamedTuple):
    parent: int
    key: str | int


class Pointers:
    """A node is the id() of an object or a list of the document."""

    def __init__(self, root: Json) -> None:
        self._steps: dict[int, _Step] = {}
        self._known = {id(root): ""}
        stack = [root] if isinstance(root, dict | list) else []
        while stack:
            parent = stack.pop()
            for key, child in parent.items() if isinstance(parent, dict) else enumerate(parent):
                if isinstance(child, (dict, list)):
                    self._steps[id(child)] = _Step(id(parent), key)
                    stack.append(child)

    def to(self, node: int) -> str:
        """A node of another document has the pointer of the root."""
        if node not in self._steps:
            return ""
        if node not in self._known:
            parent, key = self._steps[node]
            escaped = str(key).replace("~", "~0").replace("/", "~1")
            pointer = f"{self.to(parent)}/{escaped}"
            if len(pointer) > _LONGEST:
                pointer = f"{pointer[: _LONGEST // 2]}…{pointer[-_LONGEST // 2 :]}"
            self._known[node] = pointer
        return self._known[node]

    def is_property(self, node: int) -> bool:
        """Whether the node is the schema of a property."""
        # A property may itself be named "properties", so those steps count in pairs.
        count = 0
        step = self._steps.get(node)
        while step and (step := self._steps.get(step.parent)) and step.key == "properties":
            count += 1
        return count % 2 == 1
