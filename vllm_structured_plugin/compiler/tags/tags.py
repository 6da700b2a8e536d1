"""Turn a structural tag's tree of formats into a program.

A tag describes a whole output: free text, literal markup, and parts that follow a schema, a regex
or a grammar. One that this file cannot write goes to xgrammar instead.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import NamedTuple

from vllm_structured_plugin.common import marks
from vllm_structured_plugin.common.compile_limits import Limits
from vllm_structured_plugin.common.constraint import JsonStyle
from vllm_structured_plugin.common.meter import spend
from vllm_structured_plugin.common.vocabulary import Vocabulary
from vllm_structured_plugin.compiler.emit import free_text, gbnf, patterns, regular, schemas
from vllm_structured_plugin.compiler.emit.tokens import Name, TokenWriter
from vllm_structured_plugin.compiler.grammar import lark_syntax
from vllm_structured_plugin.compiler.regex import automata, regex
from vllm_structured_plugin.compiler.regex.automata import Automaton
from vllm_structured_plugin.compiler.regex.dialect import Dialect
from vllm_structured_plugin.compiler.regex.regex import Language
from vllm_structured_plugin.compiler.tags.parts import bounds, located, style_of, within
from vllm_structured_plugin.compiler.tags.tag_syntax import Format
from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.program.instructions import Address
from vllm_structured_plugin.program.program import Program


class _Ends(NamedTuple):
    """These close the enclosing tag, so its free text cannot hold them."""

    texts: tuple[str, ...] = ()
    tokens: tuple[Name, ...] = ()
    role: int = op.PROSE  # of that text


_OUTSIDE_TAGS = _Ends(role=op.TEXT)


class _Opening(NamedTuple):
    """An opening is a format's first markup, not yet written, and where to go on after it."""

    text: bytes
    then: Address


def for_tag(
    root: Format, style: JsonStyle, limits: Limits, vocabulary: Vocabulary
) -> schemas.Linked:
    """Compile a tag that `is_supported`."""
    linker = schemas.Linker(limits)
    has_tools = any(marks.tool_of(part.fields.get("json_schema")) for part in root.walk())
    writer = _Writer(linker, style, vocabulary, is_for_parser=has_tools)
    return linker.finish(writer.write(root, _OUTSIDE_TAGS, linker.asm.done))


def _excludes(text: Format, ends: _Ends) -> list[str]:
    return [*text.fields.get("excludes", ()), *filter(None, ends.texts)]


class _Writer:
    def __init__(
        self,
        linker: schemas.Linker,
        style: JsonStyle,
        vocabulary: Vocabulary,
        *,
        is_for_parser: bool,
    ) -> None:
        self._linker = linker
        self._asm = linker.asm
        self._style = style
        self._vocabulary = vocabulary
        self._tokens = TokenWriter(linker.asm, vocabulary)
        self._markup = self._tokens.markup if is_for_parser else partial(linker.asm.trie, op.MARKUP)
        # A list of tools repeats these for each tool.
        self._tries: dict[tuple[_Opening, ...], Address] = {}
        self._rules: dict[tuple[str, str], Address] = {}  # of regexes and grammars

    def write(self, part: Format, ends: _Ends, then: Address) -> Address:
        asm = self._asm
        match part.kind:
            case "const_string" | "tag" | "sequence" | "or":
                return self._any_of(self._openings(part, ends, then))
            case "json_schema":
                return self._schema(part, then)
            case "regex":
                return asm.call(self._rule(part, "pattern", patterns.for_regex), then)
            case "grammar" if part.fields.get("syntax") == "lark":
                return asm.call(self._lark(part), then)
            case "grammar":
                translate = partial(gbnf.for_grammar, vocabulary=self._vocabulary)
                return asm.call(self._rule(part, "grammar", translate), then)
            case "any_text" if part.fields.keys() & {"max_chars", "pattern"}:
                return self._limited_text(part, ends, then)
            case "any_text":
                return self._free_text(part, {}, ends, then)
            case "optional" | "plus" | "star" | "repeat":
                body = partial(self.write, part.children[0], ends)
                return asm.repeat(body, *bounds(part), then)
            case "triggered_tags":
                return self._triggered_tags(part, ends, then)
            case "tags_with_separator":
                return self._tags_with_separator(part, then)
            case "dispatch":
                return self._dispatch(part, ends, then)
            case "token":
                return self._tokens.any_of([self._token(part, "token")], then)
            case "exclude_token":
                with located(part, "exclude_tokens"):
                    return self._tokens.all_but(self._excluded_tokens(part, ends), then)
            case "any_tokens":
                return self._free_tokens(part, {}, ends, then)
            case "token_triggered_tags":
                return self._token_triggered_tags(part, ends, then)
            case "token_dispatch":
                return self._token_dispatch(part, ends, then)
        raise AssertionError(f"{part.kind} is supported, and so needs a case above")

    def _openings(self, part: Format, ends: _Ends, then: Address) -> list[_Opening]:
        """Write all of the part but the markup that it starts with."""
        match part.kind:
            case "const_string":
                return [_Opening(part.fields["value"].encode(), then)]
            case "tag":
                content = self._any_of(self._content_and_end(part, then))
                if isinstance(part.fields["begin"], str):
                    return [_Opening(part.fields["begin"].encode(), content)]
                return [_Opening(b"", self._tokens.any_of([self._token(part, "begin")], content))]
            case "sequence":
                for child in reversed(part.children[1:]):
                    then = self.write(child, ends, then)
                return self._openings(part.children[0], ends, then)
            case "or":
                return self._openings_of_all(part.children, ends, then)
        return [_Opening(b"", self.write(part, ends, then))]

    def _openings_of_all(self, parts: list[Format], ends: _Ends, then: Address) -> list[_Opening]:
        return [opening for part in parts for opening in self._openings(part, ends, then)]

    def _any_of(self, openings: Iterable[_Opening]) -> Address:
        """Write the openings as a trie, so that all tools are one thread while a name is read."""
        key = tuple(openings)
        if key not in self._tries:
            self._tries[key] = self._markup(self._by_text(key))
        return self._tries[key]

    def _by_text(self, openings: Iterable[_Opening]) -> dict[bytes, Address]:
        targets: dict[bytes, Address] = {}
        for text, then in openings:
            targets[text] = self._asm.fork((targets.get(text, self._asm.fail), then))
        return targets

    def _rule(self, part: Format, field: str, translate: Callable[[str], Program]) -> Address:
        key = (field, part.fields[field])
        if key not in self._rules:
            with located(part, field):
                self._rules[key] = self._asm.link(translate(part.fields[field]))
        return self._rules[key]

    def _lark(self, part: Format) -> Address:
        locate = partial(within, part, "grammar")
        write_schema = partial(self._linker.rule, style=self._style, locate=locate)
        with located(part, "grammar"):
            rules = lark_syntax.parse(part.fields["grammar"], write_schema)
            return gbnf.write(self._asm, rules, self._vocabulary)

    def _schema(self, part: Format, then: Address) -> Address:
        rule = self._linker.rule(
            part.fields["json_schema"],
            style_of(part, self._style),
            notation=part.fields.get("style", "json"),
            locate=partial(within, part, part.schema_field),
        )
        return self._asm.call(rule, then)

    def _content_and_end(self, tag: Format, then: Address) -> list[_Opening]:
        given = tag.fields["end"]
        if isinstance(given, dict):
            ends = _Ends(tokens=(self._token(tag, "end"),))
            closing = self._tokens.any_of(ends.tokens, then)
        else:
            ends = _Ends(texts=(given,) if isinstance(given, str) else tuple(given))
            closing = self._any_of(_Opening(end.encode(), then) for end in ends.texts)
        return self._openings(tag.children[0], ends, closing)

    def _free_text(
        self, part: Format, triggers: Mapping[bytes, Address], ends: _Ends, then: Address
    ) -> Address:
        excludes = [text.encode() for text in _excludes(part, ends)]
        return self._tokens.free_text(ends.role, triggers, excludes, ends.tokens, then)

    def _limited_text(self, part: Format, ends: _Ends, then: Address) -> Address:
        if part.fields.get("max_chars") == 0 and "pattern" not in part.fields:
            return then
        markers = [text.decode(errors="replace") for text in self._tokens.markers(ends.tokens)]
        automaton: Automaton = free_text.without([*_excludes(part, ends), *markers])
        if "pattern" in part.fields:
            with located(part, "pattern"):
                matched = regex.automaton(part.fields["pattern"], Dialect.PYTHON, fullmatch=True)
            automaton = automata.intersect(automaton, matched)
        texts = Language(automaton, max_length=part.fields.get("max_chars"))
        if texts.is_empty():
            raise part.invalid("pattern", "matches no text that is allowed here.")
        rule = self._asm.link(regular.for_language(texts, ends.role))
        return self._asm.call(rule, then)

    def _triggered_tags(self, part: Format, ends: _Ends, then: Address) -> Address:
        """Write free text in which a trigger must go on as one of the tags that begin with it."""
        asm = self._asm
        text = asm.label()
        after_tag = then if part.fields.get("stop_after_first") else text
        tags = self._openings_of_all(part.children, ends, after_tag)
        rests: dict[bytes, list[_Opening]] = {  # what is left of each tag after a trigger
            trigger.encode(): [] for trigger in part.fields["triggers"]
        }
        lengths = sorted(set(map(len, rests)))
        for child, (begin, after_begin) in zip(part.children, tags, strict=True):
            starts = (begin[:length] for length in lengths[: bisect_right(lengths, len(begin))])
            triggers = [start for start in starts if start in rests]
            if not triggers:
                raise child.invalid("begin", 'must start with one of the "triggers".')
            spend(len(begin) * (len(triggers) - 1))
            for trigger in triggers:
                rests[trigger].append(_Opening(begin.removeprefix(trigger), after_begin))

        after_trigger = {trigger: self._any_of(rest) for trigger, rest in rests.items()}
        asm.bind(text, self._free_text(part, after_trigger, ends, then))
        if part.fields.get("at_least_one"):  # which also rules out text before the first
            return self._any_of(tags)
        return text

    def _tags_with_separator(self, part: Format, then: Address) -> Address:
        asm = self._asm
        again = asm.label()
        after_tag = then if part.fields.get("stop_after_first") else again
        any_tag = self._any_of(self._openings_of_all(part.children, _OUTSIDE_TAGS, after_tag))
        another = self._markup({part.fields["separator"].encode(): any_tag})
        asm.bind(again, asm.fork((another, then)))
        if part.fields.get("at_least_one"):
            return any_tag
        return asm.fork((any_tag, then))

    def _dispatch(self, part: Format, ends: _Ends, then: Address) -> Address:
        """Write free text, in which each trigger is followed by a format of its own."""
        text = self._asm.label()
        after_format = text if part.fields.get("loop", True) else then
        inner_ends = ends._replace(role=op.PROSE)  # a rule is never outside all tags
        rules = [
            _Opening(trigger.encode(), self.write(child, inner_ends, after_format))
            for (trigger, _), child in zip(part.fields["rules"], part.children, strict=True)
        ]
        return self._asm.bind(text, self._free_text(part, self._by_text(rules), ends, then))

    def _token(self, part: Format, field: str) -> Name:
        """Return the token in a field, which is its name or a token format."""
        given = part.fields[field]
        with located(part, field):
            return self._tokens.resolve(given["token"] if isinstance(given, dict) else given)

    def _listed_tokens(self, part: Format, field: str, names: Iterable[Name]) -> list[Name]:
        with located(part, field):
            return [self._tokens.resolve(name) for name in names]

    def _excluded_tokens(self, part: Format, ends: _Ends) -> list[Name]:
        given = part.fields.get("exclude_tokens", ())
        return [*self._listed_tokens(part, "exclude_tokens", given), *ends.tokens]

    def _after_tokens(self, targets: Mapping[Name, Address]) -> Address:
        return self._asm.fork(self._tokens.any_of([name], then) for name, then in targets.items())

    def _free_tokens(
        self, part: Format, triggers: Mapping[Name, Address], ends: _Ends, then: Address
    ) -> Address:
        """Write any tokens up to a trigger. As text they can have drafts, and their loops ended."""
        excluded = [*self._excluded_tokens(part, ends), *triggers]
        then = self._asm.fork((then, self._after_tokens(triggers)))
        max_tokens = part.fields.get("max_tokens")
        if max_tokens is None and all(map(self._tokens.is_marker, excluded)):
            return self._tokens.free_text(ends.role, {}, (), excluded, then)
        with located(part, "exclude_tokens"):
            return self._asm.repeat(partial(self._tokens.all_but, excluded), 0, max_tokens, then)

    def _token_triggered_tags(self, part: Format, ends: _Ends, then: Address) -> Address:
        text = self._asm.label()
        after_tag = then if part.fields.get("stop_after_first") else text
        triggers = self._listed_tokens(part, "trigger_tokens", part.fields["trigger_tokens"])
        contents: dict[Name, list[_Opening]] = {trigger: [] for trigger in triggers}
        for tag in part.children:
            begin = self._token(tag, "begin") if isinstance(tag.fields["begin"], dict) else None
            if begin is None or begin not in contents:
                raise tag.invalid("begin", 'must be a token format with one of "trigger_tokens".')
            contents[begin] += self._content_and_end(tag, after_tag)
        after_trigger = {trigger: self._any_of(rest) for trigger, rest in contents.items()}
        self._asm.bind(text, self._free_tokens(part, after_trigger, ends, then))
        return self._after_tokens(after_trigger) if part.fields.get("at_least_one") else text

    def _token_dispatch(self, part: Format, ends: _Ends, then: Address) -> Address:
        asm = self._asm
        text = asm.label()
        after_format = text if part.fields.get("loop", True) else then
        triggers = self._listed_tokens(part, "rules", (name for name, _ in part.fields["rules"]))
        after_trigger = dict.fromkeys(triggers, asm.fail)
        for trigger, child in zip(triggers, part.children, strict=True):
            rule = self.write(child, ends._replace(role=op.PROSE), after_format)
            after_trigger[trigger] = asm.fork((after_trigger[trigger], rule))
        return asm.bind(text, self._free_tokens(part, after_trigger, ends, then))
