"""Holds the grammar libraries of one vocabulary, and starts each at its first use."""

from collections.abc import Callable
from functools import partial
from threading import Lock

from vllm_structured_plugin.common.constraint import LibraryName
from vllm_structured_plugin.common.vocabulary import Vocabulary
from vllm_structured_plugin.compiler.translate import Source
from vllm_structured_plugin.libraries.hosted import HostedLibrary
from vllm_structured_plugin.libraries.interface import Loader, NativeGrammar, TimeLimit
from vllm_structured_plugin.libraries.loading import load_library


class Libraries:
    """Any thread may use it."""

    def __init__(
        self, vocabulary: Vocabulary, limit: TimeLimit | None = None, cache_bytes: int = 0
    ) -> None:
        """With a limit, the libraries run in other processes, where it can be enforced."""
        self._start: Callable[[LibraryName, Vocabulary], Loader] = load_library
        if limit:
            self._start = partial(HostedLibrary, limit=limit, cache_bytes=cache_bytes)
        self._vocabulary = vocabulary
        self._lock = Lock()
        self._started: dict[LibraryName, Loader] = {}

    def load(self, source: Source) -> NativeGrammar:
        """Load a source that a compile process has prepared. This may take seconds."""
        with self._lock:
            if source.library not in self._started:
                self._started[source.library] = self._start(source.library, self._vocabulary)
        return self._started[source.library].load(source.text)
