"""Compiles each constraint once, however many requests ask for it, and caches the outcome."""

from __future__ import annotations

import asyncio
import json
import logging
import selectors
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import Context
from dataclasses import replace
from functools import partial
from threading import RLock, Thread, current_thread
from typing import NamedTuple

from vllm_structured_plugin.common.constraint import Constraint
from vllm_structured_plugin.common.errors import RefusalError, host_fault, over_limit, shutting_down
from vllm_structured_plugin.common.options import Options
from vllm_structured_plugin.common.stats import Stats
from vllm_structured_plugin.common.vocabulary import Vocabulary
from vllm_structured_plugin.compiler.translate import Source, with_field_name
from vllm_structured_plugin.libraries.hosted import Libraries
from vllm_structured_plugin.serving import fallbacks, serialization
from vllm_structured_plugin.serving.cache import Entry, Outcome, new_cache
from vllm_structured_plugin.serving.compiled import CompiledGrammar
from vllm_structured_plugin.serving.library_loader import LibraryLoader
from vllm_structured_plugin.serving.pool import Pool
from vllm_structured_plugin.serving.serialization import SerializedGrammar

logger = logging.getLogger("vllm.structured_plugin")  # under vLLM's, to share its handlers


_Work = Callable[[], Awaitable[Entry]]


class _Pending(NamedTuple):
    running: Future[None]
    waiters: set[Future[CompiledGrammar]]


class SharedCompiler:
    """Any thread may use it. Each caller gets a future of its own, and may cancel that."""

    def __init__(
        self, vocabulary: Vocabulary, options: Options, stats: Stats, *, truncates: bool = True
    ) -> None:
        """A server reports few of a constraint's problems, so it `truncates` their list."""
        self._vocabulary = vocabulary
        self._options = options
        self._stats = stats
        self._pool = Pool(vocabulary, options.compile_limits, truncates=truncates)
        self.libraries = Libraries(vocabulary, options.compile_limits, options.compile_cache_bytes)
        self._loader = LibraryLoader(self.libraries, options.compile_timeout_s)
        # Without this, a library's grammar is loaded only to see whether it is refused.
        self.keeps_native_grammars = False
        # All compiles wait on this one loop. It avoids epoll, whose state a forked child shares.
        self._loop = asyncio.SelectorEventLoop(selectors.PollSelector())
        self._is_stopping = asyncio.Event()
        # The thread starts at the first compile, which is after vLLM has forked.
        self._thread = Thread(target=self._run_loop, name="structured-compile", daemon=True)

        self._lock = RLock()  # guards the three below; a finalizer may call `close` at any time
        self._cache = new_cache(options.compile_cache_bytes)
        self._pending: dict[bytes, _Pending] = {}
        self._is_closed = False

    def warm_up(self) -> None:
        """Start a compile process, so that the first compile does not wait for one."""
        with self._lock:
            if self._thread.ident is None:
                self._pool.warm_up()

    def submit(self, constraint: Constraint, *, may_shed: bool = False) -> Future[CompiledGrammar]:
        """Start a compile without blocking. A refusal comes as the future's RefusalError.

        `may_shed` is for a client that can try again, and is refused if too many compiles wait.
        """
        text = constraint.text
        size = len(text) if text.isascii() else len(text.encode(errors="surrogatepass"))
        size += len(constraint.style.whitespace_pattern or "")
        if size > (limit := self._options.max_constraint_bytes):
            error = over_limit(f"has {size:,} bytes", "max_constraint_bytes", limit)
            return _resolve(Future(), with_field_name(constraint, error).problems)
        return self._share(constraint.key, partial(self._compile, constraint, may_shed))

    def adopt(self, serialized: SerializedGrammar) -> Future[CompiledGrammar]:
        """Take up what another process has compiled. A program is ready at once."""
        known = self._find(serialized)
        if known is None and not serialized.is_program:
            return self._share(serialized.identity, partial(self._unpack, serialized))
        self._count_lookup(is_hit=known is not None)
        if known is None:
            known = serialization.unpack(serialized)
            self._keep(serialized.identity, Entry(known))
        return _resolve(Future(), known)

    def close(self) -> None:
        with self._lock:
            if self._is_closed:
                return
            self._is_closed = True
        if self._thread.ident is None:  # nor could it start, if the interpreter is exiting
            self._end_processes()
            self._loop.close()
        else:
            self._loop.call_soon_threadsafe(self._is_stopping.set)
            if current_thread() is not self._thread:  # a finalizer may run on any thread
                self._thread.join()
        self._loader.close()

    def _end_processes(self) -> None:
        self._pool.close()
        self.libraries.close()

    def _run_loop(self) -> None:
        async def until_closed() -> None:
            await self._is_stopping.wait()
            self._end_processes()  # which makes every job end
            while others := asyncio.all_tasks() - {asyncio.current_task()}:
                await asyncio.wait(others)

        self._loop.run_until_complete(until_closed())
        self._loop.close()

    def _find(self, serialized: SerializedGrammar) -> CompiledGrammar | None:
        # It is under the constraint's key if the front end is in this same process.
        for key in (serialized.identity, serialized.constraint_key):
            with self._lock:
                outcome, _ = self._cache.get(key, (None, None))
            if isinstance(outcome, CompiledGrammar) and outcome.identity == serialized.identity:
                return outcome
        return None

    def _share(self, key: bytes, work: _Work) -> Future[CompiledGrammar]:
        """Return the cached outcome, or else that of the work, which may be under way already."""
        waiter: Future[CompiledGrammar] = Future()
        with self._lock:
            entry = self._cache.get(key)
            self._count_lookup(is_hit=entry is not None or key in self._pending)
            if entry is not None:
                return _resolve(waiter, entry.outcome)
            if self._is_closed:
                return _resolve(waiter, shutting_down().problems)
            if self._thread.ident is None:
                self._thread.start()
            if key not in self._pending:
                # The caller's context would keep its request alive, so the work gets an empty one.
                running = Context().run(
                    asyncio.run_coroutine_threadsafe, self._run(key, work), self._loop
                )
                self._pending[key] = _Pending(running, set())
            self._pending[key].waiters.add(waiter)
            waiter.add_done_callback(partial(self._stop_waiting, key))
        return waiter

    def _stop_waiting(self, key: bytes, waiter: Future[CompiledGrammar]) -> None:
        """Cancel the work when its last waiter has gone."""
        with self._lock:
            pending = self._pending.get(key)
            if pending is not None and waiter in pending.waiters:
                pending.waiters.remove(waiter)
                if not pending.waiters:
                    self._pending.pop(key).running.cancel()

    async def _run(self, key: bytes, work: _Work) -> None:
        try:
            entry = await work()
        except RefusalError as error:
            entry = Entry(error.problems, error.problems[0].category)
        except Exception:
            logger.exception("A constraint could not be compiled.")
            entry = Entry(host_fault("could not run its compiler").problems, "busy")
        with self._lock:
            self._keep(key, entry)
            pending = self._pending.pop(key, None)
        for waiter in pending.waiters if pending else ():  # outside the lock: this runs callbacks
            _resolve(waiter, entry.outcome)

    async def _compile(self, constraint: Constraint, may_shed: bool) -> Entry:
        started = time.perf_counter()
        try:
            found, obstacle = await fallbacks.translate(self._pool, constraint, may_shed=may_shed)
            compiled = CompiledGrammar(**vars(found), spells_special=self._has_special(constraint))
            try:
                return Entry(await self._loaded(compiled, may_shed=may_shed), obstacle)
            except RefusalError as error:
                if error.is_host_fault:
                    raise
                raise with_field_name(constraint, found.own_refusal or error) from None
        finally:
            self._stats.time("compile_seconds", time.perf_counter() - started)

    async def _unpack(self, serialized: SerializedGrammar) -> Entry:
        return Entry(await self._loaded(serialization.unpack(serialized), may_shed=False))

    async def _loaded(self, compiled: CompiledGrammar, *, may_shed: bool) -> CompiledGrammar:
        if not isinstance(compiled.target, Source):
            return compiled
        native = await self._loader.load(compiled.target, may_shed=may_shed)
        return replace(
            compiled, native=native if self.keeps_native_grammars else None, own_refusal=None
        )

    def _keep(self, key: bytes, entry: Entry) -> None:
        with self._lock, suppress(ValueError):  # it is larger than the whole cache
            self._cache[key] = entry
            self._stats.level("compile_cache_bytes", int(self._cache.currsize))

    def _count_lookup(self, *, is_hit: bool) -> None:
        self._stats.count("compile_cache_lookups/hit" if is_hit else "compile_cache_lookups/miss")

    def _has_special(self, constraint: Constraint) -> bool:
        """Return whether the constraint holds the name of a special token, plain or escaped."""
        return constraint.kind in ("grammar", "structural_tag") and any(
            name in constraint.text or json.dumps(name)[1:-1] in constraint.text
            for name in self._vocabulary.special_names
        )


def _resolve(future: Future[CompiledGrammar], outcome: Outcome) -> Future[CompiledGrammar]:
    if future.set_running_or_notify_cancel():
        if isinstance(outcome, CompiledGrammar):
            future.set_result(outcome)
        else:
            future.set_exception(RefusalError(*outcome))
    return future
