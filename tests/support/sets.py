"""Schemas whose entries must differ, and a judge that also minds a repeated key."""

import json

from jsonschema import Draft202012Validator

TEXT = {"type": "string"}
FLAG = {"type": "boolean"}


def set_of(items, **keywords):
    return {"type": "array", "items": items, "uniqueItems": True, **keywords}


def map_of(values, **keywords):
    return {"type": "object", "additionalProperties": values, **keywords}


def between(low, high, kind="integer"):
    return {"type": kind, "minimum": low, "maximum": high}


def _without_repeats(pairs):
    if len(dict(pairs)) < len(pairs):
        raise ValueError("a key repeats")
    return dict(pairs)


def is_valid(schema, text):
    try:
        value = json.loads(text, object_pairs_hook=_without_repeats)
    except ValueError:
        return False
    return Draft202012Validator(schema).is_valid(value)
