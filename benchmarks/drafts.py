"""Tokens a step on the real engine, with no speculation, with `ngram` and with `grammar`."""

import argparse
import json
import tempfile
from pathlib import Path

from harness.core import MODEL
from harness.server import serve
from harness.text import record
from vllm_structured_plugin.cli.demo import has_gpu
from vllm_structured_plugin.integration.cpu_engine import environment

TEXT = {"type": "string", "maxLength": 24}
ORDER = record(customer_name=TEXT, product=TEXT, quantity={"type": "integer"}, delivery_city=TEXT)
REVIEW = record(
    sentiment={"enum": ["positive", "negative", "neutral"]}, mentions_price={"type": "boolean"}
)
WEATHER = record(city=TEXT, temperature_unit={"enum": ["celsius", "fahrenheit"]})
TOOL = {"type": "function", "function": {"name": "get_weather", "parameters": WEATHER}}
TASKS = {
    "extraction": (
        {"structured_outputs": {"json": ORDER}},
        "Extract the order as JSON. {}",
        [
            "Lena Fischer ordered 3 desk lamps, to be sent to Bremen.",
            "Send 12 paper notebooks to Omar Haddad in Tunis.",
            "Priya Shah of Pune wants 2 garden chairs.",
            "An order from Jon Olsen in Bergen: 5 wool blankets.",
        ],
    ),
    "classification": (
        {"structured_outputs": {"json": REVIEW}},
        "Classify this review as JSON. {}",
        ["Lovely, and cheap too.", "It broke in a day.", "It is a kettle.", "Far too expensive."],
    ),
    "tool calls": (
        {"tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": False},
        "What is the weather in {}?",
        ["Lisbon", "New York", "Nairobi", "Buenos Aires"],
    ),
}


def measure(model, method, log):
    configs = {"structured_outputs": {"backend": "structured_plugin"}}
    if method != "none":
        configs["speculative"] = {"method": method, "num_speculative_tokens": 8}
    if method == "ngram":
        configs["speculative"] |= {"prompt_lookup_min": 1, "prompt_lookup_max": 5}  # as grammar's
    flags = ("--enable-auto-tool-choice", "--tool-call-parser", "hermes")
    with serve(log, *flags, model=model, **configs) as server:
        for task, (body, prompt, inputs) in TASKS.items():
            accepted = -server.metric("vllm:spec_decode_num_accepted_tokens_total")
            replies = [server.chat(prompt.format(text), max_tokens=120, **body) for text in inputs]
            accepted += server.metric("vllm:spec_decode_num_accepted_tokens_total")
            tokens = sum(reply.usage.completion_tokens for reply in replies)
            messages = [reply.choices[0].message for reply in replies]
            texts = [
                m.tool_calls[0].function.arguments if m.tool_calls else m.content for m in messages
            ]
            yield task, (tokens / (tokens - accepted), texts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    model = parser.parse_args().model
    if not has_gpu():
        environment.prepare()
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        for method in ("none", "ngram", "grammar"):
            print(f"Running with speculation: {method}", flush=True)
            results[method] = dict(measure(model, method, Path(folder) / "log"))
    print("\n| task | none | ngram | grammar | same text |\n" + "| --- " * 5 + "|")
    for task in TASKS:
        rates, texts = zip(*(found[task] for found in results.values()), strict=True)
        same = len({json.dumps(each) for each in texts}) == 1
        cells = [task, *(f"{rate:.2f}" for rate in rates), "yes" if same else "no"]
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
