"""Choose the emitter for each value of a `json_schema` format's "style"."""

from __future__ import annotations

from vllm_structured_plugin.common.constraint import JsonStyle
from vllm_structured_plugin.compiler.emit import json_value
from vllm_structured_plugin.compiler.emit.arguments import (
    gemma_arguments,
    python_arguments,
    xml_styles,
    xml_trees,
)
from vllm_structured_plugin.compiler.emit.arguments.xml_arguments import Elements
from vllm_structured_plugin.compiler.emit.json_value import Written
from vllm_structured_plugin.compiler.schema.plan.forms import Plan

_TREES = {"cohere_xml": xml_trees.Cohere, "minimax_m3_xml": xml_trees.MiniMax}

_WHOLE_VALUES = ("json", *gemma_arguments.STYLES, *python_arguments.STYLES)


def is_known(name: str) -> bool:
    return name in _WHOLE_VALUES or name in _TREES or xml_styles.named(name) is not None


def tells_types(name: str) -> bool:
    """Return whether a call shows by itself which of its values are strings."""
    if flat := xml_styles.named(name):
        return flat.tells_type
    return name != "minimax_m3_xml"


def for_plan(plan: Plan, style: JsonStyle, name: str) -> Written:
    if flat := xml_styles.named(name):
        return Elements(plan, style, flat).write(name)
    if name in _TREES:
        return _TREES[name](plan, style).write(name)
    if name in gemma_arguments.STYLES:
        return gemma_arguments.for_plan(plan, style, name)
    if name in python_arguments.STYLES:
        return python_arguments.for_plan(plan, style, name)
    return json_value.Writer(plan, style).write()
