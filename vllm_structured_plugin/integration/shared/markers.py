"""Supplies the texts that open and close reasoning, where vLLM's parsers do not name them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from vllm_structured_plugin.common.errors import refusal
from vllm_structured_plugin.common.vocabulary import Vocabulary

if TYPE_CHECKING:
    from vllm.parser.engine.parser_engine import ReasoningEnd
    from vllm.reasoning import ReasoningParser
    from vllm.tokenizers import TokenizerLike


class MarkerTokens(NamedTuple):
    forced: list[int]  # what the output must begin with
    first: list[int]  # for a model that may skip reasoning: the first tokens that do not skip it
    closer: list[int]
    false_end: list[int]

    def shortest_reasoning(self) -> int:
        """Return the fewest tokens that reasoning can take. Raise RefusalError if it cannot end."""
        if not self.closer:
            reason = '"finish_within_budget" cannot end this model\'s reasoning. Set it to false.'
            raise refusal("unsupported", reason)
        opener_tokens = 1 if self.first else len(self.forced)
        return opener_tokens + len(self.closer)


class Markers(NamedTuple):
    opener: str | None = None
    closer: str | None = None  # what is written to end reasoning
    ends: tuple[str, ...] = ()  # the answer follows each, though the parser does not report it
    false_end: str | None = None  # after it, the parser would give the reasoning as the answer
    needs_opener: bool = False  # without it, the parser gives the client the text as content
    only_if_asked: bool = False  # the model reasons if the prompt quotes the opener
    may_skip: bool = False  # an output that does not begin with a marker is the answer

    def is_open(self, text: bytes) -> bool:
        """Return whether the latest marker in the text is an opener."""
        if not (self.opener and self.closer):
            return True
        return text.rfind(self.opener.encode()) > text.rfind(self.closer.encode())

    def in_tokens(self, tokenizer: TokenizerLike, vocabulary: Vocabulary) -> MarkerTokens:
        opener = encode(self.opener, tokenizer, vocabulary)
        closer = encode(self.closer, tokenizer, vocabulary)
        # Granite's parser sees no reasoning without its opener.
        forced = opener if self.only_if_asked else []
        can_skip = self.may_skip and len(opener) == len(closer) == 1
        first = opener + closer if can_skip else []
        return MarkerTokens(forced, first, closer, encode(self.false_end, tokenizer, vocabulary))


_NEEDS_OPENER = Markers(needs_opener=True)
_MAY_SKIP = Markers(needs_opener=True, may_skip=True)
_MUSE_ANSWER = "to=user<|message|>"

# Each key is the name of a parser's class, or of a base class.
_BY_CLASS = {
    # It only splits finished text: its `is_reasoning_end` is not implemented.
    "GraniteReasoningParser": Markers(
        opener="Here is my thought process:",
        closer="\n\nHere is my response:",
        ends=("Here is my response:", "Here's my response:"),
        only_if_asked=True,
    ),
    # For these two, reasoning ends at a tool call, and not at a message to the user.
    "MuseReasoningParser": Markers(closer=f" {_MUSE_ANSWER}", ends=(_MUSE_ANSWER,)),
    "MuseEngineReasoningParser": Markers(
        closer=f" {_MUSE_ANSWER}", ends=(_MUSE_ANSWER, "to=commentary<|message|>")
    ),
    "HunyuanA13BReasoningParser": Markers(
        opener="<think>\n",
        closer="\n</think>\n<answer>\n",
        ends=("</think>\n<answer>\n",),
        needs_opener=True,
    ),
    # The marker that it names closes a block. Reasoning ends when a text block opens.
    "InklingParserReasoningAdapter": Markers(
        closer="<|end_message|><|message_model|><|content_text|>", needs_opener=True
    ),
    "KimiK3ReasoningParser": Markers(false_end="<|close|>response"),
    "MiniMaxM2AppendThinkReasoningParser": Markers(closer="</think>"),
    "BaseCohereCommandReasoningParser": _NEEDS_OPENER,
    "Gemma4ParserReasoningAdapter": _MAY_SKIP,
    "MiniMaxM3ReasoningParser": _MAY_SKIP,
    "MistralParserReasoningAdapter": _MAY_SKIP,
    "ResponseTemplateReasoningParser": _NEEDS_OPENER,
}


def markers_of(parser: ReasoningParser) -> Markers:
    names = (base.__name__ for base in type(parser).__mro__)
    known = next((_BY_CLASS[name] for name in names if name in _BY_CLASS), Markers())
    return known._replace(
        opener=known.opener or parser.reasoning_start_str,
        closer=known.closer or parser.reasoning_end_str,
    )


def at_start(
    parser: ReasoningParser, prompt: Sequence[int], vocabulary: Vocabulary, *, is_reasoning: bool
) -> Markers | None:
    """Return the parser's markers if the output starts in reasoning, and otherwise None.

    `is_reasoning` is what vLLM's parser says, which the markers may overrule.
    """
    markers = markers_of(parser)
    if markers.only_if_asked and markers.opener:
        is_reasoning = markers.opener.encode() in text_of(prompt, vocabulary)
    if markers.ends and EndsByText(parser, markers.ends, vocabulary).is_at_end(prompt):
        is_reasoning = False
    if not is_reasoning:
        return None
    if markers.may_skip and markers.is_open(text_of(prompt, vocabulary)):
        return markers._replace(may_skip=False)
    return markers


def encode(marker: str | None, tokenizer: TokenizerLike, vocabulary: Vocabulary) -> list[int]:
    """Encode a marker. Mistral's and Ergo's tokenizers would take a control token for text."""
    return list(_encode(marker, tokenizer, vocabulary)) if marker else []


@lru_cache(maxsize=64)
def _encode(marker: str, tokenizer: TokenizerLike, vocabulary: Vocabulary) -> tuple[int, ...]:
    tokens = tokenizer.encode(marker, add_special_tokens=False)
    named = {name: token for name, token in vocabulary.special_names.items() if name in marker}
    if not named or not vocabulary.special.isdisjoint(tokens):
        return tuple(tokens)
    names = "|".join(map(re.escape, sorted(named, key=len, reverse=True)))
    tokens = []
    for part in filter(None, re.split(f"({names})", marker)):
        if part in named:
            tokens.append(named[part])
        else:
            tokens += tokenizer.encode(part, add_special_tokens=False)
    return tuple(tokens)


def text_of(tokens: Iterable[int], vocabulary: Vocabulary) -> bytes:
    """Return the bytes that the tokens spell. A prompt's placeholders spell nothing."""
    pieces = vocabulary.pieces
    return b"".join(pieces[token] for token in tokens if 0 <= token < len(pieces))


class EndsByText:
    """This wraps a parser in the engine, and adds the ends of reasoning that it misses."""

    def __init__(
        self, parser: ReasoningParser, ends: tuple[str, ...], vocabulary: Vocabulary
    ) -> None:
        self.implicit_reasoning_end_token_ids = parser.implicit_reasoning_end_token_ids
        self._parser = parser
        self._ends = tuple(end.encode() for end in ends)
        self._vocabulary = vocabulary
        self._window = max(map(len, self._ends))  # in tokens, as each spells a byte or more
        self._overshooting = _overshooting(self._ends, vocabulary)

    def find_reasoning_end(self, token_ids: Sequence[int]) -> ReasoningEnd | None:
        return None  # it takes the tokens before these to tell

    def is_reasoning_end(self, input_ids: Sequence[int]) -> bool:
        return self.is_at_end(input_ids) or self._parser.is_reasoning_end(input_ids)

    def is_reasoning_end_streaming(
        self, input_ids: Sequence[int], delta_ids: Iterable[int]
    ) -> bool:
        if self.is_at_end(input_ids):
            return True
        return self._parser.is_reasoning_end_streaming(input_ids, delta_ids)

    def is_at_end(self, tokens: Sequence[int]) -> bool:
        return self._tail(tokens).endswith(self._ends)

    def overshooting(self, tokens: Sequence[int], drafts: Sequence[int]) -> list[int]:
        """Return the next tokens that would end reasoning and run on into the answer, unchecked."""
        tail = self._tail(tokens) + text_of(drafts, self._vocabulary)
        return [
            token
            for head, overshooting in self._overshooting.items()
            if tail.endswith(head)
            for token in overshooting
        ]

    def _tail(self, tokens: Sequence[int]) -> bytes:
        return text_of(tokens[-self._window :], self._vocabulary)


@lru_cache(maxsize=8)
def _overshooting(ends: tuple[bytes, ...], vocabulary: Vocabulary) -> dict[bytes, list[int]]:
    """Map each prefix of an end marker to the tokens that spell the rest of it and more."""
    splits = [(end[:cut], end[cut:]) for end in ends for cut in range(len(end))]
    rests = tuple(rest for _, rest in splits)
    found: dict[bytes, list[int]] = {}
    for token, piece in enumerate(vocabulary.pieces):
        if not piece.startswith(rests):
            continue
        for head, rest in splits:
            if piece.startswith(rest) and piece != rest:
                found.setdefault(head, []).append(token)
    return found
