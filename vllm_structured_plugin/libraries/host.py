"""The processes in which a grammar library runs. `hosted.py` is the other end.

Neither library can be stopped within a compile or a mask, and either may take many seconds. A
process can be stopped. There are three kinds, each forked from the one above:

- The *host* has imported the library and indexed the vocabulary, which takes seconds.
- A *keeper* has compiled one grammar. If that passes a limit, or crashes, only the keeper dies.
- Its *runner* has that grammar's matchers. A call that passes its deadline kills it, and the keeper
  forks another.

Each ends when the server closes its socket.
"""

from __future__ import annotations

import ctypes
import gc
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle

import numpy as np

from vllm_structured_plugin.common import children
from vllm_structured_plugin.common.constraint import LibraryName
from vllm_structured_plugin.common.errors import MatchError, RefusalError, refusal
from vllm_structured_plugin.common.vocabulary import Vocabulary
from vllm_structured_plugin.libraries.host_protocol import INTERRUPTED, STARTED, Call, Load, Reply
from vllm_structured_plugin.libraries.interface import Library, NativeGrammar, NativeMatcher


def main() -> None:
    children.set_up_child()
    os.setpgid(0, 0)  # so that the server can end the keepers with the host
    server = Connection(int(sys.argv[1]))
    with suppress(EOFError, OSError):  # the server has gone
        name, vocabulary = server.recv()
        library = load_library(name, vocabulary)
        gc.freeze()  # a collection would copy every page into the process that runs it
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that keepers need no waiting for
        while True:
            with Connection(recv_handle(server)) as client:
                _fork(partial(_keep, server, client, library, vocabulary.words))


def load_library(name: LibraryName, vocabulary: Vocabulary) -> Library:
    """Import the library and index the vocabulary for it, which takes seconds."""
    match name:
        case "llguidance":
            from vllm_structured_plugin.libraries.llguidance_library import Llguidance

            return Llguidance(vocabulary)
        case "xgrammar":
            from vllm_structured_plugin.libraries.xgrammar_library import Xgrammar

            return Xgrammar(vocabulary)


def _fork(work: Callable[[], None]) -> int:
    """Return the id of a new process that does the work, and then exits."""
    process_id = os.fork()
    if process_id == 0:
        try:
            work()
        except (EOFError, OSError):
            pass  # the server has closed the socket
        except BaseException as error:  # a panic in Rust is no Exception
            traceback.print_tb(error.__traceback__)  # without the message, which may quote a client
        os._exit(0)
    return process_id


def _keep(server: Connection, client: Connection, library: Library, words: int) -> None:
    server.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    client.send(STARTED)
    load: Load = client.recv()
    try:
        with children.limited(load.cpu_s, load.memory_bytes):
            native = library.load(load.text, load.syntax)
            _check_first_mask(native, words)
    except RefusalError as error:
        client.send(error)
        return
    with suppress(AttributeError):  # only glibc has this, and keeps what the parser has freed
        ctypes.CDLL(None).malloc_trim(0)
    client.send(native.size_bytes)
    while True:
        _, status = os.waitpid(_fork(_Runner(client, native, words).serve), 0)
        if os.waitstatus_to_exitcode(status) != -signal.SIGPROF:
            return
        client.send(INTERRUPTED)


def _check_first_mask(native: NativeGrammar, words: int) -> None:
    trial = native.matcher()
    first_mask = np.zeros(words, np.int32)
    try:
        trial.fill(first_mask)
    except MatchError as error:
        raise refusal("unsupported", f"fails at its first token. {error}") from None
    if not first_mask.any() and not trial.is_complete():
        raise refusal("unsatisfiable", "allows no text at all.")


class _Runner:
    def __init__(self, client: Connection, native: NativeGrammar, words: int) -> None:
        self._client = client
        self._native = native
        self._matchers: dict[int, NativeMatcher] = {}
        self._row = np.zeros(words, np.int32)

    def serve(self) -> None:
        while True:
            call = Call(*self._client.recv())
            for number in call.dropped:
                self._matchers.pop(number, None)
            children.set_deadline(call.deadline_s)
            reply: tuple[object, ...] | str
            try:
                reply = tuple(self._run(call))
            except MatchError as error:
                reply = str(error)
            children.set_deadline(0)
            self._client.send(reply)

    def _run(self, call: Call) -> Reply:
        started = time.thread_time()
        if call.number not in self._matchers:
            self._matchers[call.number] = self._native.matcher()
        current = self._matchers[call.number]
        if call.undone:
            current.rollback(call.undone)
        taken = 0
        while taken < len(call.tokens) and current.consume(call.tokens[taken]):
            taken += 1
        mask = b""
        if call.wants_mask:
            current.fill(self._row)
            mask = self._row.tobytes()
        return Reply(taken, current.is_complete(), mask, cpu_s=time.thread_time() - started)


if __name__ == "__main__":
    main()
