"""Constraints with outputs that satisfy them: generated, or read from a user's file."""

import json
import random
import tempfile
from contextlib import contextmanager
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

from harness.text import record, tag

WORDS = """amber basket canal delta engine forest garden harbour island jacket kettle ladder
meadow north orchard pepper quarry river station timber under valley window
yellow with the of and""".split()
HOT_SCHEMAS = 32
TOOLS = 8
FIELDS = 10  # of a workload's records
TEKKEN_TOKENS = 131_072


class Job(NamedTuple):
    constraint: dict  # arguments for StructuredOutputsParams
    text: str  # an output that satisfies it


@contextmanager
def large_vocabulary():
    """A model folder with no weights and Tekken's 131,072 tokens."""
    import mistral_common
    from transformers.integrations.mistral import convert_tekken_tokenizer

    from harness.core import weightless

    source = Path(mistral_common.__file__).parent / "data" / "tekken_240911.json"
    with tempfile.TemporaryDirectory() as folder:
        convert_tekken_tokenizer(str(source)).save_pretrained(folder)
        yield weightless(Path(folder), TEKKEN_TOKENS)


def words(rng, count):
    return " ".join(rng.choices(WORDS, k=count))


def schema(rng, fields, depth=0):
    """A record such as extraction and tool calls use."""
    properties = {}
    while len(properties) < fields:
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
        if depth < 2 and rng.random() < 0.1:
            properties[name] = schema(rng, fields=4 - depth, depth=depth + 1)
        else:
            properties[name] = rng.choice(kinds)
    return record(**properties)


def instance(shape, rng):
    """Of a schema that `schema` made."""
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
    """Jobs that take turns among a few schemas, which are the same in every call."""
    fixed = random.Random(0)
    hot = [schema(fixed, FIELDS) for _ in range(HOT_SCHEMAS)]
    return [job(hot[index % HOT_SCHEMAS], rng) for index in range(count)]


def distinct(count, rng):
    """Jobs that each have a new schema."""
    return [job(schema(rng, FIELDS), rng) for _ in range(count)]


def tools(count, rng):
    """Jobs under one structural tag: some free text, and then a call of one of its tools."""
    fixed = random.Random(0)
    shapes = {f"<call:f{number}>": schema(fixed, FIELDS) for number in range(TOOLS)}
    tags = [
        {
            "type": "tag",
            "begin": begin,
            "content": {"type": "json_schema", "json_schema": shape},
            "end": "</call>",
        }
        for begin, shape in shapes.items()
    ]
    form = {"type": "triggered_tags", "triggers": ["<call:"], "tags": tags}
    constraint = {"structural_tag": json.dumps(tag(form))}
    jobs = []
    for begin in islice(cycle(shapes), count):
        arguments = job(shapes[begin], rng).text
        jobs.append(Job(constraint, f"{words(rng, 8)} {begin}{arguments}</call>"))
    return jobs


def regexes(count, rng):
    """Jobs under one regex."""
    constraint = {"regex": r"[a-z ]+: [0-9]{1,4}(, [a-z ]+: [0-9]{1,4})*"}
    jobs = []
    for _ in range(count):
        entries = [f"{words(rng, 3)}: {rng.randrange(9999)}" for _ in range(6)]
        jobs.append(Job(constraint, ", ".join(entries)))
    return jobs


def reference_chain(length, last):
    """A schema that comes to `last` through that many references."""
    links = {f"d{number}": {"$ref": f"#/$defs/d{number + 1}"} for number in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": {**links, f"d{length}": last}}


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
