"""Tokens a step on the real engine, for each way to draft."""

import argparse
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.tables import print_table
from harness.server import answer_of, serve
from harness.text import MODEL, record
from vllm_structured_plugin.cli.demo import has_gpu
from vllm_structured_plugin.integration.cpu_engine import environment

LARGER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
METHODS = ("none", "ngram", "grammar", "draft model", "draft model, guided")
DRAFTS = 8


class Task(NamedTuple):
    body: dict
    opening: str  # of each prompt
    inputs: list[str]


class Result(NamedTuple):
    tokens_a_step: float
    answers: list[str]


TEXT = {"type": "string", "maxLength": 24}
ORDER = record(customer_name=TEXT, product=TEXT, quantity={"type": "integer"}, delivery_city=TEXT)
REVIEW = record(
    sentiment={"enum": ["positive", "negative", "neutral"]}, mentions_price={"type": "boolean"}
)
WEATHER = record(city=TEXT, temperature_unit={"enum": ["celsius", "fahrenheit"]})
TOOL = {"type": "function", "function": {"name": "get_weather", "parameters": WEATHER}}
ORDERS = [
    "Lena Fischer ordered 3 desk lamps, to be sent to Bremen.",
    "Send 12 paper notebooks to Omar Haddad in Tunis.",
    "Priya Shah of Pune wants 2 garden chairs.",
    "An order from Jon Olsen in Bergen: 5 wool blankets.",
]
EXAMPLE = {
    "customer_name": "Ana Ruiz",
    "product": "steel pans",
    "quantity": 4,
    "delivery_city": "Porto",
}
ESSAY = record(topic=TEXT, explanation={"type": "string", "minLength": 240, "maxLength": 320})
TASKS = {
    "extraction": Task(
        {"structured_outputs": {"json": ORDER}}, "Extract the order as JSON.", ORDERS
    ),
    "extraction, the schema in the prompt": Task(
        {"structured_outputs": {"json": ORDER}},
        f"Extract the order as JSON, by the schema {json.dumps(ORDER, indent=2)}\n\nThe order:",
        ORDERS,
    ),
    "extraction, a worked example in the prompt": Task(
        {"structured_outputs": {"json": ORDER}},
        "Extract the order as JSON.\n\nOrder: Ana Ruiz in Porto bought 4 steel pans.\n"
        f"{json.dumps(EXAMPLE, indent=2)}\n\nOrder:",
        ORDERS,
    ),
    "classification": Task(
        {"structured_outputs": {"json": REVIEW}},
        "Classify this review as JSON.",
        ["Lovely, and cheap too.", "It broke in a day.", "It is a kettle.", "Far too expensive."],
    ),
    "tool calls": Task(
        {"tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": False},
        "What is the weather in",
        ["Lisbon?", "New York?", "Nairobi?", "Buenos Aires?"],
    ),
    "long prose": Task(
        {"structured_outputs": {"json": ESSAY}},
        "Explain in a paragraph, as JSON:",
        ["why the sea is salty.", "how bread rises."],
    ),
}


def configs_of(method, draft_model):
    configs = {"structured_outputs": {"backend": "structured_plugin"}}
    if method == "none":
        return configs
    speculation = {"method": method}
    if method == "ngram":
        speculation |= {"prompt_lookup_min": 1, "prompt_lookup_max": 5}  # as grammar's
    elif method == "grammar":
        # Left to itself, it would draft less, since a CPU has no compute to spare.
        speculation["num_speculative_tokens_per_batch_size"] = [[1, 1, DRAFTS]]
    else:
        speculation = {"method": "draft_model", "model": draft_model}
    configs["speculative"] = {**speculation, "num_speculative_tokens": DRAFTS}
    configs["additional"] = {"structured_plugin": {"guide_drafts": method.endswith("guided")}}
    return configs


def measure(model, configs):
    """A Result for each task, by its name. The tasks run side by side."""
    flags = ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    if "speculative" in configs:
        flags.append("--per-request-spec-decode-metrics=summary")
    with (
        tempfile.TemporaryDirectory() as folder,
        serve(Path(folder) / "log", *flags, model=model, **configs) as server,
        ThreadPoolExecutor(len(TASKS)) as pool,
    ):
        return dict(zip(TASKS, pool.map(partial(_run, server), TASKS.values()), strict=True))


def _run(server, task):
    replies = [
        server.chat(f"{task.opening} {text}", max_tokens=120, **task.body) for text in task.inputs
    ]
    tokens = sum(reply.usage.completion_tokens for reply in replies)
    return Result(tokens / sum(map(_steps, replies)), [answer_of(reply) for reply in replies])


def _steps(reply):
    speculation = (getattr(reply, "metrics", None) or {}).get("speculative_decoding")
    if speculation is None:
        return reply.usage.completion_tokens
    return 1 + speculation["num_spec_steps"]  # the first has no drafts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=LARGER_MODEL)
    parser.add_argument("--draft-model", default=MODEL)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    arguments = parser.parse_args()
    if not has_gpu():
        environment.prepare()
    results = []
    for method in arguments.methods:
        print(f"Running with speculation: {method}", flush=True)
        results.append(measure(arguments.model, configs_of(method, arguments.draft_model)))
    rows = []
    for name in TASKS:
        by_method = [of_method[name] for of_method in results]
        rates = [result.tokens_a_step for result in by_method]
        is_same = all(result.answers == by_method[0].answers for result in by_method)
        rows.append([name, *rates, "yes" if is_same else "no"])
    print_table(["task", *arguments.methods, "same text"], rows)


if __name__ == "__main__":
    main()
