"""`vllm-structured check`: compiles constraints as the server would, without loading vLLM."""

from __future__ import annotations

import argparse
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

from vllm_structured_plugin.cli import (
    json_report,
    sent_tools,
    settings,
    sources,
    terminal,
    text_report,
    trace,
)
from vllm_structured_plugin.cli.files import InputError, read_text
from vllm_structured_plugin.cli.found import Found
from vllm_structured_plugin.cli.results import Report, Result
from vllm_structured_plugin.cli.settings import Settings
from vllm_structured_plugin.cli.sources import Entry
from vllm_structured_plugin.common.constraint import Constraint
from vllm_structured_plugin.common.errors import MatchError, OptionError, Problem, RefusalError
from vllm_structured_plugin.common.stats import Stats
from vllm_structured_plugin.common.vocabulary import Vocabulary
from vllm_structured_plugin.integration.shared import near_misses
from vllm_structured_plugin.integration.shared.params import constraint_of
from vllm_structured_plugin.program.interpreter import Interpreter
from vllm_structured_plugin.program.program import Program
from vllm_structured_plugin.serving.compiled import CompiledGrammar
from vllm_structured_plugin.serving.compiler import SharedCompiler

_TOKEN_NAME = re.compile(r'<[^<>\s\["]+>')


class _Job(NamedTuple):
    constraint: Constraint
    is_sent: bool  # false for a tool that is only offered
    result: Result  # to be filled in by the compile


def run(arguments: argparse.Namespace) -> int:
    try:
        server = settings.read(arguments)
    except OptionError as error:
        return terminal.wrong_arguments("check", str(error))
    try:
        report = Report(text=_text_to_try(arguments.text))
    except InputError as error:
        return terminal.wrong_arguments("check", f"--text {error}")

    jobs = _gather(terminal.with_progress(_entries(arguments), "Reading"), server, report)
    vocabulary = _vocabulary(jobs)
    with closing(SharedCompiler(vocabulary, server.options, Stats(), truncates=False)) as compiler:
        compiler.keeps_native_grammars = report.text is not None
        for job in terminal.with_progress(jobs, "Compiling"):
            _compile(job, compiler, report.text)

    if arguments.json:
        print(json.dumps(json_report.as_json(report), indent=2))
    else:
        terminal.print_lines(text_report.as_lines(report))
    return terminal.PASSED if report.is_ok else terminal.FAILED


def _text_to_try(argument: str | None) -> str | None:
    if argument is not None and argument.startswith("@"):
        return read_text(argument.removeprefix("@")).removesuffix("\n")
    return argument


def _entries(arguments: argparse.Namespace) -> Iterator[Entry]:
    for source in arguments.sources:
        yield from sources.load(source, arguments.kind)
    for pattern in arguments.regex:
        yield Entry(pattern, Found.of_fields({"regex": pattern}))


def _gather(entries: Iterable[Entry], server: Settings, report: Report) -> list[_Job]:
    """Add the entries' results to the report, and return those that await a compile.

    A constraint that traffic repeats gets one result. One given by itself has its own.
    """
    jobs = []
    seen: dict[tuple[Constraint | tuple[Problem, ...], bool], Result] = {}
    for name, content, is_traffic, _ in entries:
        if content is None:
            report.unconstrained_requests += 1
            continue
        if isinstance(content, InputError):
            problems = (Problem("invalid", str(content)),)
            report.results.append(Result(name, "unreadable", problems, is_traffic=is_traffic))
            continue
        outcome = _constraint_or_problems(content, server)
        is_sent = content.tool is None or sent_tools.is_sent(content.tool, server)
        if is_traffic and (outcome, is_sent) in seen:
            seen[outcome, is_sent].count += 1
        else:
            result = Result(name, "refused", is_traffic=is_traffic)  # until it compiles
            seen[outcome, is_sent] = result
            report.results.append(result)
            if isinstance(outcome, Constraint):
                jobs.append(_Job(outcome, is_sent, result))
            else:
                result.problems = outcome
    return jobs


def _constraint_or_problems(found: Found, server: Settings) -> Constraint | tuple[Problem, ...]:
    near_misses.check_request(found.extra_args)
    try:
        options = server.options.for_request(found.extra_args)
        if found.tool is not None:
            found = sent_tools.as_constraint(found.tool, server)
        return constraint_of(found.params, server.config, options)
    except RefusalError as error:
        return error.problems
    except OptionError as error:
        return (Problem("invalid", str(error)),)


def _vocabulary(jobs: list[_Job]) -> Vocabulary:
    """With no model at hand, any token that a grammar or a tag names is taken to exist."""
    names = []
    for job in jobs:
        if job.constraint.kind in ("grammar", "structural_tag"):
            names += _TOKEN_NAME.findall(job.constraint.text)
    return replace(Vocabulary.of_bytes(*dict.fromkeys(names)), is_stand_in=True)


def _compile(job: _Job, compiler: SharedCompiler, text: str | None) -> None:
    constraint, is_sent, result = job
    result.kind = constraint.kind
    result.digest = constraint.digest
    try:
        compiled = compiler.submit(constraint).result()
        if text is not None:
            result.mismatch = _first_mismatch(compiled, text)
    except RefusalError as error:
        result.problems = error.problems
    except MatchError as error:
        result.problems = (Problem("limit", str(error)),)
    else:
        target = compiled.target
        result.status = "relaxed" if compiled.dropped else "exact"
        if not is_sent:
            result.status = "offered"
        result.problems = compiled.dropped
        result.changes = compiled.changes
        result.cautions = compiled.cautions
        result.runs_on = "table" if isinstance(target, Program) else target.library


def _first_mismatch(compiled: CompiledGrammar, text: str) -> trace.Mismatch | None:
    if isinstance(compiled.target, Program):
        # Not on the mask table, which would load numba.
        return trace.first_mismatch(Interpreter(compiled.target), text)
    assert compiled.native is not None, "the compiler keeps it where there is a text"
    matcher = compiled.native.matcher()
    return trace.first_mismatch(trace.LibraryMachine(matcher), text)
