"""Fields right, fields added and tokens spent on the real engine, beside vLLM's default backend."""

import argparse
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.quality_tasks import TASKS
from benchmarks.tables import print_table
from harness.server import answer_of, running
from harness.text import MODEL
from vllm_structured_plugin.cli.demo import has_gpu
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
    rows = []
    for name, tasks in TASKS.items():
        fields = sum(len(task.facts) for task in tasks)
        rows.append([name, fields, *(cells[name] for cells in results.values())])
    print_table(["task", "fields", *results], rows)


if __name__ == "__main__":
    main()
