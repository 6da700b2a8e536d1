"""Parse a regex with Python's own parser, after respelling what other dialects add."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterable
from re import _parser  # type: ignore[attr-defined]  # private, so it has no stubs

from vllm_structured_plugin.common.errors import refusal
from vllm_structured_plugin.common.meter import cached
from vllm_structured_plugin.compiler.regex import charset, tree, wide_escapes
from vllm_structured_plugin.compiler.regex.charset import CharSet

_CACHE_BYTES = 2**19  # for Unicode properties, the largest of which take 8 KB
_LEXEME = re.compile(
    r"""
      \\(?P<sign>[pP])(?:\{(?P<property>[\w=^ -]+)\}|(?P<letter>[A-Z]))  # \p{Lu}, \PL
    | \\[ux]\{(?P<point>[0-9a-fA-F]{1,6})\}                              # \u{1F600}
    | \\u(?P<high>[dD][89abAB][0-9a-fA-F]{2})                            # a surrogate pair
      \\u(?P<low>[dD][c-fC-F][0-9a-fA-F]{2})
    | \\c(?P<control>[A-Za-z])                                           # \cJ
    | \[:(?P<posix>[a-z]+):\]                                            # [:alpha:]
    | (?P<before_dash>\\[dDsSwW])-                                       # as in [\w-.]
    | \\.                                                                # any other escape
    | \(\?(?P<flags>[aimsux]*(?:-[imsx]+)?)(?<!\?)\)                      # (?i), (?-s)
    | \(\?<(?![=!])                                                      # opens a named group
    | \[\^?\]?                                                           # opens a class
    | .
    """,
    re.VERBOSE | re.DOTALL,
)
_POSIX = {
    "alnum": "0-9A-Za-z",
    "alpha": "A-Za-z",
    "blank": r" \t",
    "cntrl": r"\x00-\x1f\x7f",
    "digit": "0-9",
    "graph": "!-~",
    "lower": "a-z",
    "print": " -~",
    "punct": r"!-/:-@\[-`{-~",
    "space": r" \t-\r",
    "upper": "A-Z",
    "word": "0-9A-Z_a-z",
    "xdigit": "0-9A-Fa-f",
}
_OUTSIDE_CLASS = {"(?<": "(?P<", r"\z": r"\Z"}
_CLOSING_BRACKET = re.compile(r"(?:\\.|[^\[\]\\])*\]", re.DOTALL)

# The keys of these are names in `re._constants`.
_ANCHORS: dict[str, tree.Item] = {
    "AT_BEGINNING": tree.Start(),
    "AT_BEGINNING_STRING": tree.Start(of_text=True),
    "AT_END": tree.End(),
    "AT_END_STRING": tree.End(of_text=True),
    "AT_BOUNDARY": tree.WordBoundary(wanted=True),
    "AT_NON_BOUNDARY": tree.WordBoundary(wanted=False),
}
_CATEGORIES = {
    "CATEGORY_DIGIT": tree.Category("d", is_negated=False),
    "CATEGORY_SPACE": tree.Category("s", is_negated=False),
    "CATEGORY_WORD": tree.Category("w", is_negated=False),
    "CATEGORY_NOT_DIGIT": tree.Category("d", is_negated=True),
    "CATEGORY_NOT_SPACE": tree.Category("s", is_negated=True),
    "CATEGORY_NOT_WORD": tree.Category("w", is_negated=True),
}
_UNSUPPORTED = {
    "GROUPREF": "a back-reference",
    "GROUPREF_EXISTS": "a conditional group",
    "ATOMIC_GROUP": "an atomic group",
    "POSSESSIVE_REPEAT": "a possessive quantifier",
}


def parse(pattern: str) -> tree.Regex:
    if wide_escapes.repaired(pattern) != pattern:
        reason = r"has a range such as \x4e00-\x9fff, but \x takes two digits. Write \u4e00-\u9fff."
        raise refusal("invalid", reason)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # "possible nested set", about a future Python
            parsed = _parser.parse(_respell(pattern))
    except (re.error, OverflowError, ValueError) as error:
        raise refusal("invalid", f"is not a valid regular expression: {error}.") from None
    return tree.Regex(_items(parsed), parsed.state.flags)


def _items(parsed: _parser.SubPattern) -> tree.Items:
    """Translate the pairs of opcode and operand that `re` gives."""
    items: list[tree.Item] = []
    for opcode, operand in parsed.data:
        item: tree.Item
        match name := str(opcode):
            case "LITERAL" | "NOT_LITERAL":
                item = tree.CharacterClass(((operand, operand),), (), name == "NOT_LITERAL")
            case "IN":
                item = _character_class(operand)
            case "ANY":
                item = tree.Dot()
            case "BRANCH":
                _, options = operand
                item = tree.Alternatives(tuple(map(_items, options)))
            case "FAILURE":  # (?!)
                item = tree.Alternatives(())
            case "SUBPATTERN":
                _, flags_on, flags_off, body = operand
                item = tree.Group(_items(body), flags_on, flags_off)
            case "MAX_REPEAT" | "MIN_REPEAT":
                min_count, max_count, body = operand
                max_count = None if max_count == _parser.MAXREPEAT else max_count
                item = tree.Repeat(_items(body), min_count, max_count, name == "MIN_REPEAT")
            case "ASSERT" | "ASSERT_NOT":
                direction, body = operand
                item = tree.LookAround(_items(body), direction > 0, wanted=name == "ASSERT")
            case "AT":
                item = _ANCHORS[str(operand)]
            case _:
                item = tree.Unsupported(_UNSUPPORTED.get(name, name))
        items.append(item)
    return tuple(items)


def _character_class(members: Iterable[tuple[object, object]]) -> tree.CharacterClass:
    ranges = []
    categories = []
    is_negated = False
    for opcode, operand in members:
        match str(opcode), operand:
            case "LITERAL", int(point):
                ranges.append((point, point))
            case "RANGE", (int(low), int(high)):
                ranges.append((low, high))
            case "CATEGORY", category:
                categories.append(_CATEGORIES[str(category)])
            case "NEGATE", _:
                is_negated = True
    return tree.CharacterClass(tuple(ranges), tuple(categories), is_negated)


def _respell(pattern: str) -> str:
    """Rewrite the pattern in Python's syntax."""
    at_start = ""
    parts: list[str] = []
    in_class = False
    # For each open group, the flags that were set within it. Python has those only as groups.
    inline_flags: list[list[str]] = [[]]
    for lexeme in _LEXEME.finditer(pattern):
        text = lexeme[0]
        if lexeme["flags"] and not in_class:
            if parts or "-" in text:
                text = f"(?{lexeme['flags']}:"
                inline_flags[-1].append(text)
            else:
                at_start += text
                continue
        elif lexeme["sign"]:
            chars = _unicode_property(lexeme["property"] or lexeme["letter"])
            if lexeme["sign"] == "P":
                chars = charset.invert(chars)
            ranges = charset.as_regex_ranges(chars)
            text = ranges if in_class else f"[{ranges}]"
        elif lexeme["point"]:
            text = rf"\U{int(lexeme['point'], 16):08x}"
        elif lexeme["high"]:
            text = bytes.fromhex(lexeme["high"] + lexeme["low"]).decode("utf-16-be")
        elif lexeme["control"]:
            text = rf"\x{ord(lexeme['control']) % 32:02x}"
        elif in_class and lexeme["posix"] in _POSIX:
            text = _POSIX[lexeme["posix"]]
        elif in_class and lexeme["before_dash"]:
            text = lexeme["before_dash"] + r"\-"  # a dash to JavaScript, a bad range to Python
        elif in_class:
            in_class = not text.endswith("]") or text == r"\]"
        elif text == "[^]" and not _CLOSING_BRACKET.match(pattern, lexeme.end()):
            text = r"[\s\S]"  # JavaScript's "any character"; to Python it only opens a class
        else:
            in_class = text.startswith("[") and not lexeme["posix"]
            text = _within_flags(_OUTSIDE_CLASS.get(text, text), inline_flags)
        parts.append(text)
    return at_start + "".join(parts) + ")" * len(inline_flags[-1])


def _within_flags(text: str, inline_flags: list[list[str]]) -> str:
    """Make inline flags hold to the end of their group, in its later alternatives too."""
    closing = ")" * len(inline_flags[-1])
    if text == "|":
        return f"{closing}|{''.join(inline_flags[-1])}"
    if text.startswith("("):
        inline_flags.append([])
    elif text == ")" and len(inline_flags) > 1:
        inline_flags.pop()
        return closing + text
    return text


@cached(_CACHE_BYTES)
def _unicode_property(name: str) -> CharSet:
    import regex  # slow to load, and few patterns need it

    try:
        runs = regex.finditer(rf"\p{{{name}}}+", charset.every_code_point())
    except regex.error:
        raise ValueError(f"unknown Unicode property {name!r}") from None
    return charset.merge((run.start(), run.end() - 1) for run in runs)
