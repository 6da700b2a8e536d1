"""Fields right, fields added and tokens spent on the real engine, beside vLLM's default backend.

A second table says how well the confidence in a field finds the wrong ones.
"""

import argparse
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from benchmarks.quality_scores import accuracy_of_best, auroc
from benchmarks.quality_tasks import MISFITS, TASKS
from benchmarks.tables import print_table
from harness.server import answer_of, running
from harness.text import MODEL
from vllm_structured_plugin.cli.demo import has_gpu
from vllm_structured_plugin.confidence import locate, replies
from vllm_structured_plugin.confidence.scores import Scorer
from vllm_structured_plugin.integration.cpu_engine import environment

MAX_TOKENS = 80
FLAGS = (
    "--max-model-len=512",
    "--dtype=float32",
    "--enforce-eager",
    f"--kv-cache-memory-bytes={2**30}",
    "--enable-auto-tool-choice",
    "--tool-call-parser=hermes",
)
# For each backend, its columns and what their requests add.
COLUMNS = {
    "auto": {"auto": {}},
    "structured_plugin": {
        "plugin": {},
        "plugin, literal": {"vllm_xargs": {"schema_reading": "literal"}},
    },
}
CONFIDENCE_COLUMNS = [
    "task",
    "fields (wrong)",
    "AUROC: before the mask",
    "renormalised",
    "right: all",
    "the best 80%, before the mask",
    "renormalised",
    "overruled (wrong)",
]


class Score(NamedTuple):
    fields_right: int
    fields_added: int  # that the text does not have
    tokens: int
    answer: str | None


def score(server, options, task):
    body = task.body if server.takes_sets else _with_lists_for_sets(task.body)
    reply = server.chat(task.prompt, max_tokens=MAX_TOKENS, **body, **options)
    answer = answer_of(reply)
    fields = _fields(answer)
    right = [key for key, fact in task.facts.items() if _is_right(fields.get(key), fact)]
    added = [key for key, value in fields.items() if key not in task.facts and value is not None]
    return Score(len(right), len(added), reply.usage.completion_tokens, answer)


def _with_lists_for_sets(body):
    """`auto` refuses `uniqueItems`, so it gets what its users would send."""
    return json.loads(json.dumps(body).replace(', "uniqueItems": true', ""))


def _is_right(value, fact):
    """A repeat in a set is forgiven, since a client can remove it."""
    if isinstance(fact, frozenset) and isinstance(value, list):
        return set(map(json.dumps, value)) == set(map(json.dumps, fact))
    return value == fact


def _fields(answer):
    """Empty unless the answer is a JSON object."""
    try:
        value = json.loads(answer or "")
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def measure(server, options, *, verbose):
    """One column of the table: a cell for each kind of task, by its name."""
    cells = {}
    for name, tasks in TASKS.items():
        with ThreadPoolExecutor(len(tasks)) as pool:
            scores = list(pool.map(partial(score, server, options), tasks))
        if verbose:
            for each in scores:
                print(repr(each.answer))
        right = sum(each.fields_right for each in scores)
        tokens = sum(each.tokens for each in scores)
        added = sum(each.fields_added for each in scores)
        cells[name] = f"{right} (+{added}) in {tokens:,} tokens"
    return cells


class JudgedField(NamedTuple):
    is_right: bool
    probability: float
    is_overruled: bool


def judge_fields(server, is_before_mask, task):
    """The fields that an answer has. One that the text does not have is wrong, unless null."""
    options = {"vllm_xargs": {"logprobs_before_mask": is_before_mask}}
    logprobs = {"logprobs": True, "top_logprobs": 5}
    chat = server.chat(task.prompt, max_tokens=MAX_TOKENS, **task.body, **logprobs, **options)
    fields = _fields(answer_of(chat))
    if not fields:
        return []
    # This is `field_confidence`, less its refusal of logprobs from after the mask.
    reply = replies.read(chat)
    scores = Scorer(reply).scores(locate.find(reply))
    return [
        JudgedField(
            _is_right(value, task.facts.get(key)),
            scores[key,].probability,
            any(each.overruling for path, each in scores.items() if path[:1] == (key,)),
        )
        for key, value in fields.items()
    ]


def confidence_row(server, name, tasks):
    """Both scores come from one server, and so judge the same answers."""
    with ThreadPoolExecutor(24) as pool:
        own, renormalised = (
            list(chain(*pool.map(partial(judge_fields, server, is_before_mask), tasks)))
            for is_before_mask in (True, False)
        )
    wrong = [field for field in own if not field.is_right]
    overruled = [field for field in own if field.is_overruled]
    judged = [
        [(field.probability, field.is_right) for field in fields] for fields in (own, renormalised)
    ]
    return [
        name,
        f"{len(own)} ({len(wrong)})",
        *(f"{auroc(each):.2f}" for each in judged),
        f"{1 - len(wrong) / len(own):.0%}",
        *(f"{accuracy_of_best(each, 0.8):.0%}" for each in judged),
        f"{len(overruled)} ({sum(not field.is_right for field in overruled)})",
    ]


def confidence_rows(server):
    groups = {"the tasks above": list(chain(*TASKS.values())), **MISFITS}
    return [confidence_row(server, name, tasks) for name, tasks in groups.items()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--verbose", action="store_true", help="print every answer")
    arguments = parser.parse_args()
    if not has_gpu():
        environment.prepare()
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        for backend, columns in COLUMNS.items():
            log = Path(folder) / "log"
            config = {"backend": backend}
            with running(log, *FLAGS, model=arguments.model, structured_outputs=config) as server:
                server.takes_sets = backend != "auto"
                # An idle connection may be reused just as the server closes it.
                server.client = server.client.with_options(max_retries=2)
                for column, options in columns.items():
                    print(f"Running: {column}", flush=True)
                    results[column] = measure(server, options, verbose=arguments.verbose)
                if backend == "structured_plugin":
                    print("Running: confidence", flush=True)
                    confidence = confidence_rows(server)
    rows = []
    for name, tasks in TASKS.items():
        fields = sum(len(task.facts) for task in tasks)
        rows.append([name, fields, *(cells[name] for cells in results.values())])
    print_table(["task", "fields", *results], rows)
    print_table(CONFIDENCE_COLUMNS, confidence)


if __name__ == "__main__":
    main()
