"""Turn a structural tag's JSON, in either form, into a checked tree of formats.

A new type of format needs a row in `FIELDS`, and a case in `tags`.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass

from vllm_structured_plugin.common.errors import Problem, RefusalError
from vllm_structured_plugin.common.json_types import Json, JsonObject
from vllm_structured_plugin.compiler.schema.keywords import Syntax, Test, list_of


def _is(*types: type) -> Test:
    """Test for the exact type, so that `true` is no integer."""
    return lambda value: type(value) in types


def _pairs_that_begin(test: Test) -> Test:
    return list_of(lambda pair: isinstance(pair, list) and len(pair) == 2 and test(pair[0]))


def _is_word(value: Json) -> bool:
    return isinstance(value, str) and value != ""


def _is_filled_list(value: Json) -> bool:
    return isinstance(value, list) and value != []


def _is_end(value: Json) -> bool:
    return list_of(_is(str))(value) if _is_filled_list(value) else isinstance(value, str | dict)


_is_token = _is(int, str)  # its id or its text

_TEXT = Syntax(_is(str), "a string")
_FLAG = Syntax(_is(bool), "true or false")
_WORDS = Syntax(list_of(_is_word), "a list of strings that are not empty")
_TOKENS = Syntax(list_of(_is_token), "a list of tokens")
_COUNT = Syntax(lambda value: type(value) is int and value >= 0, "an integer, 0 or more")
_FORMAT = Syntax(_is(dict), "a format")
_FORMATS = Syntax(_is_filled_list, "a list of formats")
_SCHEMA = Syntax(_is(dict, bool), "a JSON Schema")
_SYNTAX = Syntax(lambda value: value in ("ebnf", "lark"), '"ebnf" or "lark"')
_HOW_OFTEN = {"at_least_one?": _FLAG, "stop_after_first?": _FLAG}

# The fields of each type of format. A question mark makes one optional.
FIELDS: dict[str, dict[str, Syntax]] = {
    "const_string": {"value": _TEXT},
    "json_schema": {
        "json_schema": _SCHEMA,
        "style?": _TEXT,
        "any_order?": _FLAG,
        "max_whitespace_cnt?": _COUNT,
        "excludes?": _WORDS,
    },
    "qwen_xml_parameter": {"json_schema": _SCHEMA},
    "any_text": {
        "excludes?": _WORDS,
        "max_tokens?": _COUNT,
        "max_chars?": _COUNT,
        "pattern?": _TEXT,
    },
    "regex": {"pattern": _TEXT},
    "grammar": {"grammar": _TEXT, "syntax?": _SYNTAX},
    "sequence": {"elements": _FORMATS},
    "or": {"elements": _FORMATS},
    "optional": {"content": _FORMAT},
    "plus": {"content": _FORMAT},
    "star": {"content": _FORMAT},
    "repeat": {"content": _FORMAT, "min": _COUNT, "max": Syntax(_is(int), "an integer")},
    "tag": {
        "begin": Syntax(_is(str, dict), "a string or a token format"),
        "content": _FORMAT,
        "end": Syntax(_is_end, "a string, a list of strings or a token format"),
    },
    "triggered_tags": {"triggers": _WORDS, "tags": _FORMATS, "excludes?": _WORDS, **_HOW_OFTEN},
    "tags_with_separator": {"tags": _FORMATS, "separator": _TEXT, **_HOW_OFTEN},
    "dispatch": {
        "rules": Syntax(_pairs_that_begin(_is_word), "a list of [trigger, format] pairs"),
        "loop?": _FLAG,
        "excludes?": _WORDS,
    },
    "token": {"token": Syntax(_is_token, "a token")},
    "exclude_token": {"exclude_tokens?": _TOKENS},
    "any_tokens": {"exclude_tokens?": _TOKENS, "max_tokens?": _COUNT},
    "token_triggered_tags": {
        "trigger_tokens": _TOKENS,
        "tags": _FORMATS,
        "exclude_tokens?": _TOKENS,
        **_HOW_OFTEN,
    },
    "token_dispatch": {
        "rules": Syntax(_pairs_that_begin(_is_token), "a list of [token, format] pairs"),
        "loop?": _FLAG,
        "exclude_tokens?": _TOKENS,
    },
}
# One of the "structures" of the older form, whose schema may also be a JSON text.
_STRUCTURE_FIELDS = {
    "begin": _TEXT,
    "schema?": Syntax(_is(dict, bool, str), "a JSON Schema"),
    "end": _TEXT,
}


@dataclass
class Format:
    """A format is one part of a tag. A child's `fields` is the same object as in its parent's."""

    fields: JsonObject  # as the client gave them, less nulls and old names
    pointer: str  # to it, in the client's tag
    children: list[Format]
    schema_field: str = "json_schema"  # what the client's tag calls that field

    @property
    def kind(self) -> str:
        return str(self.fields["type"])

    def walk(self) -> Iterator[Format]:
        yield self
        for child in self.children:
            yield from child.walk()

    def invalid(self, keyword: str, reason: str) -> RefusalError:
        return _invalid(self.pointer, keyword, reason)


def parse(tag: Json) -> Format:
    """Return the tag's tree, or raise RefusalError. This changes the JSON in place."""
    if isinstance(tag, dict) and "structures" in tag:
        return _older_form(tag)
    _check(tag, "", {"format": _FORMAT})
    return _format(tag["format"], "/format")


def _older_form(tag: JsonObject) -> Format:
    """Read `structures` and `triggers`, which mean the same as `triggered_tags`."""
    _check(tag, "", {"structures": _FORMATS, "triggers": _WORDS})
    tags = [
        _structure(structure, f"/structures/{index}")
        for index, structure in enumerate(tag["structures"])
    ]
    fields = {
        "type": "triggered_tags",
        "triggers": tag["triggers"],
        "tags": [child.fields for child in tags],
    }
    return Format(fields, pointer="", children=tags)


def _structure(structure: Json, pointer: str) -> Format:
    _check(structure, pointer, _STRUCTURE_FIELDS)
    schema = structure.get("schema", True)
    if isinstance(schema, str):
        try:
            schema = json.loads(schema)
        except ValueError as error:
            raise _invalid(pointer, "schema", f"is not JSON: {error}.") from None
    content = Format(
        {"type": "json_schema", "json_schema": schema}, pointer, children=[], schema_field="schema"
    )
    fields = {
        "type": "tag",
        "begin": structure["begin"],
        "content": content.fields,
        "end": structure["end"],
    }
    return Format(fields, pointer, children=[content])


def _format(fields: Json, pointer: str, *, only: str | None = None) -> Format:
    kinds = [only] if only else list(FIELDS)
    if isinstance(fields, dict) and (only or "begin" in fields):
        fields.setdefault("type", only or "tag")
    if not isinstance(fields, dict) or fields.get("type") not in kinds:
        raise _invalid(pointer, "type", f"must be one of {', '.join(kinds)}.")
    _check(fields, pointer, FIELDS[fields["type"]])
    if fields["type"] == "qwen_xml_parameter":  # the old name
        fields.update(type="json_schema", style="qwen_xml")

    for edge in ("begin", "end"):
        if isinstance(fields.get(edge), dict):
            _format(fields[edge], f"{pointer}/{edge}", only="token")
    children = []
    if "content" in fields:
        children.append(_format(fields["content"], f"{pointer}/content"))
    for index, element in enumerate(fields.get("elements", ())):
        children.append(_format(element, f"{pointer}/elements/{index}"))
    for index, tag in enumerate(fields.get("tags", ())):
        children.append(_format(tag, f"{pointer}/tags/{index}", only="tag"))
    for index, (_, content) in enumerate(fields.get("rules", ())):
        children.append(_format(content, f"{pointer}/rules/{index}/1"))
    return Format(fields, pointer, children)


def _check(fields: Json, pointer: str, expected: dict[str, Syntax]) -> None:
    """Check the fields, and remove those that are null, since they count as left out."""
    if not isinstance(fields, dict):
        raise RefusalError(Problem("invalid", "must be an object.", pointer))
    for name in [name for name, value in fields.items() if value is None]:
        del fields[name]
    known = []
    for declared, field in expected.items():
        name = declared.removesuffix("?")
        known.append(name)
        is_valid = field.is_well_formed(fields[name]) if name in fields else declared.endswith("?")
        if not is_valid:
            raise _invalid(pointer, name, f"must be {field.description}.")
    for name in fields:
        if name != "type" and name not in known:
            raise _invalid(pointer, name, f"is not a field here. These are: {', '.join(known)}.")


def _invalid(pointer: str, keyword: str, reason: str) -> RefusalError:
    return RefusalError(Problem("invalid", reason, pointer, keyword))
