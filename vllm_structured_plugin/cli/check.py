"""`vllm-structured check`: compiles constraints as the server would, without loading vLLM."""

from __future__ import annotations

import argparse
import dataclasses
import json
import re
import sys
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass

from vllm_structured_plugin.cli import inputs, trace
from vllm_structured_plugin.cli.files import InputError, parse_json, read_text
from vllm_structured_plugin.cli.inputs import Found
from vllm_structured_plugin.compile.compiler import Compiled, Compiler
from vllm_structured_plugin.config import Options
from vllm_structured_plugin.errors import Category, MatchError, OptionError, Problem, RefusalError
from vllm_structured_plugin.integration.params import constraint_of
from vllm_structured_plugin.program.instructions import Program
from vllm_structured_plugin.program.interpreter import Interpreter
from vllm_structured_plugin.stats import Stats
from vllm_structured_plugin.vocabulary import Vocabulary

_TOKEN_NAME = re.compile(r'<[^<>\s\["]+>')
_CONTEXT = 60


@dataclass
class _Result:
    source: str
    status: str  # exact, relaxed, refused or unreadable
    kind: str | None = None
    problems: tuple[Problem, ...] = ()
    stop: trace.Stop | None = None

    @property
    def passed(self) -> bool:
        return self.status == "exact" and self.stop is None


def run(arguments: argparse.Namespace) -> int:
    try:
        options = Options.parse(parse_json(arguments.options))
        text = arguments.text
        if text and text.startswith("@"):
            text = read_text(text[1:]).removesuffix("\n")
    except (InputError, OptionError) as error:
        print(f"vllm-structured check: --options or --text: {error}", file=sys.stderr)
        return 2
    entries = list(_entries(arguments))
    found = [entry for _, entry in entries if isinstance(entry, Found)]
    with closing(Compiler(_vocabulary(found), options, Stats())) as compiler:
        results = [_check(name, entry, compiler, options, text) for name, entry in entries]
    passed = all(result.passed for result in results)
    if arguments.json:
        print(json.dumps({"ok": passed, "results": [_as_json(r, text) for r in results]}, indent=2))
    else:
        report = "\n".join(line for result in results for line in _as_lines(result, text))
        encoding = sys.stdout.encoding or "utf-8"
        print(report.encode(encoding, errors="backslashreplace").decode(encoding))
    return 0 if passed else 1


def _entries(arguments: argparse.Namespace) -> Iterator[tuple[str, Found | InputError]]:
    for source in arguments.sources:
        name = "standard input" if source == "-" else source
        try:
            for found in inputs.load(source, arguments.kind):
                yield f"{name} [{found.label}]" if found.label else name, found
        except InputError as error:
            yield name, error
    for pattern in arguments.regex:
        yield pattern, inputs.of_fields(regex=pattern)


def _vocabulary(found: list[Found]) -> Vocabulary:
    """With no model at hand, any token that a grammar or a tag names is taken to exist."""
    texts = (str(entry.fields.grammar or entry.fields.structural_tag) for entry in found)
    return Vocabulary.of_bytes(*{name: 0 for text in texts for name in _TOKEN_NAME.findall(text)})


def _check(
    name: str, entry: Found | InputError, compiler: Compiler, options: Options, text: str | None
) -> _Result:
    if isinstance(entry, InputError):
        return _Result(name, "unreadable", problems=(Problem("invalid", str(entry)),))
    result = _Result(name, "refused")
    try:
        options = options.for_request(entry.fields.extra_args)
        constraint = constraint_of(entry.fields, entry.fields, options)
        result.kind = constraint.kind
        compiled = compiler.submit(constraint).result()
        if text is not None:
            result.stop = trace.first_stop(_machine(compiled, compiler), text)
        result.status, result.problems = (
            "relaxed" if compiled.dropped else "exact",
            compiled.dropped,
        )
    except RefusalError as error:
        result.problems = error.problems
    except (MatchError, OptionError) as error:
        category: Category = "limit" if isinstance(error, MatchError) else "invalid"
        result.problems = (Problem(category, str(error)),)
    return result


def _machine(compiled: Compiled, compiler: Compiler) -> trace.Machine:
    if isinstance(compiled.target, Program):
        return Interpreter(compiled.target)
    return trace.EngineMachine(compiler.template(compiled).matcher())


def _as_json(result: _Result, text: str | None) -> dict[str, object]:
    report: dict[str, object] = {
        "source": result.source,
        "kind": result.kind,
        "status": result.status,
        "problems": [dataclasses.asdict(problem) for problem in result.problems],
    }
    if text is not None and result.status in ("exact", "relaxed"):
        report["text"] = {
            "allowed": not result.stop,
            **(result.stop._asdict() if result.stop else {}),
        }
    return report


def _as_lines(result: _Result, text: str | None) -> Iterator[str]:
    verdict = {"exact": "enforced exactly", "relaxed": "enforced without:"}.get(result.status)
    kind = f" ({'schema' if result.kind == 'json' else result.kind})" if result.kind else ""
    yield f"{result.source}{kind}: {verdict or result.status}"
    yield from (f"  {problem}" for problem in result.problems)
    if text is None or not verdict:
        return
    if not (stop := result.stop):
        yield "  the text is allowed"
        return
    what = "the text ends early" if stop.found is None else f"{stop.found!r} is forbidden"
    yield f"  line {stop.line}, column {stop.column}: {what}; expected {' or '.join(stop.expected)}"
    line, first = text.split("\n")[stop.line - 1].replace("\t", " "), max(stop.column - _CONTEXT, 0)
    yield f"    {line[first : stop.column + _CONTEXT // 2]}"
    yield f"    {' ' * (stop.column - 1 - first)}^"
