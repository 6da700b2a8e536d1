"""Turn the text of GBNF, the notation of llama.cpp and xgrammar, into a tree for each rule."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterator
from typing import TypeAlias

from vllm_structured_plugin.common.errors import RefusalError, refusal
from vllm_structured_plugin.compiler.grammar import gbnf_macros
from vllm_structured_plugin.compiler.grammar.gbnf_macros import Macro, Value
from vllm_structured_plugin.compiler.grammar.tree import (
    REPEATS,
    Expression,
    Reference,
    Rules,
    Tokens,
)
from vllm_structured_plugin.compiler.regex import charset, wide_escapes
from vllm_structured_plugin.compiler.regex.charset import CharSet
from vllm_structured_plugin.compiler.regex.expressions import Characters, Group, Repeat

_Lexeme: TypeAlias = re.Match[str]  # of _LEXEME, whose groups are the kinds

_LEXEME = re.compile(
    r"""(?P<skip>\s+|\#[^\n]*)
      | (?P<rule>\w[\w-]*(?:\.\w[\w-]*)*)\s*::=
      | (?P<attributes>\w[\w.-]*\[[^\[\]\n]*\]\s*::=)
      | (?P<macro>(?:Token)?TagDispatch|Regex|Substring|(?:Exclude)?Token)\(
      | (?P<hint>\(=)
      | (?P<name>\w[\w-]*(?:\.\w[\w-]*)*)
      | (?P<token>!?<(?:\[\d{1,9}\]|[^<>\s]+)>)
      | (?P<text>"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')
      | (?P<set>\[(?:\\.|[^\]\\])*\])
      | (?P<repeat>[*+?]|\{\s*\d{1,9}\s*(?:,\s*\d{0,9}\s*)?\})
      | (?P<other>.)""",
    re.VERBOSE | re.DOTALL,
)
_CHARACTER = re.compile(r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\?.", re.DOTALL)
_ID = re.compile("[0-9]{1,9}")
_ESCAPES = dict(zip("abefnrtv0", "\a\b\x1b\f\n\r\t\v\0", strict=True))
_MAX_NESTING = 400  # of brackets, each level of which takes two frames of Python's stack


def is_gbnf(grammar: str) -> bool:
    """Return whether the grammar begins with `name ::=`, which Lark never does."""
    first = next(_lexemes(grammar), None)
    return first is not None and first.lastgroup in ("rule", "attributes")


def needs_xgrammar(grammar: str) -> bool:
    """Return whether the grammar has a rule such as `a[max_tokens=5]`."""
    return any(lexeme["attributes"] for lexeme in _LEXEME.finditer(grammar))


def with_token_macros(grammar: str) -> str:
    """Rewrite `<[7]>` as `Token(7)`, and `!<s>` as `ExcludeToken(<s>)`, for xgrammar."""

    def respelled(lexeme: _Lexeme) -> str:
        if not lexeme["token"]:
            return lexeme[0]
        token = lexeme["token"].removeprefix("!")
        macro = "Token" if token == lexeme["token"] else "ExcludeToken"
        return f"{macro}({token[2:-2] if token.startswith('<[') else token})"

    return _LEXEME.sub(respelled, grammar)


def parse(grammar: str) -> Rules:
    """Return the body of each rule by its name, or raise RefusalError."""
    return _Parser(grammar).rules()


def _lexemes(grammar: str) -> Iterator[_Lexeme]:
    return (lexeme for lexeme in _LEXEME.finditer(grammar) if not lexeme["skip"])


class _Parser:
    def __init__(self, grammar: str) -> None:
        self._ahead = deque(_lexemes(grammar))
        self._names = {lexeme["rule"] for lexeme in self._ahead}
        self._references: list[_Lexeme] = []
        self._rules: dict[str, Expression] = {}  # macros add some of their own

    def rules(self) -> Rules:
        rules = self._rules
        while self._ahead:
            head = self._ahead.popleft()
            name = head["rule"]
            if not name:
                raise _error(head, f"unexpected {head[0]!r}")
            if name in rules:
                raise _error(head, f"rule {name!r} is defined twice")
            rules[name] = self._group(depth=0)
        for reference in self._references:
            if reference["name"] not in rules:
                raise _error(reference, f"rule {reference['name']!r} is not defined")
        if "root" not in rules:
            raise refusal("invalid", 'has no rule named "root", where GBNF starts.')
        return rules

    def _group(self, depth: int) -> Expression:
        """Read up to a closing bracket, the next rule, or the end."""
        options = []
        items: list[Expression] = []
        while self._ahead and not self._ahead[0]["rule"] and self._ahead[0]["other"] != ")":
            lexeme = self._ahead.popleft()
            if lexeme["other"] == "|":
                options.append(tuple(items))
                items = []
            elif lexeme["repeat"] and items:
                items[-1] = _repeated(items[-1], lexeme)
            else:
                items.append(self._item(lexeme, depth))
        return Group((*options, tuple(items)))

    def _item(self, lexeme: _Lexeme, depth: int) -> Expression:
        if lexeme["name"]:
            return self._named(lexeme)
        if lexeme["text"]:
            return _text(lexeme).encode()
        if lexeme["token"]:
            return _token(lexeme["token"])
        if lexeme["macro"]:
            return self._macro(lexeme)
        if lexeme["set"]:
            return Characters(_character_set(lexeme))
        if lexeme["other"] == ".":
            return Characters(charset.ANY)
        if lexeme["other"] != "(" and not lexeme["hint"]:
            raise _error(lexeme, f"unexpected {lexeme[0]!r}")
        if depth >= _MAX_NESTING:
            raise _error(lexeme, f"brackets nest more than {_MAX_NESTING} deep")
        group = self._group(depth + 1)
        if not self._takes(")"):
            raise _error(lexeme, "this bracket is never closed")
        # `(= ...)` tells xgrammar what follows a rule, to speed it up. It matches nothing itself.
        return b"" if lexeme["hint"] else group

    def _named(self, lexeme: _Lexeme) -> Expression:
        """Read a name. If no rule is named `a.b`, that is `a`, any character, and `b`."""
        first, *others = lexeme["name"].split(".")
        if lexeme["name"] in self._names or not self._names.issuperset((first, *others)):
            return self._reference(lexeme)
        self._ahead.extendleft(reversed(list(_lexemes(" . ".join(("", *others))))))
        return Reference(first)

    def _reference(self, lexeme: _Lexeme) -> Reference:
        self._references.append(lexeme)
        return Reference(lexeme["name"])

    def _macro(self, start: _Lexeme) -> Expression:
        macro = Macro(start["macro"], arguments=[], named={})
        while not self._takes(")"):
            if len(self._ahead) > 1 and self._ahead[1]["other"] == "=":
                name = self._ahead.popleft()[0]
                self._takes("=")
                macro.named[name] = self._value(start)
            else:
                macro.arguments.append(self._value(start))
            self._takes(",")
        expanded = gbnf_macros.expand(macro, self._rules)
        if expanded is None:
            raise _misused(start)
        return expanded

    def _value(self, macro: _Lexeme) -> Value:
        """Read an argument of the macro."""
        if not self._takes("("):
            return self._single_value(macro)
        values = []
        while not self._takes(")"):
            values.append(self._single_value(macro))
            self._takes(",")
        return tuple(values)

    def _single_value(self, macro: _Lexeme) -> Value:
        if not self._ahead or self._ahead[0].lastgroup not in ("text", "name"):
            raise _misused(macro)
        lexeme = self._ahead.popleft()
        if lexeme["text"]:
            return _text(lexeme)
        if lexeme["name"] in ("true", "false"):
            return lexeme["name"] == "true"
        if _ID.fullmatch(lexeme["name"]) and lexeme["name"] not in self._names:
            return int(lexeme["name"])
        return self._reference(lexeme)

    def _takes(self, punctuation: str) -> bool:
        """Consume the punctuation if it is next, and return whether it was."""
        if not self._ahead or self._ahead[0]["other"] != punctuation:
            return False
        self._ahead.popleft()
        return True


def _token(text: str) -> Expression:
    name = text.removeprefix("!")
    is_negated = name != text
    if name.startswith("<[") and name.endswith("]>") and _ID.fullmatch(name[2:-2]):
        return Tokens((int(name[2:-2]),), is_negated)
    # Like any literal, `<name>` may be written as its token or as text.
    return Tokens((name,), is_negated) if is_negated else name.encode()


def _repeated(body: Expression, lexeme: _Lexeme) -> Expression:
    if lexeme["repeat"] in REPEATS:
        return Repeat(body, *REPEATS[lexeme["repeat"]])
    bounds = lexeme["repeat"][1:-1].split(",")  # of {2}, {2,} or {2,5}
    min_count = int(bounds[0].strip())
    last = bounds[-1].strip()
    max_count = int(last) if last else None
    if max_count is not None and max_count < min_count:
        raise _error(lexeme, f"{lexeme['repeat']} runs backwards")
    return Repeat(body, min_count, max_count)


def _text(lexeme: _Lexeme) -> str:
    spellings = _CHARACTER.findall(lexeme["text"][1:-1])
    return "".join(_character(spelling, lexeme) for spelling in spellings)


def _character_set(lexeme: _Lexeme) -> CharSet:
    body = wide_escapes.repaired(lexeme["set"])[1:-1]
    spellings = deque(_CHARACTER.findall(body.removeprefix("^")))
    ranges = []
    while spellings:
        low = ord(_character(spellings.popleft(), lexeme))
        high = low
        if len(spellings) > 1 and spellings[0] == "-":
            spellings.popleft()
            high = ord(_character(spellings.popleft(), lexeme))
        if high < low:
            raise _error(lexeme, "a range of characters runs backwards")
        ranges.append((low, high))
    chars = charset.intersect(charset.merge(ranges), charset.ANY)
    return charset.invert(chars) if body.startswith("^") else chars


def _character(spelling: str, lexeme: _Lexeme) -> str:
    """Return the character that a match of _CHARACTER stands for."""
    if len(spelling) == 1:
        return spelling
    escaped = spelling[1]
    digits = spelling[2:]
    if digits:
        point = int(digits, 16)
        if not charset.contains(charset.ANY, point):
            raise _error(lexeme, f"{spelling} is not a character")
        return chr(point)
    if not escaped.isalnum():
        return escaped
    if escaped not in _ESCAPES:
        raise _error(lexeme, f"{spelling} is not an escape in GBNF; list the characters")
    return _ESCAPES[escaped]


def _misused(macro: _Lexeme) -> RefusalError:
    return _error(macro, f"write it as {gbnf_macros.USAGE[macro['macro']]}")


def _error(lexeme: _Lexeme, reason: str) -> RefusalError:
    lines_before = lexeme.string[: lexeme.start()].split("\n")
    position = f"line {len(lines_before)}, column {len(lines_before[-1]) + 1}"
    return refusal("invalid", f"is not valid GBNF at {position}: {reason}.")
