"""One compile for each constraint, however many ask, and a cache of the results."""

from __future__ import annotations

import json
import logging
import math
import sys
import time
from concurrent.futures import Future
from dataclasses import dataclass
from threading import Lock, Thread, current_thread

from cachetools import TLRUCache

from vllm_structured_plugin.compile import route
from vllm_structured_plugin.compile.route import Source
from vllm_structured_plugin.compile.sandbox import Sandbox
from vllm_structured_plugin.config import Options
from vllm_structured_plugin.constraint import Change, Constraint
from vllm_structured_plugin.engines import matcher
from vllm_structured_plugin.errors import Problem, RefusalError, over_limit, refusal
from vllm_structured_plugin.program.program import Program
from vllm_structured_plugin.stats import Stats
from vllm_structured_plugin.vocabulary import Vocabulary

logger = logging.getLogger("vllm.structured_plugin")  # under vLLM's, to share its handlers

_ENTRY_OVERHEAD_BYTES = 2048  # an allowance for the objects around an entry's texts and code
# These failures may have been the machine's fault, so they are forgotten and tried again.
_RETRY_AFTER_S = {"timeout": 300, "crash": 300, "busy": 5}


@dataclass(eq=False)
class Compiled:
    """What all requests with one constraint share: its `Translation`, and what the server adds."""

    # As in `Translation`.
    target: Program | Source
    dropped: tuple[Problem, ...]
    changes: frozenset[Change]
    cautions: tuple[Problem, ...]

    spells_special: bool  # whether a literal in it holds the text of a special token
    template: matcher.Template | None = None  # of a Source, once it is loaded
    tokens_needed: int | None = None  # by the shortest output, once it is known; 0 if too many


@dataclass(frozen=True)
class _CacheEntry:
    # A refusal is kept as its problems: an exception would keep its traceback's frames alive.
    outcome: Compiled | tuple[Problem, ...]
    size_bytes: int
    lifetime_s: float


class Compiler:
    """Any thread may use it. Each compile has a thread of its own, which waits for the sandbox."""

    def __init__(self, vocabulary: Vocabulary, options: Options, stats: Stats) -> None:
        self.loads_templates = False  # a process that only validates needs none
        self._vocabulary = vocabulary
        self._options = options
        self._stats = stats
        self._sandbox = Sandbox(vocabulary, options.compile_limits)

        self._lock = Lock()  # guards the three below
        self._cache: TLRUCache[Constraint, _CacheEntry] = TLRUCache(
            options.compile_cache_bytes,
            ttu=lambda _constraint, entry, now: now + entry.lifetime_s,
            getsizeof=lambda entry: entry.size_bytes,
        )
        self._pending: dict[Constraint, Future[Compiled]] = {}
        self._threads: set[Thread] = set()

        self._libraries_lock = Lock()  # a lock of its own, since a library takes seconds to load
        self._libraries: dict[matcher.LibraryName, matcher.Library] = {}

    def submit(self, constraint: Constraint) -> Future[Compiled]:
        """Never blocks. A refusal comes as the future's RefusalError."""
        future: Future[Compiled] = Future()
        future.set_running_or_notify_cancel()  # others may be waiting too, so none can cancel it
        if problems := self._size_problems(constraint):
            _resolve(future, problems)
            return future
        with self._lock:
            entry = self._cache.get(constraint)
            pending = self._pending.get(constraint)
            is_new = entry is None and pending is None
            if is_new:
                self._pending[constraint] = future
                self._start_thread(constraint)
        self._stats.count("compile_cache_lookups/miss" if is_new else "compile_cache_lookups/hit")
        if entry is not None:
            _resolve(future, entry.outcome)
        return pending or future

    def template(self, compiled: Compiled) -> matcher.Template:
        """The grammar of a constraint that runs on a grammar library, loaded into this process."""
        if compiled.template is None:
            source = compiled.target
            assert isinstance(source, Source)
            compiled.template = self._library(source.library).load(source.text)
        return compiled.template

    def close(self) -> None:
        self._sandbox.close()
        with self._lock:
            threads = self._threads - {current_thread()}  # a finalizer may run on one of them
        for thread in threads:
            thread.join()

    def _library(self, name: matcher.LibraryName) -> matcher.Library:
        with self._libraries_lock:
            if name not in self._libraries:
                self._libraries[name] = matcher.create(name, self._vocabulary)
            return self._libraries[name]

    def _size_problems(self, constraint: Constraint) -> tuple[Problem, ...]:
        text = constraint.text
        size = len(text) if text.isascii() else len(text.encode(errors="surrogatepass"))
        size += len(constraint.style.whitespace_pattern or "")
        limit = self._options.max_constraint_bytes
        if size <= limit:
            return ()
        error = over_limit(f"has {size:,} bytes", "max_constraint_bytes", limit)
        return route.with_field_name(constraint, error).problems

    def _start_thread(self, constraint: Constraint) -> None:
        thread = Thread(
            target=self._compile_and_share,
            args=(constraint,),
            name="structured-compile",
            daemon=True,
        )
        self._threads.add(thread)
        thread.start()

    def _compile_and_share(self, constraint: Constraint) -> None:
        started = time.perf_counter()
        entry = self._compile_or_refuse(constraint)
        self._stats.time("compile_seconds", time.perf_counter() - started)
        with self._lock:
            if entry.size_bytes <= self._cache.maxsize:
                self._cache[constraint] = entry
            future = self._pending.pop(constraint)
            self._stats.level("compile_cache_bytes", int(self._cache.currsize))
        _resolve(future, entry.outcome)  # outside the lock, since it runs the waiters' callbacks
        with self._lock:
            self._threads.discard(current_thread())

    def _compile_or_refuse(self, constraint: Constraint) -> _CacheEntry:
        """Never raises, since requests are waiting for the outcome."""
        try:
            return self._compile(constraint)
        except RefusalError as error:
            problems = route.with_field_name(constraint, error).problems
        except Exception:
            logger.exception("Constraint %s could not be compiled.", constraint.digest)
            problems = refusal("crash", "The compiler could not be run.").problems
        size = _key_bytes(constraint) + len(str(problems))
        return _CacheEntry(problems, size, _lifetime_s(problems[0]))

    def _compile(self, constraint: Constraint) -> _CacheEntry:
        translation, hurried_by = self._sandbox.translate(constraint)
        compiled = Compiled(
            target=translation.target,
            dropped=translation.dropped,
            changes=translation.changes,
            cautions=translation.cautions,
            spells_special=self._spells_special(constraint),
        )
        size = _key_bytes(constraint) + len(str(compiled.dropped + compiled.cautions))
        if isinstance(compiled.target, Program):
            size += compiled.target.size_bytes
        else:
            size += len(compiled.target.text)
            if self.loads_templates:
                size += self.template(compiled).size_bytes
        return _CacheEntry(compiled, size, _lifetime_s(hurried_by))

    def _spells_special(self, constraint: Constraint) -> bool:
        if constraint.kind not in ("grammar", "structural_tag"):
            return False
        for name in self._vocabulary.special_names:
            escaped = json.dumps(name)[1:-1]
            if name in constraint.text or escaped in constraint.text:
                return True
        return False


def _key_bytes(constraint: Constraint) -> int:
    pattern = constraint.style.whitespace_pattern
    return _ENTRY_OVERHEAD_BYTES + sys.getsizeof(constraint.text) + sys.getsizeof(pattern)


def _lifetime_s(obstacle: Problem | None) -> float:
    """How long to cache an outcome, given what kept the constraint from compiling in full."""
    if obstacle is None:
        return math.inf
    return _RETRY_AFTER_S.get(obstacle.category, math.inf)


def _resolve(future: Future[Compiled], outcome: Compiled | tuple[Problem, ...]) -> None:
    if isinstance(outcome, Compiled):
        future.set_result(outcome)
    else:
        future.set_exception(RefusalError(*outcome))
