"""Loads a grammar library into this process."""

from __future__ import annotations

from vllm_structured_plugin.common.constraint import LibraryName
from vllm_structured_plugin.common.vocabulary import Vocabulary
from vllm_structured_plugin.libraries.interface import Library


def load_library(name: LibraryName, vocabulary: Vocabulary) -> Library:
    """Import the library and index the vocabulary for it, which takes seconds."""
    match name:
        case "llguidance":
            from vllm_structured_plugin.libraries.llguidance_library import Llguidance

            return Llguidance(vocabulary)
        case "xgrammar":
            from vllm_structured_plugin.libraries.xgrammar_library import Xgrammar

            return Xgrammar(vocabulary)
