"""Constraints with outputs that satisfy them: generated, or read from a user's file."""

import json
import random
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from harness.text import record, tag

WORDS = """amber basket canal delta engine forest garden harbour island jacket kettle ladder
meadow north orchard pepper quarry river station timber under valley window
yellow with the of and""".split()
HOT_SCHEMAS, TOOLS = 32, 8


class Job(NamedTuple):
    constraint: dict
    text: str


@contextmanager
def large_vocabulary():
    """A model folder with no weights and Tekken's 131,072 tokens."""
    import mistral_common
    from transformers.integrations.mistral import convert_tekken_tokenizer

    from harness.core import weightless

    source = Path(mistral_common.__file__).parent / "data" / "tekken_240911.json"
    with tempfile.TemporaryDirectory() as folder:
        convert_tekken_tokenizer(str(source)).save_pretrained(folder)
        yield weightless(Path(folder), 131072)


def words(rng, count):
    return " ".join(rng.choices(WORDS, k=count))


def schema(rng, fields=None, depth=0):
    """A record such as extraction and tool calls use."""
    properties = {}
    while len(properties) < (fields or 3 + depth % 2):
        kinds = [
            *[{"type": "string"}] * 4,
            {"type": "string", "maxLength": rng.choice([40, 80, 255])},
            {"type": "string", "pattern": "^[a-z]+-[0-9]+$"},
            {"type": "integer"},
            {"type": "integer", "minimum": 0, "maximum": rng.randint(10, 5000)},
            {"type": "number"},
            {"type": "boolean"},
            {"enum": rng.sample(WORDS, 4)},
            {"type": "array", "items": {"type": "string"}},
        ]
        name = words(rng, 2).replace(" ", "_")
        nested = depth < 2 and rng.random() < 0.1
        properties[name] = schema(rng, depth=depth + 1) if nested else rng.choice(kinds)
    return record(**properties)


def instance(shape, rng):
    match shape:
        case {"enum": values}:
            return rng.choice(values)
        case {"properties": properties}:
            return {name: instance(inner, rng) for name, inner in properties.items()}
        case {"items": inner}:
            return [instance(inner, rng) for _ in range(rng.randint(1, 3))]
        case {"pattern": _}:
            return f"{rng.choice(WORDS)}-{rng.randrange(999)}"
        case {"type": "string"}:
            return words(rng, rng.randint(1, 4))
        case {"type": "boolean"}:
            return rng.random() < 0.5
        case {"type": "number"}:
            return round(rng.uniform(0, 99), 2)
    return rng.randint(0, shape.get("maximum", 9999))


def job(shape, rng):
    return Job({"json": shape}, json.dumps(instance(shape, rng)))


def shared(count, rng):
    fixed = random.Random(0)
    hot = [schema(fixed, 10) for _ in range(HOT_SCHEMAS)]
    return [job(hot[index % HOT_SCHEMAS], rng) for index in range(count)]


def distinct(count, rng):
    return [job(schema(rng, 10), rng) for _ in range(count)]


def tools(count, rng):
    fixed = random.Random(0)
    shapes = [schema(fixed, 10) for _ in range(TOOLS)]
    tags = [
        {
            "type": "tag",
            "begin": f"<call:f{n}>",
            "content": {"type": "json_schema", "json_schema": shape},
            "end": "</call>",
        }
        for n, shape in enumerate(shapes)
    ]
    constraint = {
        "structural_tag": json.dumps(
            tag({"type": "triggered_tags", "triggers": ["<call:"], "tags": tags})
        )
    }
    calls = (f"<call:f{n % TOOLS}>{job(shapes[n % TOOLS], rng).text}</call>" for n in range(count))
    return [Job(constraint, f"{words(rng, 8)} {call}") for call in calls]


def regexes(count, rng):
    constraint = {"regex": r"[a-z ]+: [0-9]{1,4}(, [a-z ]+: [0-9]{1,4})*"}
    lines = (
        ", ".join(f"{words(rng, 3)}: {rng.randrange(9999)}" for _ in range(6)) for _ in range(count)
    )
    return [Job(constraint, line) for line in lines]


def from_file(path):
    """Each line is {"schema": ..., "output": ...}; the output is a JSON value or its text."""
    jobs = []
    for number, line in enumerate(Path(path).read_text(encoding="utf-8-sig").split("\n"), 1):
        if not line.strip():
            continue
        try:
            entry = json.loads(line)
            output = entry["output"]
            text = output if isinstance(output, str) else json.dumps(output, ensure_ascii=False)
            jobs.append(Job({"json": entry["schema"]}, text))
        except (ValueError, KeyError, TypeError) as error:
            raise SystemExit(
                f'{path}, line {number}: needs "schema" and "output": {error!r}'
            ) from None
    if not jobs:
        raise SystemExit(f"{path} holds no schemas")
    return jobs
