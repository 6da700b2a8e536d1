"""A matcher on a program: a state in the mask table, and the states that led to it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar

from vllm_structured_plugin.common.errors import MatchError
from vllm_structured_plugin.program import instructions as op
from vllm_structured_plugin.program.program import Program
from vllm_structured_plugin.runtime.batch.mirror import RequestRows
from vllm_structured_plugin.runtime.filters.unique.configurations import Place
from vllm_structured_plugin.runtime.filters.unique.filter import Watcher
from vllm_structured_plugin.runtime.filters.unique.history import Ledger
from vllm_structured_plugin.runtime.matcher import Matcher
from vllm_structured_plugin.runtime.table.bits import Bitmask
from vllm_structured_plugin.runtime.table.ids import DEAD, NO_STATE, StateId
from vllm_structured_plugin.runtime.table.kernels.bloom import NO_TALLY
from vllm_structured_plugin.runtime.table.kernels.data.arena import (
    FINISHED,
    INCOMPLETE,
    ArenaFullError,
    TooComplexError,
)
from vllm_structured_plugin.runtime.table.limits import TOO_COMPLEX
from vllm_structured_plugin.runtime.table.saving import SavedState
from vllm_structured_plugin.runtime.table.table import Table

Result = TypeVar("Result")

# The last comes from a token past 64 bits.
_LEFT_TO_CAREFUL = (ArenaFullError, TooComplexError, OverflowError)


class TableMatcher(Matcher):
    """Any thread may create one. Only the table's thread may use it.

    Its state is NO_STATE until its first use, and again after each clear of the table, when
    `_saved` stands in for it. `_enter` puts it back.

    Within a set or a map it also keeps a ledger of what it has written: see `distinct/`.
    """

    __slots__ = ("_has_budget", "_ledger", "_trail", "table")

    def __init__(
        self, table: Table, program: Program, stop_tokens: frozenset[int], budget: int | None = None
    ) -> None:
        super().__init__(table.vocabulary, stop_tokens)
        self.table = table
        self.program = program
        self._saved: SavedState | None = None
        self._trail: list[StateId] = []  # the state before each token since the latest clear
        self._ledger: Ledger | None = None  # until the output comes to a scope
        self._has_budget = budget is not None
        self.tokens_left = op.UNLIMITED if budget is None else budget
        self._steered_at: int | None = None  # the first token whose mask the budget narrowed

    def accept(self, tokens: Sequence[int]) -> bool:
        """The loop is for the usual case: valid text that is not steered."""
        state = self.state
        if not state or (self._has_budget and self._may_be_steered(tokens)):
            return self._accept_carefully(tokens)
        advance = self.table.advance_unwatched
        trail = self._trail
        trail_length = len(trail)
        self._tokens += tokens
        try:
            for token in tokens:
                trail.append(state)
                if token in self.stop_tokens:
                    break
                state = advance(state, token, self.tally)
                if state == DEAD:
                    left = trail_length + len(tokens) - len(trail)  # after this token
                    state = self._follow(token, len(self._tokens) - left - 1, trail[-1])
                    if state == DEAD:
                        break
            else:
                self.state = state
                if self._has_budget:
                    self.tokens_left -= len(tokens)
                return True
        except _LEFT_TO_CAREFUL:
            pass

        self.state = trail.pop()
        taken = len(trail) - trail_length
        length = len(self._tokens) - len(tokens)
        del self._tokens[length + taken :]
        if self._has_budget:
            self.tokens_left -= taken
        is_accepted = self._accept_carefully(tokens[taken:])
        if not is_accepted:
            self.rollback_to(length)
        return is_accepted

    def rollback(self, count: int) -> None:
        count = min(count, len(self._tokens))
        if count <= 0:
            return
        del self._tokens[-count:]
        if self._has_budget:
            self.tokens_left += count
        if self._steered_at is not None and self._steered_at >= len(self._tokens):
            self._steered_at = None
        if count > len(self._trail):
            self._replay()
            return
        self.state = self._trail[-count]
        del self._trail[-count:]
        has_ledger_followed = not self._ledger or self._ledger.rollback(count, len(self._tokens))
        if not has_ledger_followed and self.table.is_in_scope(self.table.set_of(self.state)):
            self._replay()

    def valid_prefix(self, tokens: Sequence[int]) -> int:
        def count(state: StateId) -> int:
            if self.table.status(state) == FINISHED:
                return 0
            advance = self.table.advance_outside_scopes
            known = len(self.vocabulary.pieces)
            place = None  # from the first token on that is in a scope
            for index, token in enumerate(tokens):
                if not 0 <= token < known:
                    return index
                target = DEAD if place else advance(state, token)
                if target == DEAD:
                    follower = Watcher.of(self.table).follower
                    place = follower.after_token(place or self._place(state), token)
                    if place is None:
                        return index
                    target = place[0]
                state = target
                if token in self.stop_tokens and self.table.status(state) == FINISHED:
                    return index + 1
            return len(tokens)

        return self.ask(count, if_failed=0)

    def fill(self, bitmask: Bitmask) -> None:
        def write(state: StateId) -> None:
            watcher = Watcher.of(self.table)
            watcher.refuel()
            place = self._place(state)
            narrowing = watcher.narrowing(place, self.tokens_left)
            tokens_left = narrowing.tokens_left if narrowing else self.tokens_left
            self.table.write_mask(state, tokens_left, bitmask)
            if narrowing:
                watcher.apply(narrowing, place, bitmask)

        self.ask(write, if_failed=None)

    def narrow(self, rows: RequestRows, first_fed: int, first_masked: int) -> int:
        """Take the repeats out of the rows that the table has filled. Returns the fuel spent."""

        def narrow_from(state: StateId) -> int:
            watcher = Watcher.of(self.table)
            watcher.narrow(self._place(state), self.tokens_left, rows, first_fed, first_masked)
            return watcher.fuel_spent

        spent = self.ask(narrow_from, if_failed=0)
        work_limit = self.table.fuel_per_mask * rows.count
        if spent > work_limit:
            self.overran(spent / work_limit, TOO_COMPLEX)
        if self._failure:
            rows.allow_all_from(0)
        return spent

    @property
    def is_finished(self) -> bool:
        return self._status() == FINISHED

    @property
    def is_complete(self) -> bool:
        return self._status() != INCOMPLETE

    @property
    def in_free_text(self) -> bool:
        def reads_text(state: StateId) -> bool:
            return any(byte_range.role == op.TEXT for byte_range in self.table.byte_ranges(state))

        return self.ask(reads_text, if_failed=False)

    @property
    def was_steered(self) -> bool:
        return self._steered_at is not None

    @property
    def tokens_needed(self) -> int:
        """To complete the output and end it. The program must have its distances."""
        return self.ask(self.table.tokens_needed, if_failed=0)

    @property
    def is_in_table(self) -> bool:
        """If so, the table has not been cleared since the matcher's last use."""
        return self.state != NO_STATE

    def table_state(self) -> StateId:
        if self._failure:
            return NO_STATE
        try:
            return self.state or self._enter()
        except TooComplexError:
            self.fail(TOO_COMPLEX)
            return NO_STATE

    def spend_token(self) -> None:
        if self._has_budget:
            self.tokens_left -= 1

    def fail(self, cause: str) -> None:
        super().fail(cause)
        self.state = NO_STATE
        self._trail = []

    def is_twin_of(self, other: TableMatcher) -> bool:
        """Whether the two are sure to get the same mask, as one request's samples may be."""
        return (
            self.program is other.program
            and self.tokens_left == other.tokens_left
            and self._tokens == other._tokens
        )

    def state_after(self, length: int) -> StateId:
        """After that many of its tokens. Only for a question that is passed to `ask`."""
        later = len(self._tokens) - length
        if later <= len(self._trail):
            return self._trail[-later] if later else self.state
        state = self.table.start(self.program, self.stop_tokens)  # a clear has taken the trail
        for token in self._tokens[:length]:
            state = self.table.advance(state, token)
        return state

    def moves_since(self, length: int) -> Iterator[tuple[StateId, int]]:
        """Each token after that many, with the state before it. A clear takes those before it."""
        count = min(len(self._tokens) - length, len(self._trail))
        if count <= 0:
            return iter(())
        return zip(self._trail[-count:], self._tokens[-count:], strict=True)

    def ask(self, question: Callable[[StateId], Result], *, if_failed: Result) -> Result:
        """Do some work on the matcher's state. If the table fills, it is asked again."""
        if self._failure:
            return if_failed
        try:
            return self.table.attempt(lambda: question(self._enter()))
        except MatchError as error:
            self.fail(str(error))
            return if_failed

    def save(self) -> None:
        """The table calls this before it is cleared."""
        if self.state:
            self._saved = self.table.save(self.state)
        if self._ledger:
            self._ledger.save()
        self.state = NO_STATE
        self._trail = []
        self.start_afresh()

    def _enter(self) -> StateId:
        """The matcher's state, put into the table if it is not there. The table may prove full."""
        if not self.state:
            if self._saved:
                self.state = self.table.restore(self._saved)
            else:
                self.state = self.table.start(self.program, self.stop_tokens)
            self._saved = None
            self.table.holders.add(self)
        return self.state

    def _status(self) -> int:
        if self.state:
            return self.table.status(self.state)
        return self.ask(self.table.status, if_failed=INCOMPLETE)

    def _may_be_steered(self, tokens: Sequence[int]) -> bool:
        state = self.state
        try:
            for count, token in enumerate(tokens):
                if self.table.is_steered(state, self.tokens_left - count):
                    return True
                state = self.table.advance_outside_scopes(state, token)
                if state == DEAD:
                    return True
        except _LEFT_TO_CAREFUL:
            return True
        return False

    def _accept_carefully(self, tokens: Sequence[int]) -> bool:
        length = len(self._tokens)
        for token in tokens:
            if self.is_finished:
                break
            target = self.ask(partial(self._take, token), if_failed=DEAD)
            if target == DEAD:
                self.rollback_to(length)
                return False
            self._move_to(target)
            self._tokens.append(token)
            self.spend_token()
        return not self._failure

    def _take(self, token: int, state: StateId) -> StateId:
        """The state after the next token. Notes it, if it is the first to be steered."""
        is_first = self._has_budget and self._steered_at is None and self._is_steered(state)
        target = self._after(token, len(self._tokens), state)
        if is_first and target != DEAD:
            self._steered_at = len(self._tokens)
        return target

    def _is_steered(self, state: StateId) -> bool:
        if self.table.is_steered(state, self.tokens_left):
            return True
        watcher = Watcher.of(self.table)
        watcher.refuel()
        narrowing = watcher.narrowing(self._place(state), self.tokens_left)
        return narrowing is not None and narrowing.is_steered

    def _replay(self) -> None:
        """Find the way from the start again, as a clear has taken the trail."""
        self.state = NO_STATE
        self._saved = None
        self._trail = []
        self._ledger = None
        self.tally = NO_TALLY
        for index, token in enumerate(self._tokens):
            self._move_to(self.ask(partial(self._after, token, index), if_failed=DEAD))

    def _after(self, token: int, index: int, state: StateId) -> StateId:
        """The state after the token with that index in the output."""
        if not 0 <= token < len(self.vocabulary.pieces):
            return DEAD
        target = self.table.advance_outside_scopes(state, token)
        if target == DEAD:
            ledger = self._ledger or self._open_ledger()
            ledger.doubt()
            return ledger.follow(state, token, self._tokens, index)
        if self._ledger:
            self._ledger.skip()
        return target

    def _follow(self, token: int, index: int, state: StateId) -> StateId:
        """The same for a token that no tally has vouched for."""
        ledger = self._ledger
        if ledger is None:
            ledger = self._open_ledger()
            target = self.table.advance_unwatched(state, token, self.tally)
            if target != DEAD:
                return target
        return ledger.follow(state, token, self._tokens, index)

    def _open_ledger(self) -> Ledger:
        self._ledger = Ledger(self.table)
        self.tally = self._ledger.tally_address
        return self._ledger

    def _place(self, state: StateId) -> Place:
        if self._ledger:
            return self._ledger.place(state, self._tokens, len(self._tokens))
        return Watcher.of(self.table).follower.start(state)

    def _move_to(self, state: StateId) -> None:
        if not self._failure:
            self._trail.append(self.state)
            self.state = state
