"""Whole-server throughput of each backend, by `vllm bench serve`. Meant for a machine with a GPU.

Arguments that it does not know go to `vllm serve`.
"""

import argparse
import json
import random
import subprocess
from pathlib import Path

from benchmarks import workloads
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
    schema = (
        json.loads(arguments.schema.read_bytes())
        if arguments.schema
        else workloads.schema(random.Random(0), 10)
    )
    body = {"structured_outputs": {"json": schema}, "temperature": 0, "ignore_eos": False}

    table = ["| setup | requests/s | output tokens/s | ms a token | failed |", "| --- " * 5 + "|"]
    for name in arguments.setups:
        print(f"Starting the server for {name}", flush=True)
        log, result = (arguments.out / f"{name}.{suffix}" for suffix in ("log", "json"))
        with running(log, *server_flags, model=arguments.model, **SETUPS[name]) as server:
            settings = {
                "base-url": server.url,
                "model": arguments.model,
                "dataset-name": "random",
                "random-input-len": 64,
                "random-output-len": arguments.output_tokens,
                "num-prompts": arguments.requests,
                "max-concurrency": arguments.concurrency,
                "extra-body": json.dumps(body),
                "result-filename": result,
            }
            flags = [f"--{flag}={value}" for flag, value in settings.items()]
            subprocess.run([VLLM, "bench", "serve", "--save-result", *flags], check=True)
        found = json.loads(result.read_text())
        figures = (
            found[key] for key in ("request_throughput", "output_throughput", "median_tpot_ms")
        )
        table.append(
            f"| {name} | {' | '.join(f'{figure:.2f}' for figure in figures)} | {found['failed']} |"
        )
    print("", *table, sep="\n")


if __name__ == "__main__":
    main()
