"""One compile for each constraint, however many ask, and a cache of the results."""

from __future__ import annotations

import json
import logging
import math
import sys
import time
from concurrent.futures import Future
from dataclasses import dataclass, replace
from threading import Lock, Thread, current_thread

from cachetools import TLRUCache

from vllm_structured_plugin import marks
from vllm_structured_plugin.compile import route
from vllm_structured_plugin.compile.route import Source, Translation
from vllm_structured_plugin.compile.pool import Sandbox
from vllm_structured_plugin.config import Options
from vllm_structured_plugin.constraint import Change, Constraint
from vllm_structured_plugin.engines import matcher
from vllm_structured_plugin.errors import Problem, RefusalError, over_limit, refusal
from vllm_structured_plugin.program.instructions import Program
from vllm_structured_plugin.stats import Stats
from vllm_structured_plugin.vocabulary import Vocabulary

logger = logging.getLogger("vllm.structured_plugin")  # under vLLM's, to share its handlers

_ENTRY_BYTES = 2048
_RETRY_S = {"timeout": 300, "crash": 300, "busy": 5}  # these may have been the machine's fault


@dataclass(eq=False)
class Compiled:
    target: Program | Source
    dropped: tuple[Problem, ...]
    spells_special: bool  # whether a literal in it holds the text of a special token
    changes: frozenset[Change] = frozenset()  # that the intended reading made
    cautions: tuple[Problem, ...] = ()
    template: matcher.Template | None = None  # of a Source, once it is loaded
    tokens_needed: int | None = None  # by the shortest output, once it is known; 0 if too many


@dataclass(frozen=True)
class _Entry:
    outcome: Compiled | tuple[Problem, ...]
    size: int
    fault: str = ""  # the category of what kept it from being compiled in full


class Compiler:
    def __init__(self, vocabulary: Vocabulary, options: Options, stats: Stats) -> None:
        self.loads_templates = False  # a process that only validates needs none
        self._vocabulary = vocabulary
        self._options = options
        self._stats = stats
        self._sandbox = Sandbox(vocabulary, options)
        self._lock, self._engine_lock = Lock(), Lock()
        self._cache: TLRUCache[Constraint, _Entry] = TLRUCache(
            options.compile_cache_bytes, _expiry, getsizeof=lambda entry: entry.size
        )
        self._pending: dict[Constraint, Future[Compiled]] = {}
        self._threads: set[Thread] = set()
        self._engines: dict[str, matcher.Engine] = {}

    def submit(self, constraint: Constraint) -> Future[Compiled]:
        """Never blocks. A refusal comes as the future's RefusalError."""
        future: Future[Compiled] = Future()
        future.set_running_or_notify_cancel()  # others may be waiting too, so none can cancel it
        if problems := self._oversized(constraint):
            _resolve(future, problems)
            return future
        with self._lock:
            entry = self._cache.get(constraint)
            shared = self._pending.get(constraint)
            if not entry and not shared:
                self._pending[constraint] = future
                thread = Thread(target=self._run, args=(constraint,), name="structured-compile")
                thread.daemon = True
                self._threads.add(thread)
                thread.start()
        self._stats.count("compile_cache_lookups/" + ("hit" if entry or shared else "miss"))
        if entry:
            _resolve(future, entry.outcome)
        return shared or future

    def template(self, compiled: Compiled) -> matcher.Template:
        if compiled.template is None:
            assert isinstance(compiled.target, Source)
            name = compiled.target.engine
            with self._engine_lock:
                if name not in self._engines:
                    self._engines[name] = matcher.create(name, self._vocabulary)
            compiled.template = self._engines[name].load(compiled.target.text)
        return compiled.template

    def close(self) -> None:
        self._sandbox.close()
        with self._lock:
            threads = self._threads - {current_thread()}
        for thread in threads:
            thread.join()

    def _oversized(self, constraint: Constraint) -> tuple[Problem, ...]:
        size, limit = len(constraint.text), self._options.max_constraint_bytes
        if not constraint.text.isascii():
            size = len(constraint.text.encode(errors="surrogatepass"))
        size += len(constraint.style.whitespace_pattern or "")
        if size <= limit:
            return ()
        error = over_limit(f"has {size:,} bytes", "max_constraint_bytes", limit)
        return route.named(constraint, error).problems

    def _run(self, constraint: Constraint) -> None:
        started = time.perf_counter()
        entry = self._compile(constraint)
        self._stats.time("compile_seconds", time.perf_counter() - started)
        with self._lock:
            if entry.size <= self._cache.maxsize:
                self._cache[constraint] = entry
            future = self._pending.pop(constraint)
            self._stats.level("compile_cache_bytes", int(self._cache.currsize))
        _resolve(future, entry.outcome)
        with self._lock:
            self._threads.discard(current_thread())

    def _compile(self, constraint: Constraint) -> _Entry:
        texts = constraint.text, constraint.style.whitespace_pattern
        size = _ENTRY_BYTES + sum(map(sys.getsizeof, texts))
        try:
            found, fault = self._translate(constraint)
            spells_special = self._spells_special(constraint)
            compiled = Compiled(
                found.target, found.dropped, spells_special, found.changes, found.cautions
            )
            size += len(str(found.dropped + found.cautions))
            if isinstance(found.target, Program):
                size += len(found.target.code) + len(
                    found.target.identity
                )  # hashed off the hot path
            else:
                size += len(found.target.text)
                size += self.template(compiled).size_bytes if self.loads_templates else 0
        except RefusalError as error:
            problems = route.named(constraint, error).problems
            return _Entry(problems, size + len(str(problems)), problems[0].category)
        except Exception:
            logger.exception("Constraint %s could not be compiled.", constraint.digest)
            return _Entry(
                refusal("crash", "The compiler could not be run.").problems, size, "crash"
            )
        return _Entry(compiled, size, fault)

    def _translate(self, constraint: Constraint) -> tuple[Translation, str]:
        """Tools that are not strict must not fail a request, even by being slow or large."""
        try:
            return self._sandbox.translate(constraint), ""
        except RefusalError as error:
            problem, style = error.problems[0], constraint.style
            is_too_much = problem.category in ("timeout", "crash", "limit") and not problem.tool
            if not (
                is_too_much and style.forgives_tools and marks.has_lenient_tool(constraint.text)
            ):
                raise
        # Said here, since it may happen in the engine alone, where no request is logged.
        logger.warning(
            "Constraint %s could not be compiled in full (%s). Its tools that are not strict are "
            "cut down.",
            constraint.digest,
            problem.category,
        )
        hurried = replace(constraint, style=replace(style, is_hurried=True))
        return self._sandbox.translate(hurried), problem.category

    def _spells_special(self, constraint: Constraint) -> bool:
        if constraint.kind not in ("grammar", "structural_tag"):
            return False
        names, text = self._vocabulary.special_names, constraint.text
        return any(name in text or json.dumps(name)[1:-1] in text for name in names)


def _expiry(constraint: Constraint, entry: _Entry, now: float) -> float:
    return now + _RETRY_S.get(entry.fault, math.inf)


def _resolve(future: Future[Compiled], outcome: Compiled | tuple[Problem, ...]) -> None:
    if isinstance(outcome, Compiled):
        future.set_result(outcome)
    else:
        future.set_exception(RefusalError(*outcome))
