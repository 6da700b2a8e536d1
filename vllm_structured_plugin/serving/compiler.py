"""One compile for each constraint, however many ask, for as long as any of them waits."""

from __future__ import annotations

import asyncio
import json
import logging
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from threading import Lock, RLock

from vllm_structured_plugin.common.constraint import Constraint, LibraryName
from vllm_structured_plugin.common.errors import RefusalError, host_fault, over_limit, shutting_down
from vllm_structured_plugin.common.options import Options
from vllm_structured_plugin.common.stats import Stats
from vllm_structured_plugin.common.vocabulary import Vocabulary
from vllm_structured_plugin.compiler import translate
from vllm_structured_plugin.compiler.translate import Source
from vllm_structured_plugin.libraries import interface
from vllm_structured_plugin.libraries.hosted import HostedLibrary
from vllm_structured_plugin.serving import serialization
from vllm_structured_plugin.serving.background import Background, Work
from vllm_structured_plugin.serving.cache import Cache, Entry, Outcome
from vllm_structured_plugin.serving.compiled import Compiled
from vllm_structured_plugin.serving.sandbox import Sandbox
from vllm_structured_plugin.serving.serialization import SerializedGrammar

logger = logging.getLogger("vllm.structured_plugin")  # under vLLM's, to share its handlers

_LOADING_THREADS = 4  # so that a few large grammars do not hold up a small one

_Task = Callable[[], Awaitable[Entry]]


@dataclass
class _Pending:
    waiters: set[Future[Compiled]] = field(default_factory=set)
    work: Work | None = None


class Compiler:
    """Any thread may use it. Each caller gets a future of its own, and may cancel that."""

    def __init__(
        self, vocabulary: Vocabulary, options: Options, stats: Stats, *, is_brief: bool = True
    ) -> None:
        """`is_brief` is for a server, which tells few problems, and so keeps few."""
        self.loads_templates = False  # a process that only validates needs none
        # With a limit, the grammar libraries run in other processes, where it can be enforced.
        self.library_limit: interface.TimeLimit | None = None
        self._vocabulary = vocabulary
        self._options = options
        self._stats = stats
        self._sandbox = Sandbox(vocabulary, options.compile_limits, is_brief=is_brief)
        self._background = Background(self._sandbox.close)
        self._loaders = ThreadPoolExecutor(_LOADING_THREADS, "structured-load")

        self._lock = RLock()  # guards the three below; a finalizer may call `close` at any time
        self._cache = Cache(options.compile_cache_bytes)
        self._pending: dict[bytes, _Pending] = {}
        self._is_closed = False

        self._libraries_lock = Lock()  # a lock of its own, since a library takes seconds to load
        self._libraries: dict[LibraryName, interface.Loader] = {}

    def warm_up(self) -> None:
        """Start a compile process, so that the first compile does not wait for one."""
        with self._lock:
            if not self._background.has_started:
                self._sandbox.warm_up()

    def submit(self, constraint: Constraint, *, may_shed: bool = False) -> Future[Compiled]:
        """Never blocks. A refusal comes as the future's RefusalError.

        `may_shed` is for a client that can try again: it is refused if too many compiles wait.
        """
        if error := self._size_error(constraint):
            return _resolved(error.problems)
        return self._share(constraint.key, partial(self._compile, constraint, may_shed))

    def adopt(self, serialized: SerializedGrammar) -> Future[Compiled]:
        """Take up what another process has compiled. A program is ready at once."""
        known = self._contents_of(serialized)
        if known is None and not serialized.is_program:
            return self._share(serialized.identity, partial(self._load, serialized))
        self._count_lookup(is_hit=known is not None)
        if known is None:
            known = serialization.unpack(serialized)
            with self._lock:
                self._keep(serialized.identity, Entry(known))
        return _resolved(known)

    def template(self, compiled: Compiled) -> interface.Template:
        """The grammar of a constraint that runs on a grammar library, ready for matchers.

        One that is loaded only now is the caller's to keep, since the cache has not counted it.
        """
        if compiled.template is not None:
            return compiled.template
        source = compiled.target
        assert isinstance(source, Source)
        return self._library(source.library).load(source.text)

    def close(self) -> None:
        with self._lock:
            if self._is_closed:
                return
            self._is_closed = True
        self._background.stop()
        self._loaders.shutdown(wait=False)

    def _library(self, name: LibraryName) -> interface.Loader:
        with self._libraries_lock:
            if name not in self._libraries:
                self._libraries[name] = self._new_library(name)
            return self._libraries[name]

    def _new_library(self, name: LibraryName) -> interface.Loader:
        if self.library_limit is None:
            return interface.create(name, self._vocabulary)
        cache_bytes = self._options.compile_cache_bytes
        return HostedLibrary(name, self._vocabulary, self.library_limit, cache_bytes)

    def _contents_of(self, serialized: SerializedGrammar) -> Compiled | None:
        """They are under the constraint's key if the front end is in this same process."""
        with self._lock:
            for key in (serialized.identity, serialized.constraint_key):
                outcome = self._cache.get(key)
                if isinstance(outcome, Compiled) and outcome.identity == serialized.identity:
                    return outcome
        return None

    def _size_error(self, constraint: Constraint) -> RefusalError | None:
        text = constraint.text
        size = len(text) if text.isascii() else len(text.encode(errors="surrogatepass"))
        size += len(constraint.style.whitespace_pattern or "")
        limit = self._options.max_constraint_bytes
        if size <= limit:
            return None
        error = over_limit(f"has {size:,} bytes", "max_constraint_bytes", limit)
        return translate.with_field_name(constraint, error)

    def _share(self, key: bytes, task: _Task) -> Future[Compiled]:
        """The cached outcome, or else that of the task, which may be under way already."""
        with self._lock:
            outcome = self._cache.get(key)
            self._count_lookup(is_hit=outcome is not None or key in self._pending)
            if outcome is not None:
                return _resolved(outcome)
            if self._is_closed:
                return _resolved(shutting_down().problems)
            pending = self._pending.get(key)
            if pending is None:
                pending = self._pending[key] = _Pending()
                pending.work = self._run(key, pending, task)
                self._background.start(pending.work)
            waiter: Future[Compiled] = Future()
            waiter.add_done_callback(partial(self._leave_if_cancelled, key))
            pending.waiters.add(waiter)
        return waiter

    def _leave_if_cancelled(self, key: bytes, waiter: Future[Compiled]) -> None:
        if not waiter.cancelled():
            return
        with self._lock:
            pending = self._pending.get(key)
            if pending is None or waiter not in pending.waiters:
                return
            pending.waiters.remove(waiter)
            if not pending.waiters and pending.work is not None:
                del self._pending[key]
                self._background.cancel(pending.work)

    async def _run(self, key: bytes, pending: _Pending, task: _Task) -> None:
        """Resolves the waiters whatever happens."""
        try:
            entry = await task()
        except RefusalError as error:
            entry = Entry(error.problems, obstacle=error.problems[0])
        except Exception:
            logger.exception("A constraint could not be compiled.")
            (problem,) = host_fault("could not run its compiler").problems
            entry = Entry((problem,), obstacle=problem)
        with self._lock:
            self._keep(key, entry)
            if self._pending.get(key) is pending:
                del self._pending[key]
        for waiter in pending.waiters:  # outside the lock, since this runs their callbacks
            _resolve(waiter, entry.outcome)

    async def _compile(self, constraint: Constraint, may_shed: bool) -> Entry:
        started = time.perf_counter()
        try:
            translation, obstacle = await self._sandbox.translate(constraint, may_shed=may_shed)
            compiled = Compiled(
                target=translation.target,
                dropped=translation.dropped,
                changes=translation.changes,
                cautions=translation.cautions,
                spells_special=self._spells_special(constraint),
            )
            await self._load_template(compiled)
        except RefusalError as error:
            if error.is_host_fault:
                raise
            raise translate.with_field_name(constraint, error) from None
        finally:
            self._stats.time("compile_seconds", time.perf_counter() - started)
        return Entry(compiled, obstacle)

    async def _load(self, serialized: SerializedGrammar) -> Entry:
        compiled = serialization.unpack(serialized)
        await self._load_template(compiled)
        return Entry(compiled)

    async def _load_template(self, compiled: Compiled) -> None:
        if self.loads_templates and isinstance(compiled.target, Source):
            loading = self._loaders.submit(self.template, compiled)
            compiled.template = await asyncio.wrap_future(loading)

    def _keep(self, key: bytes, entry: Entry) -> None:
        self._cache.put(key, entry)
        self._stats.level("compile_cache_bytes", self._cache.size_bytes)

    def _count_lookup(self, *, is_hit: bool) -> None:
        self._stats.count("compile_cache_lookups/hit" if is_hit else "compile_cache_lookups/miss")

    def _spells_special(self, constraint: Constraint) -> bool:
        if constraint.kind not in ("grammar", "structural_tag"):
            return False
        for name in self._vocabulary.special_names:
            escaped = json.dumps(name)[1:-1]
            if name in constraint.text or escaped in constraint.text:
                return True
        return False


def _resolved(outcome: Outcome) -> Future[Compiled]:
    future: Future[Compiled] = Future()
    _resolve(future, outcome)
    return future


def _resolve(future: Future[Compiled], outcome: Outcome) -> None:
    if not future.set_running_or_notify_cancel():
        return
    if isinstance(outcome, Compiled):
        future.set_result(outcome)
    else:
        future.set_exception(RefusalError(*outcome))
