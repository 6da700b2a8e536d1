"""Tokens a step on the real engine, with no speculation, with `ngram` and with `grammar`."""

import argparse
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.tables import print_table
from harness.core import MODEL
from harness.server import answer_of, serve
from harness.text import record
from vllm_structured_plugin.cli.demo import has_gpu
from vllm_structured_plugin.integration.cpu_engine import environment

METHODS = ("none", "ngram", "grammar")
ACCEPTED_DRAFTS = "vllm:spec_decode_num_accepted_tokens_total"


class Task(NamedTuple):
    body: dict
    template: str  # of the prompt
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
TASKS = {
    "extraction": Task(
        {"structured_outputs": {"json": ORDER}},
        "Extract the order as JSON. {}",
        [
            "Lena Fischer ordered 3 desk lamps, to be sent to Bremen.",
            "Send 12 paper notebooks to Omar Haddad in Tunis.",
            "Priya Shah of Pune wants 2 garden chairs.",
            "An order from Jon Olsen in Bergen: 5 wool blankets.",
        ],
    ),
    "classification": Task(
        {"structured_outputs": {"json": REVIEW}},
        "Classify this review as JSON. {}",
        ["Lovely, and cheap too.", "It broke in a day.", "It is a kettle.", "Far too expensive."],
    ),
    "tool calls": Task(
        {"tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": False},
        "What is the weather in {}?",
        ["Lisbon", "New York", "Nairobi", "Buenos Aires"],
    ),
}


def measure(model, method, log):
    """A Result for each task, by its name."""
    configs = {"structured_outputs": {"backend": "structured_plugin"}}
    if method != "none":
        configs["speculative"] = {"method": method, "num_speculative_tokens": 8}
    if method == "ngram":
        configs["speculative"] |= {"prompt_lookup_min": 1, "prompt_lookup_max": 5}  # as grammar's
    flags = ("--enable-auto-tool-choice", "--tool-call-parser", "hermes")
    with serve(log, *flags, model=model, **configs) as server:
        return {name: _run(server, task) for name, task in TASKS.items()}


def _run(server, task):
    accepted_before = server.metric(ACCEPTED_DRAFTS)
    replies = [
        server.chat(task.template.format(text), max_tokens=120, **task.body) for text in task.inputs
    ]
    accepted = server.metric(ACCEPTED_DRAFTS) - accepted_before
    tokens = sum(reply.usage.completion_tokens for reply in replies)
    steps = tokens - accepted  # a step gives its accepted drafts and one token more
    return Result(tokens / steps, [answer_of(reply) for reply in replies])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    model = parser.parse_args().model
    if not has_gpu():
        environment.prepare()
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        for method in METHODS:
            print(f"Running with speculation: {method}", flush=True)
            results[method] = measure(model, method, Path(folder) / "log")
    rows = []
    for name in TASKS:
        by_method = [results[method][name] for method in METHODS]
        rates = [result.tokens_a_step for result in by_method]
        is_same = all(result.answers == by_method[0].answers for result in by_method)
        rows.append([name, *rates, "yes" if is_same else "no"])
    print_table(["task", *METHODS, "same text"], rows)


if __name__ == "__main__":
    main()
