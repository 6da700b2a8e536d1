"""Expand xgrammar's macros into plain GBNF rules."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from vllm_structured_plugin.compiler.emit import free_text
from vllm_structured_plugin.compiler.grammar.tree import (
    Expression,
    Items,
    Reference,
    Tokens,
    add_rule,
)
from vllm_structured_plugin.compiler.regex import automata, charset, regex, wide_escapes
from vllm_structured_plugin.compiler.regex.dialect import Dialect
from vllm_structured_plugin.compiler.regex.expressions import Characters, Group, Repeat

Value: TypeAlias = "str | bool | int | Reference | tuple[Value, ...]"

# How each is called, for a refusal.
USAGE = {
    "Regex": 'Regex("pattern", flags="is", json_string=false)',
    "Substring": 'Substring("chunk", ...)',
    "TagDispatch": 'TagDispatch(("trigger", rule), ..., excludes=(...), loop_after_dispatch=true)',
    "Token": "Token(id, ...)",
    "ExcludeToken": "ExcludeToken(id, ...)",
    "TokenTagDispatch": "TokenTagDispatch((7, rule), ..., excludes=(8), loop_after_dispatch=true)",
}
_UNESCAPED_IN_JSON = charset.subtract(((0x20, charset.LAST),), charset.of('"\\'))


class Macro(NamedTuple):
    name: str
    arguments: list[Value]
    named: dict[str, Value]


def expand(macro: Macro, rules: dict[str, Expression]) -> Expression | None:
    """Expand the macro and add its rules. Return None if it does not take such arguments."""
    match macro.name:
        case "Regex":
            return _regex(macro, rules)
        case "Substring":
            return _substring(macro, rules)
        case "TagDispatch":
            return _tag_dispatch(macro, rules)
        case "TokenTagDispatch":
            return _token_dispatch(macro)
    ids = _ids(macro.arguments)
    return None if ids is None or macro.named else Tokens(ids, macro.name == "ExcludeToken")


def _ids(values: Sequence[Value]) -> tuple[int, ...] | None:
    ids = tuple(value for value in values if type(value) is int)  # and no bool
    return ids if len(ids) == len(values) else None


def _dispatch_settings(macro: Macro) -> tuple[tuple[Value, ...], bool] | None:
    """Return what the free text excludes, and whether it goes on after a rule."""
    defaults: dict[str, Value] = {"excludes": (), "loop_after_dispatch": True}
    match defaults | macro.named:
        case {"excludes": tuple(given), "loop_after_dispatch": bool(loops), **others} if not others:
            return given, loops
    return None


def _token_dispatch(macro: Macro) -> Expression | None:
    settings = _dispatch_settings(macro)
    if settings is None or (excluded := _ids(settings[0])) is None:
        return None
    calls: list[Items] = []
    for argument in macro.arguments:
        match argument:
            case (int(trigger), Reference() as rule):
                calls.append((Tokens((trigger,)), rule))
                excluded += (trigger,)
            case _:
                return None
    other = Tokens(excluded, is_negated=True)
    _, loops = settings
    if loops:
        return Repeat(Group(((other,), *calls)), min_count=0, max_count=None)
    return Group(((Repeat(other, min_count=0, max_count=None), Group(((), *calls))),))


def _regex(macro: Macro, rules: dict[str, Expression]) -> Expression | None:
    defaults: dict[str, Value] = {"flags": "s", "json_string": False}
    match macro.arguments, defaults | macro.named:
        case [str(pattern)], {"flags": str(flags), "json_string": bool(in_json), **others} if (
            not others and set(flags) <= set("isu")
        ):
            # To xgrammar \w and \s are ASCII, with "u" too.
            with_flags = f"(?a{flags.replace('u', '')}){wide_escapes.repaired(pattern)}"
        case _:
            return None
    graph = regex.automaton(with_flags, Dialect.PYTHON, fullmatch=True)
    nodes = [add_rule(rules) for _ in graph.edges]
    for node, edges, accepts in zip(nodes, graph.edges, graph.accepting, strict=True):
        options: list[Items] = [()] if accepts else []
        for chars, target in edges:
            allowed = charset.intersect(chars, _UNESCAPED_IN_JSON) if in_json else chars
            options.append((Characters(allowed), nodes[target]))
        rules[node.name] = Group(tuple(options))
    return nodes[0]


def _substring(macro: Macro, rules: dict[str, Expression]) -> Expression | None:
    """Match any run of adjacent chunks, which may be empty."""
    if macro.named:
        return None
    starts: list[Items] = []
    rest: Items = ()
    for chunk in reversed(macro.arguments):
        if not isinstance(chunk, str):
            return None
        starts.append((chunk.encode(), *rest))
        rest = (add_rule(rules, Group(((), starts[-1]))),)
    return Group(((), *starts))


def _tag_dispatch(macro: Macro, rules: dict[str, Expression]) -> Expression | None:
    settings = _dispatch_settings(macro)
    if settings is None:
        return None
    given, loops = settings
    excludes = [text for text in given if isinstance(text, str) and text]
    if len(excludes) < len(given):
        return None
    triggers: dict[str, list[Reference]] = {}
    for argument in macro.arguments:
        match argument:
            case (str(trigger), Reference() as rule) if trigger:
                triggers.setdefault(trigger, []).append(rule)
            case _:
                return None
    return _free_text(triggers, excludes, rules, loops=loops)


def _free_text(
    triggers: dict[str, list[Reference]],
    excludes: list[str],
    rules: dict[str, Expression],
    *,
    loops: bool,
) -> Expression:
    """Add a rule for each node of the automaton that `free_text` would write."""
    nodes = free_text.aho_corasick([*triggers, *excludes])
    root = nodes[0]
    names = {node: add_rule(rules) for node in nodes}
    again: Items = (names[root],) if loops else ()

    def options(node: free_text.Node[str]) -> Iterator[Items]:
        if node.matches:
            for text in node.matches:
                yield from ((rule, *again) for rule in triggers.get("".join(text), ()))
            return
        yield ()
        for chars, target in automata.grouped(free_text.edges(node, root)):
            yield Characters(chars), names[target]
        if node is root:  # only a literal may be spelled by a special token
            for trigger in triggers:
                if end := free_text.after(root, trigger):
                    yield trigger.encode(), names[end]

    for node, name in names.items():
        rules[name.name] = Group(tuple(options(node)))
    return names[root]
