"""Read the text of an entry, so that equal values are known however they are spelled.

A text is split into *lexemes*, which are the same in every notation: `"é"`, `"\\u00e9"` and Gemma's
`<|"|>é<|"|>` all give one, and so do `1`, `1.0` and `10e-1`. An entry's *value* is its lexemes,
with each object's members sorted.

A program has checked the syntax already. No text raises an error here.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Iterator
from decimal import Decimal
from functools import partial
from itertools import chain, zip_longest
from operator import itemgetter
from typing import TypeAlias

# The notations, as the A of a BEGIN_ENTRY.
JSON = 0
BARE_KEY = 1  # a key with no quotes or escapes
GEMMA = 2
COHERE = 3  # an element, from its attributes on
MINIMAX = 4  # an element, from its contents on
MINIMAX_TEXT = 5  # the same if no number in it has two spellings, so that "1.10" is not "1.1"
PYTHON = 6
FUNCTION_GEMMA = 7  # Gemma's, with another quote

# How much is known of a lexeme. Only the last of a text may be less than whole.
WHOLE = 0
GROWING = 1  # the start of a string, to which any byte but one of `SPECIAL` is added as it is
UNSETTLED = 2  # the start of a lexeme, and no more can be said

# This is a plain tuple, since one is made for most tokens of a map.
Lexeme: TypeAlias = tuple[bytes, int]

# Where the next lexeme stands: the depth; the index in a list, the key in an object, or None if
# that is still to come; and the same for what is around that. None outside all of them.
Position: TypeAlias = "tuple[int, int | bytes | None, Position] | None"
# A lexeme within a list or an object, after its depth and its index or key.
Label: TypeAlias = tuple[int, int | bytes | None, bytes]

STRING = b'"'  # and then its characters, in UTF-8
SPECIAL = {  # in each notation, the bytes that may end a string or begin an escape
    JSON: frozenset(b'"\\'),
    BARE_KEY: frozenset(b'"<>:= \t\n\r'),
    GEMMA: frozenset(b"<"),
    COHERE: frozenset(b"<"),
    MINIMAX: frozenset(b"]"),
    MINIMAX_TEXT: frozenset(b"]"),
    PYTHON: frozenset(b"\"'\\"),
    FUNCTION_GEMMA: frozenset(b"<"),
}

_NUMBER = b"#"  # and then its significant digits, its exponent and its sign
ZERO = _NUMBER  # also a number that is not whole yet, if its digits tell nothing
_OPEN_LIST = b"["
_OPEN_OBJECT = b"{"
_CLOSE = b"]"
_PUNCTUATION = {b"[": _OPEN_LIST, b"{": _OPEN_OBJECT, b"]": _CLOSE, b"}": _CLOSE}
_NOT_UTF8 = b"\xff"  # after `true`, `false` and `null`, so that no string equals them
_ENDING = b"\n,"  # after which no lexeme can go on
_GEMMA_QUOTE = b'<|"|>'
_FUNCTION_GEMMA_QUOTE = b"<escape>"
_JSON_WORDS = {b"T": b"true", b"F": b"false", b"N": b"null"}  # by the first letter of Python's
_MINIMAX_MARKER = b"]<]minimax[>["
_UNKNOWN: Lexeme = (b"", UNSETTLED)
# Beyond these, one more token could round a fraction onto a double with other digits.
_SAFE_DIGITS = 9

_NUMERAL = re.compile(rb"-?[0-9]+(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_NUMERAL_START = re.compile(rb"\s*(?:-|-?[0-9][0-9.eE+-]*\s*)?")
_PLAIN_STRING = re.compile(rb'\s*+("[^"\\]*+)"')
_JSON = re.compile(
    rb"""[\s,:]*+
    (?: "(?P<string>(?:[^"\\]++
          | \\[^u]
          | \\u[dD][89abAB]..\\u....
          | \\u(?![dD][89abAB])[0-9a-fA-F]{4})*+)(?P<end>"?)
      | (?P<bare>[][{}]|[^][{}\s,:"]+))""",
    re.VERBOSE,
)
_PYTHON = re.compile(
    rb"""[\s,:]*+
    (?: (?P<quote>["'])
        (?P<string>(?:(?!(?P=quote))[^\\] | \\[^u] | \\u[0-9a-fA-F]{4})*+)(?P<end>(?P=quote)?)
      | (?P<bare>[][{}]|[^][{}\s,:"']+))""",
    re.VERBOSE,
)
_NOT_AS_IN_JSON = re.compile(rb"""\\.|["\n\t]""")  # with every escape, so that none is split
_AS_IN_JSON = {b"\\'": b"'", b'"': b'\\"', b"\n": b"\\n", b"\t": b"\\t"}
_UP_TO_A_COMMA = {
    JSON: re.compile(rb'(?:(?:"(?:[^"\\]++|\\.)*+"|[^",]++)*+,)*+'),
    GEMMA: re.compile(rb'(?:(?:<\|"\|>.*?<\|"\|>|[^<,]++)*+,)*+', re.DOTALL),
}
_GEMMA = {
    quote: re.compile(
        rb"""[\s,]*+
        (?: QUOTE(?P<string>.*?)(?:(?P<end>QUOTE)|\Z)
          | (?P<key>[^][{},:<]++):
          | (?P<bare>[][{}]|[^][{},:]+))""".replace(b"QUOTE", re.escape(quote)),
        re.VERBOSE | re.DOTALL,
    )
    for quote in (_GEMMA_QUOTE, _FUNCTION_GEMMA_QUOTE)
}
_COHERE = re.compile(
    rb"""\s*+
    (?: (?:<cofl:value\ )?(?:name="(?P<key>[^"]*)"\ )?type="
        (?: (?P<opens>list|dict)">
          | (?P<type>raw|json)">(?P<text>.*?)(?:(?P<end></cofl:value>)|\Z))
      | </cofl:value>)""",
    re.VERBOSE | re.DOTALL,
)
_MINIMAX = re.compile(rb"(.*?)\]<\]minimax\[>\[<(/?)([^>]*)>", re.DOTALL)


def lexemes(notation: int, text: bytes) -> Iterator[Lexeme]:
    """Split the text of an entry that may go on."""
    return _SPLITTERS[notation](text)


def whole_lexemes(notation: int, text: bytes) -> list[bytes]:
    """Split the text of an entry that has ended."""
    if notation == JSON and (plain := _PLAIN_STRING.fullmatch(text)):
        return [plain[1]]  # as most are
    if notation != BARE_KEY:
        text += _ENDING
    return [spelling for spelling, _ in _SPLITTERS[notation](text) if spelling]


def last_break(notation: int, text: bytes, start: int) -> int:
    """Return the last offset from `start` on at which a cut leaves the lexemes unchanged."""
    found = notation in _UP_TO_A_COMMA and _UP_TO_A_COMMA[notation].match(text, start)
    return found.end() if found else start


def label_of(spelling: bytes, position: Position) -> tuple[Label | None, Position]:
    """Return a whole lexeme's label and the next position. Equal values have equal labels."""
    label = None
    depth = 0
    if position is not None:
        depth, slot, outer = position
        if spelling == _CLOSE:
            return None, outer
        label = depth, slot, spelling
        if slot is None:
            return label, (depth, spelling, outer)
        position = depth, slot + 1 if isinstance(slot, int) else None, outer
    if spelling in (_OPEN_LIST, _OPEN_OBJECT):
        position = depth + 1, 0 if spelling == _OPEN_LIST else None, position
    return label, position


def value_of(spellings: list[bytes]) -> bytes:
    """Join an entry's lexemes, without recursion, since a model may nest values without end."""
    if len(spellings) == 1:
        return spellings[0]
    stack: list[list[bytes]] = [[_OPEN_LIST]]  # each has its opening bracket, and then its parts
    for spelling in spellings:
        if spelling in (_OPEN_LIST, _OPEN_OBJECT):
            stack.append([spelling])
        elif spelling != _CLOSE:
            stack[-1].append(spelling)
        elif len(stack) > 1:
            closed = stack.pop()
            stack[-1].append(_joined(closed))
    return b"".join(map(_joined, stack))


def _joined(container: list[bytes]) -> bytes:
    bracket, *parts = container
    if bracket == _OPEN_OBJECT:
        members = zip_longest(parts[::2], parts[1::2], fillvalue=b"")
        # Sort by the key alone: MiniMax writes a list as members that are all named "item".
        in_order = sorted(members, key=itemgetter(0))
        parts = list(chain.from_iterable(in_order))
    return bracket + b"".join(b"%d:%s" % (len(part), part) for part in parts)


def _json(text: bytes) -> Iterator[Lexeme]:
    for found in _JSON.finditer(text):
        string, end, bare = found.groups()
        is_last = found.end() == len(text)
        if bare:
            yield _bare(bare, may_go_on=is_last)
        elif end:
            yield STRING + _unescaped(string), WHOLE
        else:  # the rest, if there is any, is the start of an escape
            yield STRING + _unescaped(string), GROWING if is_last else UNSETTLED
            return


def _unescaped(string: bytes) -> bytes:
    """Decode JSON escapes. The bytes of an incomplete character come through as they are."""
    if b"\\" not in string:
        return string
    try:
        text: str = json.loads(f'"{string.decode(errors="surrogateescape")}"')
        return text.encode(errors="surrogateescape")
    except ValueError:
        return string


def _python(text: bytes) -> Iterator[Lexeme]:
    for found in _PYTHON.finditer(text):
        _, string, end, bare = found.groups()
        is_last = found.end() == len(text)
        if bare:
            yield _bare(_JSON_WORDS.get(bare[:1], bare)[: len(bare)], may_go_on=is_last)
            continue
        in_json = _NOT_AS_IN_JSON.sub(lambda part: _AS_IN_JSON.get(part[0], part[0]), string)
        if not end:
            yield STRING + _unescaped(in_json), GROWING if is_last else UNSETTLED
            return
        yield STRING + _unescaped(in_json), WHOLE


def _bare_key(text: bytes) -> Iterator[Lexeme]:
    yield STRING + text, GROWING


def _gemma(text: bytes, quote: bytes = _GEMMA_QUOTE) -> Iterator[Lexeme]:
    for found in _GEMMA[quote].finditer(text):
        string, end, key, bare = found.groups()
        if key:
            yield STRING + key.strip(), WHOLE
        elif string is not None:
            yield (STRING + string, WHOLE) if end else _open_string(string, quote)
        elif quote.startswith(bare):
            return
        elif found.end() < len(text) or bare in _PUNCTUATION or _NUMERAL_START.fullmatch(bare):
            yield _bare(bare.strip(), may_go_on=found.end() == len(text))
        else:  # a key, or a word
            yield STRING + bare.strip(), UNSETTLED


def _cohere(text: bytes) -> Iterator[Lexeme]:
    position = 0
    while found := _COHERE.match(text, position):
        position = found.end()
        if found["key"] is not None:
            yield STRING + found["key"], WHOLE
        if found["opens"]:
            yield _OPEN_LIST if found["opens"] == b"list" else _OPEN_OBJECT, WHOLE
        elif not found["type"]:
            yield _CLOSE, WHOLE
        elif found["type"] == b"json":
            scalar, marker, _ = found["text"].partition(b"<")
            may_go_on = not (marker or found["end"])
            yield _bare(scalar.strip(), may_go_on=may_go_on) if scalar.strip() else _UNKNOWN
        elif found["end"]:
            yield STRING + found["text"], WHOLE
        else:
            yield _open_string(found["text"], b"</cofl:value>")
    _, has_key, rest = text[position:].partition(b'name="')
    if has_key:
        yield STRING + rest.partition(b'"')[0], UNSETTLED


def _minimax(text: bytes, *, reads_numbers: bool = True) -> Iterator[Lexeme]:
    """Read each element as an object: of its children, or of its text under no key."""
    yield _OPEN_OBJECT, WHOLE
    position = 0
    while found := _MINIMAX.match(text, position):
        position = found.end()
        contents, is_closing, name = found.groups()
        if contents.strip():
            is_number = reads_numbers and _NUMERAL.fullmatch(contents)
            yield STRING, WHOLE
            yield _number(contents) if is_number else STRING + contents, WHOLE
        if is_closing:
            yield _CLOSE, WHOLE
        else:
            yield STRING + name, WHOLE
            yield _OPEN_OBJECT, WHOLE
    rest, has_marker, _ = text[position:].partition(_MINIMAX_MARKER)
    spelling, known = _open_string(rest, _MINIMAX_MARKER)
    if rest != _ENDING and not _NUMERAL_START.fullmatch(spelling.removeprefix(STRING)):
        yield spelling, UNSETTLED if has_marker else known


def _open_string(string: bytes, marker: bytes) -> Lexeme:
    """Read an unfinished string, whose last bytes may be the start of its closing marker."""
    for length in range(len(marker) - 1, 0, -1):
        if string.endswith(marker[:length]):
            return STRING + string[:-length], UNSETTLED
    return STRING + string, GROWING


def _bare(text: bytes, *, may_go_on: bool) -> Lexeme:
    """Read a bracket, a number, or a word such as `true`."""
    if text in _PUNCTUATION:
        return _PUNCTUATION[text], WHOLE
    if text.isalpha():  # like a string, since at its start it may yet be one of Gemma's keys
        return (STRING + text, UNSETTLED) if may_go_on else (STRING + text + _NOT_UTF8, WHOLE)
    if not may_go_on:
        return _number(text) if _NUMERAL.fullmatch(text) else text, WHOLE
    digits = text.lstrip(b"-").replace(b".", b"").strip(b"0")
    if not digits.isdigit() or (b"." in text and len(digits) > _SAFE_DIGITS):
        digits = b""
    return _NUMBER + digits, UNSETTLED


def _number(numeral: bytes) -> bytes:
    """Read a number as a client does: an integer exactly, and any other as the nearest double."""
    digits = numeral.lstrip(b"-")
    if digits.isdigit():
        exponent = len(digits.lstrip(b"0")) - 1
    else:
        double = float(numeral)
        if math.isinf(double):
            return _NUMBER + repr(double).encode()
        digits, _, power = format(Decimal(repr(abs(double))), "e").encode().partition(b"e")
        exponent = int(power)
    digits = digits.replace(b".", b"").strip(b"0")
    if not digits:
        return _NUMBER
    return b"%s%s,%d,%d" % (_NUMBER, digits, exponent, numeral.startswith(b"-"))


_SPLITTERS: dict[int, Callable[[bytes], Iterator[Lexeme]]] = {
    JSON: _json,
    BARE_KEY: _bare_key,
    GEMMA: _gemma,
    COHERE: _cohere,
    MINIMAX: _minimax,
    MINIMAX_TEXT: partial(_minimax, reads_numbers=False),
    PYTHON: _python,
    FUNCTION_GEMMA: partial(_gemma, quote=_FUNCTION_GEMMA_QUOTE),
}
