"""Turn the text of a Lark grammar into the same tree for each rule as `gbnf_syntax` gives.

`lexing` then says where a terminal may end, and what may stand between two.
"""

from __future__ import annotations

import json
import re
from collections import deque
from collections.abc import Callable

from vllm_structured_plugin.common import marks
from vllm_structured_plugin.common.errors import RefusalError, excerpt, refusal
from vllm_structured_plugin.common.json_types import Json
from vllm_structured_plugin.compiler.grammar import (
    lark_lexer,
    lark_terminals,
    lexing,
    tree,
)
from vllm_structured_plugin.compiler.grammar.lark_lexer import Kind, Lexeme
from vllm_structured_plugin.compiler.grammar.lark_templates import Templates
from vllm_structured_plugin.compiler.grammar.tree import Expression, Reference, Rules
from vllm_structured_plugin.compiler.regex.expressions import Group, Repeat
from vllm_structured_plugin.program.instructions import Address

_SKIPPED = (Kind.BLANK, Kind.COMMENT, Kind.ALIAS, Kind.LINE_END)
_STARTS_A_STATEMENT = (Kind.HEAD, Kind.DIRECTIVE)
_IMPORT = re.compile(
    r"(?P<module>\w+)(?:\.(?P<one>\w+)(?:->(?P<alias>\w+))?|\((?P<several>[\w,]+)\))"
)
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
    return lexing.as_rules(_Parser(grammar, write_schema).grammar())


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
        self._terminals: dict[str, Expression] = {}
        self._unnamed: dict[Expression, str] = {}  # a name for each terminal that a rule spells out
        self._templates = Templates()
        self._declared: set[str] = set()
        self._references: list[Lexeme] = []
        self._parameters: tuple[str, ...] = ()  # of the template that is being read
        self._is_in_rule = False  # and not in a terminal

    def grammar(self) -> lexing.Grammar:
        ignored: list[str] = []
        while lexeme := self._next():
            self._is_in_rule = False
            self._parameters = ()
            if lexeme.kind is Kind.HEAD:
                self._definition(lexeme)
            elif lexeme.text.strip() == "%ignore":
                ignored.append(f"%ignore {len(ignored) + 1}")
                self._terminals[ignored[-1]] = self._group(depth=0)
            elif lexeme.text.strip() == "%declare":
                self._declared.update(self._rest_of_line())
            elif lexeme.kind is Kind.DIRECTIVE:
                self._import(lexeme)
            else:
                raise _error(lexeme, f"unexpected {excerpt(lexeme.text)!r}")
        for reference in self._references:
            self._check_defined(reference)
        if "start" not in self._rules:
            raise refusal("invalid", 'has no rule named "start", where Lark starts.')
        return lexing.Grammar(self._templates.expanded(self._rules), self._terminals, ignored)

    def _check_defined(self, reference: Lexeme) -> None:
        name = reference.text
        if name in self._rules or name in self._terminals:
            return
        if name not in self._declared:
            raise _error(reference, f"{excerpt(name)!r} is not defined")
        reason = (
            f"uses {excerpt(name)} at line {reference.line}, which is only declared. No text "
            "spells it: it comes from a program after the lexer, such as an indenter. Define it."
        )
        raise refusal("unsupported", reason)

    def _definition(self, lexeme: Lexeme) -> None:
        head = lark_lexer.read_head(lexeme)
        self._is_in_rule = not _is_terminal(head.name)
        self._parameters = head.parameters
        if head.parameters and not self._is_in_rule:
            raise _error(lexeme, "only a rule can be a template")
        body = self._group(depth=0)
        bodies = self._rules if self._is_in_rule else self._terminals
        if head.parameters:
            bodies = self._templates.bodies
            self._templates.parameters[head.name] = head.parameters
        if head.directive is None and head.name in bodies:
            raise _error(lexeme, f"{excerpt(head.name)!r} is defined twice")
        if head.directive and head.name not in bodies:
            raise _error(lexeme, f"there is no {excerpt(head.name)!r} to {head.directive}")
        if head.directive == "extend":
            body = Group(((body,), (bodies[head.name],)))
        bodies[head.name] = body

    def _rest_of_line(self) -> list[str]:
        words = []
        while self._ahead and self._ahead[0].kind not in (Kind.LINE_END, Kind.COMMENT):
            words += self._ahead.popleft().text.replace("\\", "").split()
        return words

    def _import(self, directive: Lexeme) -> None:
        found = _IMPORT.fullmatch("".join(self._rest_of_line()))
        if not found or found["module"] not in lark_terminals.MODULES:
            raise _error(directive, 'only terminals of "common" and "unicode" can be imported')
        module = lark_terminals.MODULES[found["module"]]
        for name in filter(None, (found["one"] or found["several"]).split(",")):
            if name not in module:
                raise _error(directive, f'"{found["module"]}" has no {excerpt(name)!r}')
            body = lark_terminals.of_regex(module[name])
            own_name = found["alias"] or name
            if self._terminals.setdefault(own_name, body) != body:  # it may come twice
                raise _error(directive, f"{excerpt(own_name)!r} is defined twice")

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
                items.append(self._repeated(self._atom(lexeme, depth)))
        return Group((*options, tuple(items)))

    def _repeated(self, item: Expression) -> Expression:
        while (lexeme := self._peek()) and (bounds := _bounds(lexeme)):
            self._next()
            item = Repeat(item, *bounds)
        return item

    def _atom(self, lexeme: Lexeme, depth: int) -> Expression:
        if depth >= _MAX_NESTING:
            raise _error(lexeme, f"brackets nest more than {_MAX_NESTING} deep")
        if lexeme.text in _CLOSERS:
            group = self._group(depth + 1)
            closer = self._next()
            if not closer or closer.text != _CLOSERS[lexeme.text]:
                raise _error(lexeme, "this bracket is never closed")
            return group if lexeme.text == "(" else Repeat(group, min_count=0, max_count=1)
        if lexeme.kind is Kind.NAME:
            if not (self._is_in_rule or _is_terminal(lexeme.text)):
                raise _error(lexeme, f"a terminal cannot hold the rule {excerpt(lexeme.text)!r}")
            if (following := self._peek()) and following.text == "{":
                return self._template_use(lexeme, depth)
            if lexeme.text not in self._parameters:
                self._references.append(lexeme)
            return Reference(lexeme.text)
        try:
            terminal = self._terminal(lexeme)
        except RefusalError as error:
            if error.problems[0].category != "invalid":
                raise
            reason = error.problems[0].reason.removesuffix(".")
            is_about_regex = reason.startswith(("is ", "has "))
            raise _error(lexeme, f"this regex {reason}" if is_about_regex else reason) from None
        if not self._is_in_rule:
            return terminal
        if terminal not in self._unnamed:
            self._unnamed[terminal] = f"{excerpt(lexeme.text)} ({len(self._unnamed) + 1})"
            self._terminals[self._unnamed[terminal]] = terminal
        return Reference(self._unnamed[terminal])

    def _template_use(self, name: Lexeme, depth: int) -> Reference:
        arguments = []
        while (separator := self._next()) and separator.text in ("{", ","):
            lexeme = self._next()
            argument = lexeme and self._atom(lexeme, depth + 1)
            if not isinstance(argument, Reference):
                raise _error(name, "a template takes names, strings and regexes")
            arguments.append(argument.name)
        if not separator or separator.text != "}":
            raise _error(name, "this template's brace is never closed")
        return self._templates.use(name.text, arguments, name.line)

    def _terminal(self, lexeme: Lexeme) -> Expression:
        kind, text, _ = lexeme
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
