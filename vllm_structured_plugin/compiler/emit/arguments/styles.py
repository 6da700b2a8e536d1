"""Choose the emitter for each value of a `json_schema` format's "style"."""

from __future__ import annotations

from vllm_structured_plugin.common.constraint import JsonStyle
from vllm_structured_plugin.compiler.emit import json_value
from vllm_structured_plugin.compiler.emit.arguments import gemma_arguments, xml_styles, xml_trees
from vllm_structured_plugin.compiler.emit.arguments.xml_arguments import Elements
from vllm_structured_plugin.compiler.emit.json_value import Written
from vllm_structured_plugin.compiler.schema.plan.forms import Plan

_TREES = {"cohere_xml": xml_trees.Cohere, "minimax_m3_xml": xml_trees.MiniMax}

NAMES = ("json", "gemma", *_TREES, *xml_styles.STYLES)


def for_plan(plan: Plan, style: JsonStyle, name: str) -> Written:
    if name == "json":
        return json_value.Writer(plan, style).write()
    if name == "gemma":
        return gemma_arguments.for_plan(plan, style)
    if name in _TREES:
        return _TREES[name](plan, style).write(name)
    return Elements(plan, style, xml_styles.STYLES[name]).write(name)
