"""`vllm-structured check`: compiles constraints as the server would, without loading vLLM."""

from __future__ import annotations

import argparse
import json
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field

from tqdm import tqdm

from vllm_structured_plugin.cli import inputs, settings, sources, trace
from vllm_structured_plugin.cli import text_report as report
from vllm_structured_plugin.cli.files import InputError, read_text
from vllm_structured_plugin.cli.text_report import Result
from vllm_structured_plugin.cli.settings import Settings
from vllm_structured_plugin.cli.sources import Entry
from vllm_structured_plugin.compile.compiler import Compiled, Compiler
from vllm_structured_plugin.constraint import Constraint
from vllm_structured_plugin.errors import MatchError, OptionError, Problem, RefusalError
from vllm_structured_plugin.integration.shared import near_misses
from vllm_structured_plugin.integration.shared.params import constraint_of
from vllm_structured_plugin.program.instructions import Program
from vllm_structured_plugin.program.interpreter import Interpreter
from vllm_structured_plugin.stats import Stats
from vllm_structured_plugin.vocabulary import Vocabulary

_TOKEN_NAME = re.compile(r'<[^<>\s\["]+>')


@dataclass
class _Work:
    results: list[Result] = field(default_factory=list)
    to_compile: list[tuple[Constraint, Result]] = field(default_factory=list)
    unconstrained: int = 0


def run(arguments: argparse.Namespace) -> int:
    try:
        server = settings.read(arguments)
        text = arguments.text
        if text and text.startswith("@"):
            text = read_text(text[1:]).removesuffix("\n")
    except (InputError, OptionError) as error:
        cause = f"--text {error}" if isinstance(error, InputError) else error
        print(f"vllm-structured check: {cause}", file=sys.stderr)
        return 2
    work = _gather(tqdm(_entries(arguments), "Reading", delay=1, disable=None, leave=False), server)
    vocabulary = _vocabulary(constraint for constraint, _ in work.to_compile)
    with closing(Compiler(vocabulary, server.options, Stats())) as compiler:
        for job in tqdm(work.to_compile, "Compiling", delay=1, disable=None, leave=False):
            _compile(*job, compiler, text)
    if arguments.json:
        print(json.dumps(report.as_json(work.results, work.unconstrained, text), indent=2))
    else:
        lines = "\n".join(report.as_lines(work.results, work.unconstrained, text))
        encoding = sys.stdout.encoding or "utf-8"
        print(lines.encode(encoding, errors="backslashreplace").decode(encoding))
    return 0 if report.is_ok(work.results) else 1


def _entries(arguments: argparse.Namespace) -> Iterator[Entry]:
    for source in arguments.sources:
        yield from sources.load(source, arguments.kind)
    for pattern in arguments.regex:
        yield Entry(pattern, inputs.of_fields(regex=pattern))


def _gather(entries: Iterable[Entry], server: Settings) -> _Work:
    """A constraint that traffic repeats gets one result. One given by itself has its own."""
    work = _Work()
    seen: dict[Constraint | tuple[Problem, ...], Result] = {}
    for name, found, is_traffic in entries:
        if found is None:
            work.unconstrained += 1
            continue
        if isinstance(found, InputError):
            problems = (Problem("invalid", str(found)),)
            work.results.append(Result(name, "unreadable", None, problems, is_traffic=is_traffic))
            continue
        outcome = _constraint(found, server)
        if is_traffic and (result := seen.get(outcome)):
            result.count += 1
        else:
            result = seen[outcome] = Result(name, "refused", is_traffic=is_traffic)
            work.results.append(result)
            if isinstance(outcome, Constraint):
                work.to_compile.append((outcome, result))
            else:
                result.problems = outcome
        if found.is_only_offered and not server.sends_every_tool:
            result.only_offered += 1
    return work


def _constraint(found: inputs.Found, server: Settings) -> Constraint | tuple[Problem, ...]:
    near_misses.check_request(found.fields.extra_args)
    try:
        options = server.options.for_request(found.fields.extra_args)
        return constraint_of(found.fields, server.config, options)
    except RefusalError as error:
        return error.problems
    except OptionError as error:
        return (Problem("invalid", str(error)),)


def _vocabulary(constraints: Iterable[Constraint]) -> Vocabulary:
    """With no model at hand, any token that a grammar or a tag names is taken to exist."""
    texts = (c.text for c in constraints if c.kind in ("grammar", "structural_tag"))
    return Vocabulary.of_bytes(*{name: 0 for text in texts for name in _TOKEN_NAME.findall(text)})


def _compile(constraint: Constraint, result: Result, compiler: Compiler, text: str | None) -> None:
    result.kind = constraint.kind
    result.digest = constraint.digest
    try:
        compiled = compiler.submit(constraint).result()
        if text is not None:
            result.stop = trace.first_stop(_machine(compiled, compiler), text)
    except RefusalError as error:
        result.problems = error.problems
    except MatchError as error:
        result.problems = (Problem("limit", str(error)),)
    else:
        target = compiled.target
        result.status = "relaxed" if compiled.dropped else "exact"
        result.problems = compiled.dropped
        result.changes = compiled.changes
        result.cautions = compiled.cautions
        result.runs_on = "table" if isinstance(target, Program) else target.library


def _machine(compiled: Compiled, compiler: Compiler) -> trace.Machine:
    if isinstance(compiled.target, Program):
        return Interpreter(compiled.target)
    return trace.EngineMachine(compiler.template(compiled).matcher())
