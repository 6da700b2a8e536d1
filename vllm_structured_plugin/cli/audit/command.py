"""`vllm-structured audit`: finds the fields in which the mask overrules the model."""

from __future__ import annotations

import argparse
import asyncio
import json
from collections.abc import Iterator

from tqdm import tqdm

from vllm_structured_plugin.cli import sources, terminal
from vllm_structured_plugin.cli.audit import report, traffic
from vllm_structured_plugin.cli.audit.findings import Findings
from vllm_structured_plugin.cli.audit.replay import replay
from vllm_structured_plugin.cli.audit.server import Server, ServerError, connect
from vllm_structured_plugin.cli.audit.traffic import Job
from vllm_structured_plugin.common.errors import OptionError


def run(arguments: argparse.Namespace) -> int:
    findings = Findings()
    entries = (
        entry for source in arguments.sources for entry in sources.load(source, arguments.kind)
    )
    jobs = traffic.read(terminal.with_progress(entries, "Reading"), findings)
    sample = traffic.sample(jobs, arguments.sample)
    findings.requests, findings.sampled = len(jobs), len(sample)
    if sample:
        try:
            asyncio.run(_replay_all(sample, arguments, findings))
        except KeyboardInterrupt:
            findings.is_interrupted = True  # what has been replayed is still reported
        except ServerError as error:
            return terminal.wrong_arguments("audit", str(error))

    if arguments.json:
        print(json.dumps(report.as_json(findings), indent=2))
    else:
        terminal.print_lines(report.as_lines(findings))
    return terminal.PASSED if findings.is_complete else terminal.FAILED


async def _replay_all(sample: list[Job], arguments: argparse.Namespace, findings: Findings) -> None:
    async with connect(arguments.url, arguments.api_key, arguments.model) as server:
        # This takes minutes, so a log gets the bar too.
        with tqdm(sample, "Replaying", unit="request", delay=1, mininterval=1, leave=False) as bar:
            waiting = iter(sample)
            workers = range(min(arguments.concurrency, len(sample)))
            await asyncio.gather(*(_work(waiting, server, findings, bar) for _ in workers))


async def _work(waiting: Iterator[Job], server: Server, findings: Findings, bar: tqdm[Job]) -> None:
    for job in waiting:
        try:
            findings.add(await replay(job, server), server.model_for(job.body))
        except (ServerError, OptionError) as error:
            findings.add_problem(job.source, str(error))
        bar.update()
