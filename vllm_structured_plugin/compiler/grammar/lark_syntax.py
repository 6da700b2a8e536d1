"""Turn the text of a Lark grammar into the same tree for each rule as `gbnf_syntax` gives.

It is read as a plain grammar, with no lexer: a terminal may end wherever the rest can go on. What
`%ignore` names may stand at the start, and after each terminal that a rule names.
"""

from __future__ import annotations

import json
import re
from collections import deque
from collections.abc import Callable

from vllm_structured_plugin.common import marks
from vllm_structured_plugin.common.errors import RefusalError, excerpt, refusal
from vllm_structured_plugin.common.json_types import Json
from vllm_structured_plugin.compiler.grammar import lark_lexer, lark_terminals, rule_analysis, tree
from vllm_structured_plugin.compiler.grammar.lark_lexer import Kind, Lexeme
from vllm_structured_plugin.compiler.grammar.tree import Expression, Items, Reference, Rules
from vllm_structured_plugin.compiler.regex.expressions import Group, Repeat
from vllm_structured_plugin.program.instructions import Address

_SKIPPED = (Kind.BLANK, Kind.COMMENT, Kind.ALIAS, Kind.LINE_END)
_STARTS_A_STATEMENT = (Kind.HEAD, Kind.DIRECTIVE)
_IMPORT = re.compile(r"common(?:\.(?P<one>\w+)(?:->(?P<alias>\w+))?|\((?P<several>[\w,]+)\))")
_PREFIX = "_"  # for the name of each rule, so that none is called "root"
_IGNORED = Reference("ignored")
_CLOSERS = {"(": ")", "[": "]"}
_MAX_COUNT_LENGTH = 9  # digits
_MAX_NESTING = 250  # of brackets, each level of which takes three frames of Python's stack


def needs_llguidance(grammar: str) -> bool:
    """Return whether the grammar uses an extension that we lack, such as `a[lazy]:`."""
    is_import = False
    for kind, text, _ in lark_lexer.lexemes(grammar):
        if kind in (Kind.DIRECTIVE, Kind.LINE_END):
            is_import = text.endswith("import")
        is_own = (
            (kind is Kind.UNKNOWN and text in "&~@%:" and not is_import)
            or (kind is Kind.HEAD and text.rstrip(": \t").endswith("]"))
            or (kind is Kind.EMBEDDING and not text.startswith("%json"))
            or (kind is Kind.JSON and '"x-guidance"' in text and not _is_marked(text))
            or (kind is Kind.REGEX and "&&[" in text)  # an intersection of classes, as in Rust
        )
        if is_own:
            return True
    return False


def parse(grammar: str, write_schema: Callable[[Json], Address]) -> Rules:
    """Return the rules, or raise RefusalError. `write_schema` compiles each `%json` block."""
    rules = _Parser(grammar, write_schema).rules()
    if "root" in rule_analysis.unproductive(rules):
        raise rule_analysis.never_ends("start")
    return rules


def _is_marked(schema_text: str) -> bool:
    """A tool's or an answer's schema is read as it is anywhere else, whatever grammar it is in."""
    schema = json.loads(schema_text)
    return marks.tool_of(schema) is not None or marks.is_answer(schema)


def _is_terminal(name: str) -> bool:
    return name == name.upper()


class _Parser:
    def __init__(self, grammar: str, write_schema: Callable[[Json], Address]) -> None:
        self._ahead = deque(lark_lexer.lexemes(grammar))
        self._write_schema = write_schema
        self._rules: dict[str, Expression] = {}
        self._references: list[Lexeme] = []
        self._ignores = any(lexeme.text.strip() == "%ignore" for lexeme in self._ahead)
        self._is_in_rule = False  # and not in a terminal

    def rules(self) -> Rules:
        ignored: list[Items] = []
        while lexeme := self._next():
            self._is_in_rule = False
            if lexeme.kind is Kind.HEAD:
                name = lark_lexer.read_head(lexeme).name
                self._is_in_rule = not _is_terminal(name)
                self._define(name, self._group(depth=0), lexeme)
            elif lexeme.text.strip() == "%ignore":
                ignored.append((self._group(depth=0),))
            elif lexeme.kind is Kind.DIRECTIVE:
                self._import(lexeme)
            else:
                raise _error(lexeme, f"unexpected {excerpt(lexeme.text)!r}")
        for reference in self._references:
            if _PREFIX + reference.text not in self._rules:
                raise _error(reference, f"{excerpt(reference.text)!r} is not defined")
        if f"{_PREFIX}start" not in self._rules:
            raise refusal("invalid", 'has no rule named "start", where Lark starts.')

        start = Reference(f"{_PREFIX}start")
        if not self._ignores:
            return {"root": start, **self._rules}
        any_ignored = Repeat(Group(tuple(ignored)), min_count=0, max_count=None)
        return {"root": Group(((_IGNORED, start),)), _IGNORED.name: any_ignored, **self._rules}

    def _define(self, name: str, body: Expression, lexeme: Lexeme) -> None:
        if _PREFIX + name in self._rules:
            raise _error(lexeme, f"{excerpt(name)!r} is defined twice")
        self._rules[_PREFIX + name] = body

    def _import(self, directive: Lexeme) -> None:
        words = []
        while self._ahead and self._ahead[0].kind not in (Kind.LINE_END, Kind.COMMENT):
            words += self._ahead.popleft().text.split()
        found = _IMPORT.fullmatch("".join(words))
        if not found:
            raise _error(directive, 'only terminals of "common" can be imported')
        for name in filter(None, (found["one"] or found["several"]).split(",")):
            if name not in lark_terminals.COMMON:
                raise _error(directive, f'"common" has no {excerpt(name)!r}')
            body = lark_terminals.of_regex(lark_terminals.COMMON[name])
            if self._rules.get(_PREFIX + (found["alias"] or name)) != body:  # it may come twice
                self._define(found["alias"] or name, body, directive)

    def _group(self, depth: int) -> Expression:
        """Read up to a closing bracket, the next statement, or the end."""
        options = []
        items: list[Expression] = []
        while (lexeme := self._peek()) and lexeme.kind not in _STARTS_A_STATEMENT:
            if lexeme.text in _CLOSERS.values():
                break
            self._next()
            if lexeme.text == "|":
                options.append(tuple(items))
                items = []
            else:
                items += self._repeated(self._atom(lexeme, depth))
        return Group((*options, tuple(items)))

    def _repeated(self, items: Items) -> Items:
        while (lexeme := self._peek()) and (bounds := _bounds(lexeme)):
            self._next()
            items = (Repeat(items[0] if len(items) == 1 else Group((items,)), *bounds),)
        return items

    def _atom(self, lexeme: Lexeme, depth: int) -> Items:
        if lexeme.text in _CLOSERS:
            if depth >= _MAX_NESTING:
                raise _error(lexeme, f"brackets nest more than {_MAX_NESTING} deep")
            group = self._group(depth + 1)
            closer = self._next()
            if not closer or closer.text != _CLOSERS[lexeme.text]:
                raise _error(lexeme, "this bracket is never closed")
            return (group if lexeme.text == "(" else Repeat(group, min_count=0, max_count=1),)
        if lexeme.kind is Kind.NAME and not _is_terminal(lexeme.text):
            if not self._is_in_rule:
                raise _error(lexeme, f"a terminal cannot hold the rule {excerpt(lexeme.text)!r}")
            return (self._reference(lexeme),)
        try:
            terminal = self._terminal(lexeme)
        except RefusalError as error:
            if error.problems[0].category != "invalid":
                raise
            reason = error.problems[0].reason.removesuffix(".")
            is_about_regex = reason.startswith(("is ", "has "))
            raise _error(lexeme, f"this regex {reason}" if is_about_regex else reason) from None
        return (terminal, _IGNORED) if self._ignores and self._is_in_rule else (terminal,)

    def _terminal(self, lexeme: Lexeme) -> Expression:
        kind, text, _ = lexeme
        if kind is Kind.NAME:
            return self._reference(lexeme)
        if kind is Kind.REGEX:
            pattern, _, flags = text[1:].rpartition("/")
            return lark_terminals.of_regex(pattern, flags)
        if kind is Kind.TOKEN:
            return lark_terminals.of_token(text)
        if kind is Kind.EMBEDDING:
            block = self._next()
            if not block or block.kind is not Kind.JSON:
                raise refusal("invalid", "%json must be followed by valid JSON")
            return tree.Embedded(self._write_schema(json.loads(block.text)))
        if kind not in (Kind.STRING, Kind.SINGLE_QUOTED):
            raise refusal("invalid", f"unexpected {excerpt(text)!r}")
        if (following := self._peek()) and following.kind is Kind.RANGE:
            self._next()
        elif not text.endswith(".."):
            return lark_terminals.of_string(text)
        last = self._next()
        return lark_terminals.of_range(text.rstrip(". \t\r\n"), last.text if last else "")

    def _reference(self, lexeme: Lexeme) -> Reference:
        self._references.append(lexeme)
        return Reference(_PREFIX + lexeme.text)

    def _peek(self) -> Lexeme | None:
        while self._ahead and self._ahead[0].kind in _SKIPPED:
            self._ahead.popleft()
        return self._ahead[0] if self._ahead else None

    def _next(self) -> Lexeme | None:
        return self._ahead.popleft() if self._peek() else None


def _bounds(lexeme: Lexeme) -> tuple[int, int | None] | None:
    """Return the bounds of an operator such as `*`, `~2..5` or `{2,}`, and otherwise None."""
    if lexeme.text in tree.REPEATS:
        return tree.REPEATS[lexeme.text]
    if lexeme.kind not in (Kind.TILDE_REPEAT, Kind.OPERATOR) or lexeme.text[0] not in "~{":
        return None
    counts = [count.strip() for count in re.split(r",|\.\.", lexeme.text.strip("~{}"))]
    if max(map(len, counts)) > _MAX_COUNT_LENGTH:
        raise _error(lexeme, "this count is too large")
    min_count = int(counts[0] or 0)
    max_count = int(counts[-1]) if counts[-1] else None
    if max_count is not None and max_count < min_count:
        raise _error(lexeme, f"{lexeme.text} runs backwards")
    return min_count, max_count


def _error(lexeme: Lexeme, reason: str) -> RefusalError:
    return refusal("invalid", f"is not valid Lark at line {lexeme.line}: {reason}.")
