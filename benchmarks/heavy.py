"""Honest requests that are large or ambiguous. Each call makes a constraint that is likely new."""

import json
from typing import NamedTuple

from benchmarks import workloads
from benchmarks.workloads import Job, words
from harness.text import record, tag

TEXT = {"type": "string"}
QUERY = """
root ::= "SELECT " expr (", " expr){{0,{columns}}} " FROM " source " WHERE " expr
source ::= name | join
join ::= source " JOIN " name " ON " expr
expr ::= binary | negation | name | [0-9]+ | "(" expr ")"
binary ::= expr " " ("+" | "*" | "=" | "<" | "AND" | "OR") " " expr
negation ::= "NOT " expr
name ::= [a-z_]+
"""
# Its first line sends it to llguidance.
LIST_IN_LARK = '%llguidance {{}}\nstart: ITEM (", " ITEM)~0..{most}\nITEM: /[a-z]+/'


class Heavy(NamedTuple):
    job: Job
    sampling: dict | None = None  # arguments for SamplingParams


def words_in_a_schema(rng):
    most = rng.randint(60, 400)
    schema = record(summary={**TEXT, "pattern": rf"^\S+(\s*\S+){{0,{most}}}$"})
    return Heavy(Job({"json": schema}, json.dumps({"summary": words(rng, 50)})))


def words_in_a_regex(rng):
    return Heavy(Job({"regex": rf"( ?\w+){{1,{rng.randint(60, 400)}}}"}, words(rng, 50)))


def words_in_a_grammar(rng):
    grammar = f'root ::= (word " "?){{1,{rng.randint(60, 400)}}}\nword ::= [a-z]+'
    return Heavy(Job({"grammar": grammar}, words(rng, 50)))


def lines(rng):
    schema = {**TEXT, "pattern": rf"^(.{{1,72}}\n?){{1,{rng.randint(10, 60)}}}$"}
    poem = "\n".join(words(rng, 6) for _ in range(8))
    return Heavy(Job({"json": schema}, json.dumps(poem)))


def query(rng):
    tests = " AND ".join(f"NOT ({words(rng, 1)} + 1 < {number})" for number in range(10))
    text = f"SELECT total, 2 * tax FROM orders JOIN people ON buyer = person WHERE {tests}"
    return Heavy(Job({"grammar": QUERY.format(columns=rng.randint(5, 500))}, text))


def titled_constants(rng):
    names = [f"{words(rng, 2)} {number}" for number in range(1000)]
    schema = {"oneOf": [{"const": name, "title": name.title()} for name in names]}
    return Heavy(Job({"json": schema}, json.dumps(rng.choice(names))))


def large_enum(rng):
    names = [f"{words(rng, 1)}-{number}" for number in range(10_000)]
    return Heavy(Job({"json": {"enum": names}}, json.dumps(rng.choice(names))))


def long_text_within_a_budget(rng):
    schema = record(review={**TEXT, "minLength": rng.randint(300, 500), "maxLength": 1200})
    job = Job({"json": schema}, json.dumps({"review": words(rng, 200)[:550]}))
    return Heavy(job, {"max_tokens": 500, "extra_args": {"finish_within_budget": True}})


def list_in_lark(rng):
    grammar = LIST_IN_LARK.format(most=rng.randint(30, 300))
    return Heavy(Job({"grammar": grammar}, words(rng, 30).replace(" ", ", ")))


KINDS = [
    words_in_a_schema,
    words_in_a_regex,
    words_in_a_grammar,
    lines,
    query,
    titled_constants,
    large_enum,
    long_text_within_a_budget,
    list_in_lark,
]


class Agent:
    """Sends its list of tools with each request, and changes one of them every time."""

    def __init__(self, rng, tools, style):
        self._rng = rng
        self._style = style
        self._tools = [self._tool(number) for number in range(tools)]

    def job(self):
        rng = self._rng
        changed = rng.randrange(len(self._tools))
        self._tools[changed] = self._tool(changed)
        form = {"type": "triggered_tags", "triggers": ["<function="], "tags": self._tools}
        called = rng.choice(self._tools)
        call = called["begin"] + self._arguments() + called["end"]
        return Job({"structural_tag": json.dumps(tag(form))}, f"{words(rng, 8)} {call}")

    def _tool(self, number):
        rng = self._rng
        schema = {
            "type": "object",
            "properties": {
                "query": TEXT,
                "since": {**TEXT, "format": "date-time"},
                "link": {**TEXT, "format": "uri"},
                **workloads.schema(rng, 3)["properties"],
            },
            "required": ["query", "since"],
        }
        return {
            "type": "tag",
            "begin": f"<function={words(rng, 1)}_{number}>",
            "content": {"type": "json_schema", "json_schema": schema, "style": self._style},
            "end": "</function>",
        }

    def _arguments(self):
        values = {"query": words(self._rng, 6), "since": "2024-02-29T12:30:00Z"}
        if self._style == "json":
            return json.dumps(values)
        return "".join(f"<parameter={key}>\n{text}\n</parameter>" for key, text in values.items())
