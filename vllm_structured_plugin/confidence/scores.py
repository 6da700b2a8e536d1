"""Compares each token of a value with the alternatives that the model had there.

A token may hold syntax beside a part of the value, and one text can be split in many ways. So an
alternative is judged by its text, as far as that bears on the value.
"""

from __future__ import annotations

import math
import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from enum import Enum, auto
from itertools import accumulate
from typing import NamedTuple

from vllm_structured_plugin.common.json_types import Json
from vllm_structured_plugin.common.pointers import pointer_step
from vllm_structured_plugin.confidence import spans
from vllm_structured_plugin.confidence.replies import Candidate, Reply
from vllm_structured_plugin.confidence.spans import Form, Span

Path = tuple[str | int, ...]
# Whether a text may come at a position of the reply's text.
IsAllowed = Callable[[int, str], bool]

_UNFINISHED_CHARACTER = "\ufffd"
_MORE_OF_AN_INTEGER = re.compile(r"[0-9.]|[eE](?![a-zA-Z])")
_MORE_DIGITS = re.compile("[0-9]")
_MORE_OF_A_FRACTION = re.compile(r"0*[1-9]|[eE](?![a-zA-Z])")
_MORE_OF_A_WORD = re.compile(r"[-/\w]")
_STARTS_OF_AN_ESCAPE = ("\\", "\\u")
_ANOTHER_ITEM = re.compile(",")
_ANYTHING = re.compile("")
_END_OF_FREE_TEXT = re.compile(r"\n|</|[.!?](?:\s|$)")


class _Verdict(Enum):
    AGREES = auto()
    DIFFERS = auto()
    SILENT = auto()  # it differs in syntax, or ends too early to tell


class _Part(NamedTuple):
    """The text that is a value's own: all of a scalar, or one bracket of a container."""

    lead_start: int
    start: int
    end: int
    rival: re.Pattern[str] = _ANYTHING  # how other text must begin, to be about this value
    extension: re.Pattern[str] | None = None  # how it would go on, if no mark closes it


class Wanted(NamedTuple):
    text: str
    is_string: bool  # if not, it is as the model would have spelled it


class Overruling(NamedTuple):
    """The first token of a value at which the model's favourite was forbidden."""

    token_index: int  # of the first token of its character
    favourite: str
    lead: str  # the syntax between that token's start and the value's
    written: str  # the part of the value that lies before that token
    form: Form

    def wanted(self, continuation: str) -> Wanted:
        """Return the value, had the model written this text from that token on."""
        rest = continuation if self.written else _after_lead(self.lead, continuation)
        text = self.written + (rest or "")
        parsed = None if self.form == "text" else spans.parse(text)
        if parsed and parsed.form == "string" and (parsed.value or self.form == "string"):
            return Wanted(parsed.value, is_string=True)
        if parsed and text[parsed.end :].lstrip()[:1] in ("", ",", "]", "}"):
            text = text[: parsed.end]
        elif end := _END_OF_FREE_TEXT.search(text, len(self.written) + 1):
            text = text[: end.start()]
        return Wanted(text, is_string=self.form == "text")


class Score(NamedTuple):
    value: Json
    probability: float
    overruling: Overruling | None


class Scorer:
    def __init__(self, reply: Reply, is_allowed: IsAllowed | None = None) -> None:
        """Without `is_allowed`, a favourite that was not written is taken to be forbidden."""
        self._tokens = reply.tokens
        self._text = reply.text
        self._starts = [0, *accumulate(len(token.written.text) for token in reply.tokens)]
        self._is_allowed = is_allowed

    def scores(self, span: Span, path: Path = ()) -> dict[Path, Score]:
        """Score a value and all that it holds, in the order of the text."""
        probability = 1.0
        overruling = None
        for part in _parts(span, self._text, is_root=not path):
            indices = list(self._tokens_at(part))
            probability *= self._probability(indices, part)
            for index in indices:
                if overruling is None and (favourite := self._forbidden_favourite(index, part)):
                    overruling = self._overruling(index, favourite, span)
        within: dict[Path, Score] = {}
        for key, member in span.members:
            within |= self.scores(member, (*path, key))
            probability *= within[(*path, key)].probability
        return {path: Score(span.value, probability, overruling), **within}

    def _tokens_at(self, part: _Part) -> Iterator[int]:
        """Yield the tokens that have a say: of the lead, of the part, and perhaps the next one."""
        starts = self._starts
        first = bisect_left(starts, part.lead_start)
        if starts[first] > part.lead_start:
            first -= 1
        for index in range(first, len(self._tokens)):
            if starts[index] > part.end or (starts[index] == part.end and not part.extension):
                return
            yield index

    def _probability(self, indices: list[int], part: _Part) -> float:
        """Multiply the shares that agree, backwards, since a longer token may skip later ones."""
        from_token: dict[int, float] = {}  # the probability of the part's rest; 1 beyond it
        for index in reversed(indices):
            written, alternatives = self._tokens[index]
            position = self._starts[index]
            decided = listed = math.exp(written.logprob)
            agreeing = decided * from_token.get(index + 1, 1.0)
            for other in alternatives:
                mass = math.exp(other.logprob)
                verdict = self._verdict(other, written, position, part)
                listed += mass
                if verdict is not _Verdict.SILENT:
                    decided += mass
                if verdict is _Verdict.AGREES:
                    agreeing += mass * from_token.get(self._index_after(other, index, part), 1.0)
            # Where a token stands among syntax, the unlisted alternatives are syntax too.
            has_lead = bool(self._text[position : part.start].strip())
            if position < part.end and not has_lead and part.rival is _ANYTHING:
                decided += max(0.0, 1 - listed)
            from_token[index] = agreeing / decided if decided else 0.0
        return from_token[indices[0]] if indices else 1.0

    def _index_after(self, other: Candidate, index: int, part: _Part) -> int:
        """Return the first later token that an alternative which agrees has not covered."""
        position = self._starts[index]
        rest = self._rest(other, position, part)
        end = max(position, part.start) + len(rest) if rest else position
        if end > part.end or (end == part.end and not part.extension):
            return len(self._tokens)
        return max(bisect_right(self._starts, end) - 1, index + 1)

    def _forbidden_favourite(self, index: int, part: _Part) -> str | None:
        written, alternatives = self._tokens[index]
        position = self._starts[index]
        if not alternatives or alternatives[0].logprob <= written.logprob:
            return None
        if self._verdict(alternatives[0], written, position, part) is not _Verdict.DIFFERS:
            return None
        favourite = alternatives[0].text or _UNFINISHED_CHARACTER
        return None if self._is_allowed and self._is_allowed(position, favourite) else favourite

    def _rest(self, other: Candidate, position: int, part: _Part) -> str | None:
        """Return what an alternative has after the part's lead, or None if it departs from that."""
        text = other.text or _UNFINISHED_CHARACTER
        if position > part.start:
            return text
        return _after_lead(self._text[position : part.start], text)

    def _verdict(
        self, other: Candidate, written: Candidate, position: int, part: _Part
    ) -> _Verdict:
        # A part of a character has no text. It may begin the character that was written, but then
        # no mask forbids it, and the likelier of the two is chosen.
        if not other.text and not written.text and other.logprob <= written.logprob:
            return _Verdict.SILENT
        rest = self._rest(other, position, part)
        if rest is None:
            return _Verdict.SILENT
        start = max(position, part.start)
        remaining = self._text[start : min(part.end, start + len(rest) + 1)]  # enough to compare
        if rest.startswith(remaining):
            goes_on = part.extension and part.extension.match(rest, len(remaining))
            return _Verdict.DIFFERS if goes_on else _Verdict.AGREES
        if remaining.startswith(rest):
            is_shorter = len(_without_blanks(other.text)) < len(_without_blanks(written.text))
            return _Verdict.SILENT if is_shorter else _Verdict.AGREES
        if rest in _STARTS_OF_AN_ESCAPE and not remaining[0].isascii():
            return _Verdict.SILENT  # it may spell the same character
        return _Verdict.DIFFERS if part.rival.match(rest) else _Verdict.SILENT

    def _overruling(self, index: int, favourite: str, span: Span) -> Overruling:
        position = self._starts[index]
        first_index = bisect_left(self._starts, position)  # a character may lie in several tokens
        lead, written = self._text[position : span.start], self._text[span.start : position]
        return Overruling(first_index, favourite, lead, written, span.form)


def pointer(path: Path) -> str:
    return "".join(map(pointer_step, path))


def _parts(span: Span, text: str, *, is_root: bool) -> Iterator[_Part]:
    """That an answer is in JSON at all is forced, so its first character says nothing."""
    match span.form:
        case "string":
            yield _Part(span.lead_start, span.start + is_root, span.end)
        case "word":
            extension = _extension_of(span.value, is_root=is_root)
            yield _Part(span.lead_start, span.start, span.end, extension=extension)
        case "text" if span.start < span.end:
            yield _Part(span.lead_start, span.start, span.end, extension=_MORE_OF_A_WORD)
        case "object" | "array":
            if not is_root:
                yield _Part(span.lead_start, span.start, span.start + 1)
            if span.form == "array" and span.is_whole:
                yield _closing_bracket(span, text)


def _extension_of(word: Json, *, is_root: bool) -> re.Pattern[str] | None:
    if isinstance(word, bool | None):
        return None
    if isinstance(word, float):
        return _MORE_OF_A_FRACTION
    # After a number that stands alone, a point more often ends the sentence.
    return _MORE_DIGITS if is_root else _MORE_OF_AN_INTEGER


def _closing_bracket(array: Span, text: str) -> _Part:
    """The mask may close an array for which the model had another item."""
    bracket = array.end - 1
    if not array.members:
        return _Part(array.start, bracket, array.end)
    return _Part(spans.before_blanks(text, bracket), bracket, array.end, _ANOTHER_ITEM)


def _after_lead(lead: str, text: str) -> str | None:
    """Return what the text has after this syntax, however spaced, or None if it departs from it."""
    rest = text.lstrip()
    for character in _without_blanks(lead):
        if rest and rest[0] != character:
            return None
        rest = rest[1:].lstrip()
    return rest


def _without_blanks(text: str) -> str:
    return "".join(text.split())
