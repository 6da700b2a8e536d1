"""A small extraction task for the real engine."""

import json

import jsonschema

from harness.text import record

PERSON = record(
    name={"type": "string", "maxLength": 12},
    age={"type": "integer", "minimum": 0, "maximum": 120},
)
PROMPTS = [
    f"Extract the person as JSON. {text}"
    for text in (
        "Ines Duarte is 41.",
        "Ravi Nair, aged 29, drives a bus.",
        "Hana (52) is a dentist.",
    )
]


def is_person(text):
    return jsonschema.Draft202012Validator(PERSON).is_valid(json.loads(text))
