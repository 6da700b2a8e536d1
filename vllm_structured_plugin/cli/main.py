"""Parses the command's arguments, and runs the subcommand."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version

from vllm_structured_plugin.cli import check, doctor
from vllm_structured_plugin.cli.kinds import KINDS
from vllm_structured_plugin.integration.frontend.tool_calls import formats


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="vllm-structured", description="Structured output for vLLM."
    )
    parser.add_argument("--version", action="version", version=version("vllm-structured-plugin"))
    commands = parser.add_subparsers(dest="command", required=True)

    checking = commands.add_parser(
        "check",
        help="say whether constraints are enforced exactly",
        description="Say whether constraints are enforced exactly. The exit status is 0 if all are "
        "(and allow the --text), and 1 if not.",
    )
    _add_check_arguments(checking)

    auditing = commands.add_parser(
        "audit",
        help="find the fields in which the mask overrules the model",
        description="Replay a sample of requests against your own server, and report the fields "
        "in which the mask overruled the model. The exit status is 0 if all could be read and "
        "replayed, and 1 if not.",
    )
    _add_audit_arguments(auditing)

    examining = commands.add_parser(
        "doctor",
        help="say whether the plugin fits the installed vLLM",
        description="Say whether each feature fits the installed vLLM. It needs no model and no "
        "GPU. The exit status is 0 if the backend can run, and 1 if not.",
    )
    examining.add_argument("--json", action="store_true", help="report as JSON")

    demo = commands.add_parser("demo", help="extract typed records with a small model")
    demo.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")

    arguments = parser.parse_args(argv)
    if arguments.command == "doctor":
        return doctor.run(as_json=arguments.json)
    if arguments.command == "demo":
        from vllm_structured_plugin.cli.demo import run  # `check` has no use for it

        return run(arguments.model)
    if arguments.command == "audit":
        from vllm_structured_plugin.cli.audit import command  # nor for an HTTP client

        return command.run(arguments)
    if not arguments.sources and not arguments.regex:
        if sys.stdin.isatty():
            checking.error("give a file, a module:Model or a --regex, or pipe something in")
        arguments.sources = ["-"]
    return check.run(arguments)


def _add_check_arguments(checking: argparse.ArgumentParser) -> None:
    checking.add_argument(
        "sources",
        nargs="*",
        metavar="SOURCE",
        help="a file, a folder, - for standard input (the default), or module:PydanticModel. A "
        "file holds a schema, a response_format, a tools list, an MCP tools/list reply, a request, "
        "a request on each line (also as for run-batch), a regex or a grammar.",
    )
    checking.add_argument("--regex", action="append", default=[], help="a regex, given directly")
    checking.add_argument("--kind", choices=KINDS, help="what the sources hold, if not as guessed")
    checking.add_argument("--text", help="an output to try; @FILE reads it from a file")
    checking.add_argument("--json", action="store_true", help="report as JSON")
    checking.add_argument("--options", default="{}", metavar="JSON", help="the plugin's options")
    server = checking.add_argument_group("as given to vllm serve")
    server.add_argument("--structured-outputs-config", default="{}", metavar="JSON")
    server.add_argument("--additional-config", default="{}", metavar="JSON")
    server.add_argument("--tool-strict-level", choices=("auto", "function", "parameter"))
    server.add_argument("--tool-call-parser", choices=sorted(formats.PARSERS), metavar="NAME")


def _add_audit_arguments(auditing: argparse.ArgumentParser) -> None:
    auditing.add_argument(
        "sources",
        nargs="+",
        metavar="SOURCE",
        help="a file of requests, a folder, or - for standard input, as for check",
    )
    auditing.add_argument("--url", required=True, help="the server, such as http://localhost:8000")
    auditing.add_argument(
        "--api-key",
        default=os.environ.get("VLLM_API_KEY"),
        metavar="KEY",
        help="the server's key (default: $VLLM_API_KEY)",
    )
    auditing.add_argument("--model", help="the model to ask, if not the one that a request names")
    auditing.add_argument(
        "--sample", type=_count, default=200, metavar="N", help="requests to replay (default: 200)"
    )
    auditing.add_argument(
        "--concurrency", type=_count, default=4, metavar="N", help="requests at once (default: 4)"
    )
    auditing.add_argument("--kind", choices=KINDS, help="what the sources hold, if not as guessed")
    auditing.add_argument("--json", action="store_true", help="report as JSON")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)
