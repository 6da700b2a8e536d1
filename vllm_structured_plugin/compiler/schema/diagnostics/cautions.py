"""Find *cautions*: things that are enforced as written, but are rarely what the author wanted."""

from __future__ import annotations

import re
from collections.abc import Iterable

from vllm_structured_plugin.common.errors import Problem
from vllm_structured_plugin.compiler.schema.diagnostics.blame import Origin
from vllm_structured_plugin.compiler.schema.plan.forms import Form
from vllm_structured_plugin.compiler.schema.read.document import Document
from vllm_structured_plugin.compiler.schema.terms import String, TextTest

# After any flags and opening brackets: ^, \A, or a .* that shows that the author knows.
_ANCHORED = re.compile(r"(?:\(\?[a-zA-Z]+\)|\((?:\?:)?)*(?:\^|\\A|\.[*+])")
_UNANCHORED = (
    "has no ^, so it may match anywhere, and the string cannot end until it has. "
    "If it describes the whole string, put it between ^ and $."
)
_OVERLAPPING = (
    "has branches that overlap, and a value that fits two cannot be written. "
    'Use "anyOf", or give each branch a required property of its own.'
)


def find(
    document: Document, forms: Iterable[Form], overlaps: Iterable[Origin]
) -> tuple[Problem, ...]:
    reasons = dict.fromkeys(overlaps, _OVERLAPPING)
    for form in forms:
        if isinstance(form, String) and form.origin and _is_unanchored(form):
            reasons[Origin(form.origin.node, "pattern")] = _UNANCHORED
    found = (
        Problem("caution", reason, document.pointers.to(origin.node), origin.keyword)
        for origin, reason in reasons.items()
    )
    return tuple(sorted(found, key=str))


def _is_unanchored(shape: String) -> bool:
    patterns = [
        test.argument
        for test in shape.tests
        if isinstance(test, TextTest) and test.kind == "pattern" and test.wanted
    ]
    return bool(patterns) and not any(map(_ANCHORED.match, patterns))
