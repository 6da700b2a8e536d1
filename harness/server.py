"""A real `vllm serve` on the loopback address."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
from openai import OpenAI

from harness.text import MODEL

VLLM = str(Path(sys.executable).with_name("vllm"))
_PATIENCE_S = 600  # for a start or a reply; the CPU engine is slow on a busy machine


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def answer_of(reply):
    """Of a chat: the arguments of its first tool call, or else its text."""
    message = reply.choices[0].message
    return message.tool_calls[0].function.arguments if message.tool_calls else message.content


class Server:
    def __init__(self, port, model, process):
        self.process = process
        self.series_at_start = {}
        self.url = f"http://127.0.0.1:{port}"
        self.model = model
        self.client = OpenAI(
            base_url=f"{self.url}/v1", api_key="none", max_retries=0, timeout=_PATIENCE_S
        )

    def chat(self, text, stream=False, **body):
        reply = self.client.chat.completions.create(
            model=self.model,
            messages=[{"role": "user", "content": text}],
            stream=stream,
            extra_body={"temperature": 0, "max_tokens": 80, **body},
        )
        return list(reply) if stream else reply

    def complete(self, prompt, stream=False, **body):
        body = {"temperature": 0, "max_tokens": 60, **body}
        reply = self.client.completions.create(
            model=self.model, prompt=prompt, stream=stream, extra_body=body
        )
        return list(reply) if stream else reply

    def post(self, path, **body):
        body = {"model": self.model, **body}
        return httpx.post(f"{self.url}{path}", json=body, timeout=_PATIENCE_S)

    def compile_processes(self):
        found = []
        for child in psutil.Process(self.process.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if "serving.process" in " ".join(child.cmdline()):
                    found.append(child)
        return found

    def series(self):
        """Each value on /metrics, by its name with its labels."""
        lines = httpx.get(f"{self.url}/metrics").text.splitlines()
        samples = (line.rpartition(" ") for line in lines if line and not line.startswith("#"))
        return {name: float(value) for name, _, value in samples}

    def metric(self, name):
        """Summed over its labels."""
        return sum(value for key, value in self.series().items() if key.startswith(name + "{"))


@contextmanager
def running(log, *flags, model, verb="serve", environment=None, **configs):
    """A server that writes to the file `log`. `speculative={...}` is `--speculative-config`."""
    port = free_port()
    command = [VLLM, *verb.split(), model, "--host", "127.0.0.1", "--port", str(port), *flags]
    for name, value in configs.items():
        command += [f"--{name.replace('_', '-')}-config", json.dumps(value)]
    with open(log, "w") as output:
        process = subprocess.Popen(
            command,
            stdout=output,
            stderr=output,
            start_new_session=True,
            env={**os.environ, **(environment or {})},
        )
    try:
        server = Server(port, model, process)
        _await_health(server, log)
        server.series_at_start = server.series()
        yield server
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextmanager
def serve(log, *flags, model=MODEL, **configs):
    """A small server with this backend, whose compile processes must end when it does."""
    small = [
        "--max-model-len=512",
        "--dtype=float32",
        "--enforce-eager",
        f"--kv-cache-memory-bytes={2**28}",
    ]
    with running(log, *small, *flags, model=model, **configs) as server:
        yield server
        compile_processes = server.compile_processes()
        assert compile_processes
        server.process.terminate()
        _, remaining = psutil.wait_procs(compile_processes, timeout=30)
        assert all(child.status() == psutil.STATUS_ZOMBIE for child in remaining)


def _await_health(server, log):
    deadline = time.monotonic() + _PATIENCE_S
    while server.process.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.HTTPError):
            httpx.get(f"{server.url}/health").raise_for_status()
            return
        time.sleep(0.5)
    raise AssertionError(f"the server did not start:\n{Path(log).read_text()[-6000:]}")
