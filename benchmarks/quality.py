"""Fields right and tokens spent on the real engine, beside vLLM's default backend."""

import argparse
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.quality_tasks import TASKS
from harness.core import MODEL
from harness.server import running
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


def score(server, options, task):
    """The fields that are right, the tokens spent, and the text."""
    reply = server.chat(task.prompt, max_tokens=MAX_TOKENS, **task.body, **options)
    message = reply.choices[0].message
    text = message.tool_calls[0].function.arguments if message.tool_calls else message.content
    try:
        answer = json.loads(text or "")
    except ValueError:
        answer = None
    fields = answer if isinstance(answer, dict) else {}
    right = sum(fields.get(key) == fact for key, fact in task.facts.items())
    return right, reply.usage.completion_tokens, text


def measure(server, options, *, verbose):
    for name, tasks in TASKS.items():
        with ThreadPoolExecutor(len(tasks)) as pool:
            right, tokens, texts = zip(
                *pool.map(partial(score, server, options), tasks), strict=True
            )
        if verbose:
            print(*map(repr, texts), sep="\n")
        yield name, f"{sum(right)} in {sum(tokens):,} tokens"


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
            log, config = Path(folder) / "log", {"backend": backend}
            with running(log, *FLAGS, model=arguments.model, structured_outputs=config) as server:
                for column, options in columns.items():
                    print(f"Running: {column}", flush=True)
                    results[column] = dict(measure(server, options, verbose=arguments.verbose))
    print(f"\n| task | fields | {' | '.join(results)} |\n" + "| --- " * (len(results) + 2) + "|")
    for name, tasks in TASKS.items():
        fields = sum(len(task.facts) for task in tasks)
        print(f"| {name} | {fields} | {' | '.join(cells[name] for cells in results.values())} |")


if __name__ == "__main__":
    main()
