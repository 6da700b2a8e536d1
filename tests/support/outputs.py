"""Random outputs of a schema, parsed for a validator to judge."""

import json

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
