"""Whole-server throughput of each backend, by `vllm bench serve`. Meant for a machine with a GPU.

Arguments that it does not know go to `vllm serve`.
"""

import argparse
import json
import random
import subprocess
from pathlib import Path

from benchmarks import workloads
from benchmarks.tables import print_table
from harness.server import VLLM, running

SETUPS = {
    "xgrammar": {"structured_outputs": {"backend": "xgrammar"}},
    "guidance": {"structured_outputs": {"backend": "guidance"}},
    "plugin": {"structured_outputs": {"backend": "structured_plugin"}},
    "plugin+drafts": {
        "structured_outputs": {"backend": "structured_plugin"},
        "speculative": {"method": "grammar", "num_speculative_tokens": 8},
    },
}
# The table's columns, by their keys in the results of `vllm bench serve`.
COLUMNS = {
    "request_throughput": "requests/s",
    "output_throughput": "output tokens/s",
    "median_tpot_ms": "ms a token",
    "failed": "failed",
}


def measure(setup, body, arguments, server_flags):
    """The results of `vllm bench serve` against a server with that setup."""
    log = arguments.out / f"{setup}.log"
    results = arguments.out / f"{setup}.json"
    with running(log, *server_flags, model=arguments.model, **SETUPS[setup]) as server:
        settings = {
            "base-url": server.url,
            "model": arguments.model,
            "dataset-name": "random",
            "random-input-len": 64,
            "random-output-len": arguments.output_tokens,
            "num-prompts": arguments.requests,
            "max-concurrency": arguments.concurrency,
            "extra-body": json.dumps(body),
            "result-filename": results,
        }
        flags = [f"--{flag}={value}" for flag, value in settings.items()]
        subprocess.run([VLLM, "bench", "serve", "--save-result", *flags], check=True)
    return json.loads(results.read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--schema", type=Path, help="a JSON Schema file; a generated one if none")
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--concurrency", type=int, default=256)
    parser.add_argument("--output-tokens", type=int, default=256)
    parser.add_argument("--setups", nargs="+", choices=SETUPS, default=list(SETUPS))
    parser.add_argument("--out", type=Path, default=Path("benchmarks/results"))
    arguments, server_flags = parser.parse_known_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    if arguments.schema:
        schema = json.loads(arguments.schema.read_bytes())
    else:
        schema = workloads.schema(random.Random(0), 10)
    body = {"structured_outputs": {"json": schema}, "temperature": 0, "ignore_eos": False}

    rows = []
    for setup in arguments.setups:
        print(f"Starting the server for {setup}", flush=True)
        results = measure(setup, body, arguments, server_flags)
        rows.append([setup, *(results[key] for key in COLUMNS)])
    print_table(["setup", *COLUMNS.values()], rows)


if __name__ == "__main__":
    main()
