"""Write the code for whole tokens, which a constraint names by their texts or their ids."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import TypeAlias

from vllm_structured_plugin.common.errors import excerpt, refusal
from vllm_structured_plugin.common.meter import spend
from vllm_structured_plugin.common.vocabulary import Vocabulary
from vllm_structured_plugin.compiler.emit import free_text
from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.program.assembler import Assembler, Range
from vllm_structured_plugin.program.instructions import Address

Name: TypeAlias = str | int  # a token's text or its id

_BRACKETED = re.compile(rb"[]<[].")


class TokenWriter:
    """With a stand-in for the vocabulary, it writes each token as text, such as `<[7]>`."""

    def __init__(self, asm: Assembler, vocabulary: Vocabulary) -> None:
        self._asm = asm
        self._vocabulary = vocabulary

    def resolve(self, name: Name) -> Name:
        """Return the one name by which the token is known. Raises RefusalError if there is none."""
        return name if self._vocabulary.is_stand_in else self._id_of(name)

    def markers(self, names: Iterable[Name]) -> list[bytes]:
        """Return the texts of those tokens that a tokenizer puts in whole, such as `</think>`."""
        return [self._text_of(name) for name in names if self.is_marker(name)]

    def is_marker(self, name: Name) -> bool:
        vocabulary = self._vocabulary
        token = self.resolve(name)
        return vocabulary.is_stand_in or token in vocabulary.special or token in vocabulary.added

    def any_of(self, listed: Iterable[Name | range], then: Address) -> Address:
        asm = self._asm
        if then == asm.fail:
            return then
        if self._vocabulary.is_stand_in:
            return asm.one_of(op.MARKUP, map(self._text_of, listed), then)
        spans = dict.fromkeys(map(self._span_of, listed))
        named = [asm.token(span[0], then) for span in spans if len(span) == 1]
        wide = [span for span in spans if len(span) > 1]
        return self._not_empty([*named, *self._ranges(wide, then)])

    def all_but(self, listed: Iterable[Name | range], then: Address) -> Address:
        if self._vocabulary.is_stand_in:
            return self._asm.repeat(self._any_byte, min_count=1, max_count=None, then=then)
        gaps = []
        first = 0
        for span in sorted(map(self._span_of, listed), key=lambda span: span.start):
            gaps.append(range(first, span.start))
            first = max(first, span.stop)
        gaps.append(range(first, len(self._vocabulary.pieces)))
        return self._not_empty(list(self._ranges(gaps, then)))

    def markup(self, targets: Mapping[bytes, Address]) -> Address:
        """Write the texts as a trie, in which each marker is read as its one token.

        A parser that reads a stream knows a marker by its id, and takes any other spelling as text.
        """
        pattern = self._vocabulary.index(_marker_pattern)
        plain: dict[bytes, Address] = {}
        rests: dict[tuple[bytes, bytes], dict[bytes, Address]] = {}  # by what comes up to a marker
        for text, then in targets.items():
            if found := pattern.search(text):
                rests.setdefault((text[: found.start()], found[0]), {})[text[found.end() :]] = then
            else:
                plain[text] = then
        for (before, marker), after in rests.items():
            token = self._vocabulary.index(_ids_by_text)[marker]
            onward = self.any_of([token], self.markup(after))
            plain[before] = self._asm.fork((plain.get(before, self._asm.fail), onward))
        return self._asm.trie(op.MARKUP, plain)

    def free_text(
        self,
        role: int,
        triggers: Mapping[bytes, Address],
        excludes: Collection[bytes],
        excluded_tokens: Collection[Name],
        then: Address,
    ) -> Address:
        """Write free text that also lacks those of the tokens that are markers.

        A marker is kept out by its text. But where it is a special token, the same text is
        something else in ordinary tokens, such as a quotation, and stays allowed.
        """
        asm = self._asm
        special = self._vocabulary.special.intersection(map(self.resolve, excluded_tokens))
        # A quotation starts the search for patterns anew, which could hide one of them.
        quotable = [] if triggers or excludes else self.markers(sorted(special))
        excludes = [*excludes, *self.markers(excluded_tokens)]
        if not quotable:
            return free_text.write(asm, role, triggers, excludes, then)
        text = asm.label()
        then = asm.fork((then, asm.trie(op.VALUE, dict.fromkeys(quotable, text))))
        return asm.bind(text, free_text.write(asm, role, triggers, excludes, then))

    def _any_byte(self, then: Address) -> Address:
        return self._asm.read(op.VALUE, [Range(0, 255, then)])

    def _ranges(self, spans: list[range], then: Address) -> Iterator[Address]:
        """Leave out a range of which no token can be read, since it would be a dead end."""
        vocabulary = self._vocabulary
        for span in spans:
            if any(vocabulary.pieces[token] and token != vocabulary.eos for token in span):
                yield self._asm.token_range(span, then)

    def _not_empty(self, options: list[Address]) -> Address:
        if not options:
            raise refusal("unsatisfiable", "has a set of tokens with none of this model's in it.")
        return self._asm.fork(options)

    def _text_of(self, name: Name | range) -> bytes:
        if isinstance(name, range):
            return f"<[{name.start}-{name.stop - 1}]>".encode()
        if isinstance(name, str):
            return name.encode()
        if self._vocabulary.is_stand_in:
            return f"<[{name}]>".encode()
        return self._vocabulary.pieces[self._id_of(name)]

    def _span_of(self, name: Name | range) -> range:
        spend(1)
        if isinstance(name, range) and len(name) > 1:
            self._check_id(name[-1])
            return name
        token = self._id_of(name[0] if isinstance(name, range) else name)
        return range(token, token + 1)

    def _id_of(self, name: Name) -> int:
        if isinstance(name, int):
            self._check_id(name)
            token = name if self._vocabulary.pieces[name] else None
        else:
            token = self._vocabulary.index(_ids_by_text).get(name.encode())
        if token is None:
            shown = name if isinstance(name, int) else f'"{excerpt(name)}"'
            raise refusal("invalid", f"names the token {shown}, which this model does not have.")
        return token

    def _check_id(self, token: int) -> None:
        last = len(self._vocabulary.pieces) - 1
        if not 0 <= token <= last:
            shown = excerpt(str(token))
            raise refusal("invalid", f"names the token {shown}, but this model's are 0 to {last}.")


def _ids_by_text(vocabulary: Vocabulary) -> dict[bytes, int]:
    """Of tokens that spell the same, a marker wins, and else the last: the first is a fallback."""
    pieces = vocabulary.pieces
    in_order = [*range(len(pieces)), *vocabulary.added, *vocabulary.special]
    return {pieces[token]: token for token in in_order if pieces[token]}


def _marker_pattern(vocabulary: Vocabulary) -> re.Pattern[bytes]:
    """Find the markers in brackets. Some tokenizers also add words, or runs of white space."""
    tokens = () if vocabulary.is_stand_in else vocabulary.special | vocabulary.added
    pieces = (vocabulary.pieces[token] for token in tokens)
    markers = sorted(filter(_BRACKETED.match, pieces), key=len, reverse=True)
    return re.compile(b"|".join(map(re.escape, markers)) or b"(?!)")
