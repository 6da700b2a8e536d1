"""Keeps compiled kernels on disk, in a folder that is named for all that went into them.

numba's own cache looks only at the file that defines a function. But compiled code also holds the
functions that it calls and the constants that it reads, and with no bounds checks a stale copy of
those corrupts memory. Nor does that cache notice NUMBA_BOUNDSCHECK.
"""

from __future__ import annotations

import hashlib
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from numba.core.caching import FunctionCache, IndexDataCacheFile

_PREFIX = "kernels-"
# Enough for two versions that share a disk, each with and without bounds checks.
KEPT_FOLDERS = 4


def cache_key(sources: Iterable[Path], *, bounds_checked: bool) -> str:
    digest = hashlib.sha256(b"checked" if bounds_checked else b"unchecked")
    for source in sorted(sources):
        digest.update(hashlib.sha256(source.read_bytes()).digest())
    return digest.hexdigest()[:16]


class KeyedCache(FunctionCache):  # type: ignore[misc]  # numba ships no types
    """One function's cache. numba writes each file atomically, so processes may share it."""

    def __init__(self, function: Callable[..., object], key: str) -> None:
        """Raise RuntimeError if numba finds no folder that it can write to."""
        super().__init__(function)
        self._folder = Path(self.cache_path, _PREFIX + key)
        self._cache_file = IndexDataCacheFile(str(self._folder), self._impl.filename_base, key)

    def save_overload(self, signature: object, compiled: object) -> None:
        # The disk may be full, or another process may be removing folders. Neither stops a start.
        with suppress(OSError):
            self._folder.mkdir(exist_ok=True)
            super().save_overload(signature, compiled)
            self._remove_old_folders()

    def _remove_old_folders(self) -> None:
        folders = self._folder.parent.glob(f"{_PREFIX}*")
        newest_first = sorted(folders, key=lambda folder: folder.stat().st_mtime, reverse=True)
        for folder in newest_first[KEPT_FOLDERS:]:
            shutil.rmtree(folder, ignore_errors=True)
