"""Compiles constraints for one tokenizer, as a server does."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from typing import Literal, TypedDict, TypeVar, Unpack

from pydantic import BaseModel, TypeAdapter

from vllm_structured_plugin.api.arguments import read_count, read_schema, read_tokens
from vllm_structured_plugin.api.grammar import Grammar
from vllm_structured_plugin.common.constraint import Kind
from vllm_structured_plugin.common.errors import OptionError
from vllm_structured_plugin.common.json_types import JsonObject
from vllm_structured_plugin.common.options import Options
from vllm_structured_plugin.common.request import JsonSettings, read_constraint
from vllm_structured_plugin.common.tokenizers import Tokenizer, read_vocabulary
from vllm_structured_plugin.serving.service import Service

_Value = TypeVar("_Value")


class RequestOptions(TypedDict, total=False):
    """docs/options.md describes each."""

    schema_reading: Literal["intended", "literal"]
    on_unsupported: Literal["refuse", "relax"]
    finish_within_budget: bool
    answer_share: float
    end_loops: bool
    max_whitespace: int
    strict_key_order: bool
    any_key_order: bool
    logprobs_before_mask: bool


class Compiler:
    """Compiles constraints for one tokenizer. Its grammars share a cache and their masks.

    >>> grammar = Compiler(tokenizer).compile(json={"type": "object"})
    >>> model.generate(**inputs, logits_processor=[grammar.logits_processor()])
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        vocab_size: int | None = None,
        stop_tokens: int | Iterable[int] | None = None,
        **options: object,
    ) -> None:
        """Read the vocabulary. Raises OptionError.

        `vocab_size` is the width of a bitmask, if the model has more logits than tokens.
        `stop_tokens` may end an output beside the tokenizer's own. `options` are the server's.
        """
        if not hasattr(tokenizer, "all_special_ids"):
            raise OptionError(
                f"Compiler takes a tokenizer of transformers, not {type(tokenizer).__name__}. "
                "Pass AutoTokenizer.from_pretrained(MODEL)."
            )
        if misplaced := [name for name in options if name in JsonSettings._fields]:
            raise OptionError(f"Pass {misplaced[0]} to compile(), not to Compiler().")
        parsed = Options.parse(options)
        if vocab_size is not None:
            vocab_size = read_count("vocab_size", vocab_size, minimum=1)
        # transformers keeps a tokenizer of mistral_common two levels down.
        instruct = getattr(getattr(tokenizer, "tokenizer", None), "instruct_tokenizer", None)
        vocabulary = read_vocabulary(tokenizer, vocab_size, instruct and instruct.tokenizer)
        given = [] if stop_tokens is None else read_tokens("stop_tokens", stop_tokens)
        self._stop_tokens = frozenset({vocabulary.eos, *given})
        if unknown := self._stop_tokens.difference(range(len(vocabulary.pieces))):
            raise OptionError(f"stop_tokens has {min(unknown)}, which the vocabulary does not.")
        self._vocabulary = vocabulary
        self._options = parsed
        self._services: dict[int, Service] = {}  # by process id

    def compile(
        self,
        *,
        json: JsonObject | bool | str | type[BaseModel] | TypeAdapter[_Value] | None = None,
        regex: str | None = None,
        choice: Sequence[str] | None = None,
        grammar: str | None = None,
        structural_tag: JsonObject | str | None = None,
        disable_any_whitespace: bool = False,
        disable_additional_properties: bool = False,
        whitespace_pattern: str | None = None,
        **options: Unpack[RequestOptions],
    ) -> Grammar:
        """Compile one constraint, with a request's options. Raises RefusalError or OptionError."""
        fields: dict[Kind, object] = {
            "json": read_schema("json", json),
            "regex": regex,
            "choice": choice,
            "grammar": grammar,
            "structural_tag": structural_tag,
        }
        given = [kind for kind, value in fields.items() if value is not None]
        if len(given) != 1:
            raise OptionError(f"compile() takes exactly one of {', '.join(fields)}.")
        Options.check_names(options)  # a server lets other plugins' names pass
        if any(
            flag not in (True, False)
            for flag in (disable_any_whitespace, disable_additional_properties)
        ):
            raise OptionError(
                "disable_any_whitespace and disable_additional_properties must be True or False."
            )

        service = self._service()
        parsed = service.options.for_request(options)
        settings = JsonSettings(
            disable_any_whitespace, disable_additional_properties, whitespace_pattern
        )
        constraint = read_constraint(given[0], fields[given[0]], parsed, settings)
        compiled = service.compiler.submit(constraint.dropping_repeats()).result()
        return Grammar(service, compiled, parsed, self._stop_tokens)

    def _service(self) -> Service:
        """A forked child needs a service of its own, since it has none of its parent's threads."""
        process = os.getpid()
        if process not in self._services:
            service = Service(self._vocabulary, self._options)
            service.preload_libraries()
            self._services.setdefault(process, service)  # another thread may have been first
        return self._services[process]
