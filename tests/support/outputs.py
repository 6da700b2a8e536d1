"""Random outputs of a schema, parsed for a validator to judge."""

import json

from jsonschema import Draft202012Validator, validators

from vllm_structured_plugin.common.constraint import Change

_LONGEST = 60  # bytes


def random_values(language, rng, attempts):
    """Less those that run too long, or hold a number too large for a float, such as 1e999."""
    for _ in range(attempts):
        text = language.sample(rng, _LONGEST)
        if text is None:
            continue
        value = json.loads(text)
        if "Infinity" not in json.dumps(value):
            yield value


def _one_of_as_any_of(validator, branches, instance, schema):
    return Draft202012Validator.VALIDATORS["anyOf"](validator, branches, instance, schema)


_Lenient = validators.extend(Draft202012Validator, {"oneOf": _one_of_as_any_of})


def is_valid_as_read(language, schema, value):
    """Where the intended reading says that it has read a `oneOf` as an `anyOf`, that may hold."""
    if Draft202012Validator(schema).is_valid(value):
        return True
    return Change.OVERLAP in language.changes and _Lenient(schema).is_valid(value)
