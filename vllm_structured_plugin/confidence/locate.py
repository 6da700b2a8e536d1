"""Finds an answer's values in the text of the tokens.

That text also has the reasoning, the syntax of tool calls and the repeats that were dropped, and a
tool parser may have spelled the answer anew. So values are compared, not texts. The search runs
backwards, since a model that reasons often writes its answer there first.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate

from vllm_structured_plugin.common.errors import OptionError
from vllm_structured_plugin.confidence import spans
from vllm_structured_plugin.confidence.replies import Reply
from vllm_structured_plugin.confidence.spans import Form, Span

_END_OF_REASONING = re.compile(r"</[^<>\s]+>|<[^<>\s]*\|>|\[/[A-Z]+\]")  # as </think> and [/THINK]
# A stop token's name may have digits, so it is passed over as a whole.
_TOKEN_NAME_OR_WORD = re.compile(r"<[^<>\s]*>|-?[0-9][-+.0-9eE]*|[a-z]+")
# What may stand between an argument's name and its value, where a call is not in JSON: the rest of
# the name's tag, further tags, and a sign.
_AFTER_NAME = r"""["']?(?:[^<>\n]{0,40}>)?(?:\s*<[^<>]{1,40}>)*?\s*(?:[=:]\s*(?:<[^<>]{1,40}>)?)?"""


def find(reply: Reply, answer: str | None = None, *, may_be_json: bool = True) -> Span:
    """Return the answer's values, with their places in `reply.text`. Raises OptionError."""
    is_given = answer is not None
    if answer is None:
        answer = reply.arguments[0] if reply.arguments else reply.content
    if answer in reply.arguments:
        found = find_calls(reply)[reply.arguments.index(answer)]
    elif may_be_json and (parsed := _json_at_end(answer)):
        text = reply.text
        found = _find_parsed(parsed, text, len(text))
    elif not is_given and (reply.is_cut or not answer.strip()):
        # That is how a tool call arrives that was cut off.
        raise OptionError("The reply has no whole answer or call. Raise max_tokens.")
    else:
        found = _find_text(answer, reply)
    if found is None:
        raise OptionError("The answer is not in the text of the reply's logprobs.")
    return found


def find_calls(reply: Reply) -> list[Span | None]:
    """Return the arguments of each tool call, or None for those that cannot be found."""
    text = reply.text
    limit = len(text)
    calls: list[Span | None] = []
    for arguments in reversed(reply.arguments):
        parsed = spans.parse(arguments)
        found = parsed and _find_parsed(parsed, text, limit)
        calls.append(found)
        limit = found.start if found else limit
    return calls[::-1]


def _json_at_end(answer: str) -> Span | None:
    """Parse an answer that is JSON, perhaps after reasoning that no parser has taken out."""
    for start in (0, *(marker.end() for marker in _END_OF_REASONING.finditer(answer))):
        parsed = spans.parse(answer, start)
        if parsed and not answer[parsed.end :].strip():
            return parsed
    return None


def _find_parsed(answer: Span, text: str, limit: int) -> Span | None:
    """Find it as JSON, or else in a tool call's own notation."""
    return _find_json(answer, text, limit) or _find_arguments(answer, text, limit)


def _find_json(answer: Span, text: str, limit: int) -> Span | None:
    opening = {"object": "{", "array": "[", "string": '"'}.get(answer.form)
    if opening is None:
        return _find_word(answer, text, limit)
    start = limit
    while (start := text.rfind(opening, 0, start)) >= 0:
        written = spans.parse(text, start)
        if written and (matched := _matched(answer, written)):
            return matched
    return None


def _find_word(answer: Span, text: str, limit: int) -> Span | None:
    for word in reversed(list(_TOKEN_NAME_OR_WORD.finditer(text, 0, limit))):
        written = spans.parse(text, word.start())
        if written and (matched := _matched(answer, written)):
            return matched
    return None


def _matched(answer: Span, written: Span) -> Span | None:
    """Return what was written, less its repeats, if that is the answer."""
    if answer.form != written.form:
        return None
    if answer.form == "object":
        members = _matched_members(answer, written)
    elif answer.form == "array":
        members = _matched_items(answer, written)
    else:
        return replace(written, value=answer.value) if _are_equal(answer, written) else None
    return None if members is None else replace(written, value=answer.value, members=members)


def _are_equal(answer: Span, written: Span) -> bool:
    if answer.form == "string" and ("\ufffd" in written.value or not answer.is_whole):
        # vLLM cannot always put together a character that lies in several tokens.
        return _ascii_part(written.value).startswith(_ascii_part(answer.value))
    are_both_booleans = isinstance(answer.value, bool) == isinstance(written.value, bool)
    return are_both_booleans and bool(answer.value == written.value)


def _ascii_part(text: str) -> bytes:
    return text.encode("ascii", errors="ignore")


def _matched_members(answer: Span, written: Span) -> list[tuple[str | int, Span]] | None:
    wanted = dict(answer.members)
    members: dict[str | int, Span] = {}
    for key, member in written.members:
        if key in wanted and key not in members and (matched := _matched(wanted[key], member)):
            members[key] = matched
    has_same_keys = members.keys() == wanted.keys() == dict(written.members).keys()
    return list(members.items()) if has_same_keys else None


def _matched_items(answer: Span, written: Span) -> list[tuple[str | int, Span]] | None:
    wanted = [item for _, item in answer.members]
    items: list[Span] = []
    for _, item in written.members:
        if len(items) < len(wanted) and (matched := _matched(wanted[len(items)], item)):
            items.append(matched)
        elif item.is_whole and not any(_matched(kept, item) for kept in wanted[: len(items)]):
            return None  # it is no repeat either
    return list(enumerate(items)) if len(items) == len(wanted) else None


def _find_arguments(answer: Span, text: str, limit: int) -> Span | None:
    """Find a call that is written in XML or Python. What cannot be found is left out."""
    if answer.form != "object":
        return None
    members: list[tuple[str | int, Span]] = []
    start = limit
    for name, argument in reversed(answer.members):
        if place := next(_argument_places(str(name), argument, text[:start]), None):
            start, found = place
            members.insert(0, (name, found))
    if answer.members and not members:
        return None
    return Span("text", answer.value, start, start, start, members=members)


def _argument_places(name: str, argument: Span, text: str) -> Iterator[tuple[int, Span]]:
    """Yield where the name stands before the value, and the value's span, from last to first."""
    value = argument.value
    if argument.form in ("object", "array"):
        spelling = r"[{\[]"
    elif argument.form == "string":
        escaped = json.dumps(value, ensure_ascii=False)[1:-1]
        spelling = f"{re.escape(value.strip())}|{re.escape(escaped)}"
    else:
        spelling = f"{re.escape(json.dumps(value))}|{re.escape(repr(value))}"
    pattern = rf"""(?<!\w){re.escape(name)}(?!\w){_AFTER_NAME}["']?({spelling})"""
    for place in reversed(list(re.finditer(pattern, text))):
        start, end = place.span(1)
        if argument.form not in ("object", "array"):
            form: Form = "word" if argument.form == "word" else "text"
            yield place.start(), Span(form, value, start, end, spans.before_blanks(text, start))
        elif (written := spans.parse(text, start)) and (matched := _matched(argument, written)):
            yield place.start(), matched


def _find_text(answer: str, reply: Reply) -> Span | None:
    """Find the answer to a `choice`, a regex or a grammar."""
    text, wanted = reply.text, answer.strip()
    edges = {0, *accumulate(len(token.written.text) for token in reply.tokens)}
    starts = [place.start() for place in re.finditer(f"(?={re.escape(wanted)})", text)]
    if not wanted or not starts:
        return None

    def fills_its_tokens(start: int) -> bool:
        has_own_start = not edges.isdisjoint(range(spans.before_blanks(text, start), start + 1))
        return has_own_start and start + len(wanted) in edges

    # A short answer may also be a part of the stop token's name.
    start = max(starts, key=lambda start: (fills_its_tokens(start), start))
    return Span("text", answer, start, start + len(wanted), spans.before_blanks(text, start))
