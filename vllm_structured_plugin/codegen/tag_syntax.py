"""Checks a structural tag, in either form, and returns the format that it describes."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from vllm_structured_plugin.errors import Problem, RefusalError

_Field = tuple[Callable[[Any], bool], str]


def _list_of(test: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(map(test, value))


def _is(*kinds: type) -> Callable[[Any], bool]:
    return lambda value: type(value) in kinds


def _is_count(value: Any) -> bool:
    return type(value) is int and value >= 0


def _is_word(value: Any) -> bool:
    return isinstance(value, str) and bool(value)


def _rules(head: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return _list_of(lambda rule: isinstance(rule, list) and len(rule) == 2 and head(rule[0]))


_TEXT: _Field = (_is(str), "a string")
_FLAG: _Field = (_is(bool), "true or false")
_WORDS: _Field = (_list_of(_is_word), "a list of strings that are not empty")
_TOKENS: _Field = (_list_of(_is(int, str)), "a list of tokens")
_LIMIT: _Field = (_is_count, "an integer, 0 or more")
_FORMAT: _Field = (_is(dict), "a format")
_FORMATS: _Field = (lambda value: bool(value) and isinstance(value, list), "a list of formats")
_SCHEMA: _Field = (_is(dict, bool), "a JSON Schema")
_REPEATS = {"at_least_one?": _FLAG, "stop_after_first?": _FLAG}

# The fields of each type of format. A question mark makes one optional.
FIELDS: dict[str, dict[str, _Field]] = {
    "const_string": {"value": _TEXT},
    "json_schema": {
        "json_schema": _SCHEMA,
        "style?": _TEXT,
        "any_order?": _FLAG,
        "max_whitespace_cnt?": _LIMIT,
        "excludes?": _WORDS,
    },
    "qwen_xml_parameter": {"json_schema": _SCHEMA},
    "any_text": {"excludes?": _WORDS, "max_tokens?": _LIMIT, "max_chars?": _LIMIT},
    "regex": {"pattern": _TEXT},
    "grammar": {"grammar": _TEXT, "syntax?": (("ebnf", "lark").__contains__, '"ebnf" or "lark"')},
    "sequence": {"elements": _FORMATS},
    "or": {"elements": _FORMATS},
    "optional": {"content": _FORMAT},
    "plus": {"content": _FORMAT},
    "star": {"content": _FORMAT},
    "repeat": {"content": _FORMAT, "min": _LIMIT, "max": (_is(int), "an integer")},
    "tag": {
        "begin": (_is(str, dict), "a string or a token format"),
        "content": _FORMAT,
        "end": (
            lambda value: _is(str, dict)(value) or (bool(value) and _list_of(_is(str))(value)),
            "a string, a list of strings or a token format",
        ),
    },
    "triggered_tags": {"triggers": _WORDS, "tags": _FORMATS, "excludes?": _WORDS, **_REPEATS},
    "tags_with_separator": {"tags": _FORMATS, "separator": _TEXT, **_REPEATS},
    "dispatch": {
        "rules": (_rules(_is_word), "a list of [trigger, format] pairs"),
        "loop?": _FLAG,
        "excludes?": _WORDS,
    },
    "token": {"token": (_is(int, str), "a token")},
    "exclude_token": {"exclude_tokens?": _TOKENS},
    "any_tokens": {"exclude_tokens?": _TOKENS, "max_tokens?": _LIMIT},
    "token_triggered_tags": {
        "trigger_tokens": _TOKENS,
        "tags": _FORMATS,
        "exclude_tokens?": _TOKENS,
        **_REPEATS,
    },
    "token_dispatch": {
        "rules": (_rules(_is(int, str)), "a list of [token, format] pairs"),
        "loop?": _FLAG,
        "exclude_tokens?": _TOKENS,
    },
}


@dataclass
class Format:
    fields: dict[str, Any]  # as the user gave them
    pointer: str
    children: list[Format]
    schema_field: str = "json_schema"

    @property
    def kind(self) -> str:
        return str(self.fields["type"])

    def walk(self) -> Iterator[Format]:
        yield self
        for child in self.children:
            yield from child.walk()

    def invalid(self, keyword: str, reason: str) -> RefusalError:
        return RefusalError(Problem("invalid", reason, self.pointer, keyword))


def parse(tag: Any) -> Format:
    if isinstance(tag, dict) and "structures" in tag:
        return _legacy(tag)
    _check(tag, "", {"format": _FORMAT})
    return _format(tag["format"], "/format")


def _legacy(tag: dict[str, Any]) -> Format:
    _check(tag, "", {"structures": _FORMATS, "triggers": _WORDS})
    tags = []
    for index, structure in enumerate(tag["structures"]):
        pointer = f"/structures/{index}"
        schema_form: _Field = (_is(dict, bool, str), "a JSON Schema")
        _check(structure, pointer, {"begin": _TEXT, "schema?": schema_form, "end": _TEXT})
        schema = structure.get("schema", True)
        try:
            schema = json.loads(schema) if isinstance(schema, str) else schema
        except ValueError as error:
            raise RefusalError(
                Problem("invalid", f"is not JSON: {error}.", pointer, "schema")
            ) from None
        content = Format({"type": "json_schema", "json_schema": schema}, pointer, [], "schema")
        fields = {"begin": structure["begin"], "content": content.fields, "end": structure["end"]}
        tags.append(Format({"type": "tag", **fields}, pointer, [content]))
    fields = {"triggers": tag["triggers"], "tags": [child.fields for child in tags]}
    return Format({"type": "triggered_tags", **fields}, "", tags)


def _format(fields: Any, pointer: str, only: str | None = None) -> Format:
    kinds = [only] if only else list(FIELDS)
    if isinstance(fields, dict) and (only or "begin" in fields):
        fields.setdefault("type", "tag")
    if not isinstance(fields, dict) or fields.get("type") not in kinds:
        raise RefusalError(
            Problem("invalid", f"must be one of {', '.join(kinds)}.", pointer, "type")
        )
    _check(fields, pointer, FIELDS[fields["type"]])
    if fields["type"] == "qwen_xml_parameter":  # the old name
        fields.update(type="json_schema", style="qwen_xml")
    children = [_format(fields["content"], f"{pointer}/content")] if "content" in fields else []
    for name, kind in (("elements", None), ("tags", "tag")):
        for index, child in enumerate(fields.get(name, ())):
            children.append(_format(child, f"{pointer}/{name}/{index}", kind))
    for index, (_, child) in enumerate(fields.get("rules", ())):
        children.append(_format(child, f"{pointer}/rules/{index}/1"))
    return Format(fields, pointer, children)


def _check(fields: Any, pointer: str, expected: dict[str, _Field]) -> None:
    if not isinstance(fields, dict):
        raise RefusalError(Problem("invalid", "must be an object.", pointer))
    for name in [name for name, value in fields.items() if value is None]:
        del fields[name]
    for name, (fits, wanted) in expected.items():
        key = name.removesuffix("?")
        if not (fits(fields[key]) if key in fields else key != name):
            raise RefusalError(Problem("invalid", f"must be {wanted}.", pointer, key))
    known = [name.removesuffix("?") for name in expected]
    for key in fields:
        if key != "type" and key not in known:
            reason = f"is not a field here. These are: {', '.join(known)}."
            raise RefusalError(Problem("invalid", reason, pointer, key))
