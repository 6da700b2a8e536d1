"""The front end's checks of one constrained request, which is submitted to the compiler once.

A request passes up to four of our patches. The first makes its admission, and attaches it:

1. `routes`, for a stream over HTTP, runs the checks before the first byte of the answer.
2. `async_engine`, in `AsyncLLM.add_request`, waits for the compile off the event loop.
3. `inputs`, in `InputProcessor.process_inputs`, runs the checks, accepts the request, and adds what
   was compiled for the engine.
4. `validation`, inside that, is told that the constraint is compiled already.

Each prompt of a request has parameters, and so an admission, of its own. They share one log.
"""

from __future__ import annotations

import asyncio
import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, NoReturn

from vllm_structured_plugin.common.constraint import Change, LoopEnding
from vllm_structured_plugin.common.errors import OptionError, RefusalError, refusal
from vllm_structured_plugin.integration.frontend import (
    overload,
    reasoning_room,
    repeats,
    validation,
)
from vllm_structured_plugin.integration.shared import logprobs, messages, metrics
from vllm_structured_plugin.integration.shared.messages import Attachment
from vllm_structured_plugin.integration.shared.params import constraint_if_readable
from vllm_structured_plugin.integration.shared.request_log import RequestLog
from vllm_structured_plugin.integration.shared.submission import Submission, submit, token_budget
from vllm_structured_plugin.serving.compiled import CompiledGrammar
from vllm_structured_plugin.serving.service import Service

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.sampling_params import SamplingParams
    from vllm.v1.engine.input_processor import InputProcessor

_ATTACHED: Attachment[Admission] = Attachment("admission")
# No parser's markers take this many tokens. With more to spare, the prompt need not be read.
_AMPLE_ROOM = 64


class Admission:
    """Making one starts the compile. The checks raise vLLM's errors, and may be repeated."""

    def __init__(
        self, service: Service, config: VllmConfig, params: SamplingParams, log: RequestLog
    ) -> None:
        self._service = service
        self._config = config.structured_outputs_config
        self._max_model_len = config.model_config.max_model_len
        self._log = log
        # All that `submit` reads of the parameters.
        self._structured = params.structured_outputs
        self._extra_args = copy.copy(params.extra_args)
        self._max_tokens = params.max_tokens
        self._dropped_by = repeats.dropped_by(config, params)
        self._outcome: Submission | RefusalError | OptionError
        try:
            self._outcome = submit(
                service,
                params,
                self._config,
                may_shed=overload.client_can_retry(),
                drops_repeats=self._dropped_by != messages.BY_NOBODY,
            )
            if logprobs.are_wanted(self._outcome.options, params):
                logprobs.refuse_for(logprobs.obstacle(config))
        except (RefusalError, OptionError) as error:
            self._outcome = error  # for the first check to report

    @classmethod
    def of(
        cls, service: Service, config: VllmConfig, params: SamplingParams, log: RequestLog
    ) -> Admission:
        """Return the admission that came with the parameters if it still holds, or a new one."""
        attached = cls.attached(params)
        if attached is not None and attached._holds_for(config, params):
            return attached
        return cls(service, config, params, log)

    @staticmethod
    def attached(params: SamplingParams) -> Admission | None:
        return _ATTACHED.get(params)

    def attach(self, params: SamplingParams) -> None:
        """Attach this to parameters that no other request will use."""
        _ATTACHED.put(params, self)

    def pin(self, params: SamplingParams) -> None:
        """Give our copy of the parameters what was read, since the caller may edit its own.

        A schema then travels as its text, which is also cheaper to copy, send and read again.
        """
        assert params.structured_outputs is not None
        with self._reporting():
            text = self._submission().constraint.text
        structured = copy.copy(params.structured_outputs)
        if structured.json is not None:
            structured.json = text
        structured.choice = copy.copy(structured.choice)
        params.structured_outputs = structured
        params.extra_args = copy.copy(params.extra_args)

    async def prepare(self) -> None:
        """Wait until no check would block the event loop. Refuses nothing.

        If the task is cancelled, so is the compile, unless another request waits for it.
        """
        submission = self._outcome
        if not isinstance(submission, Submission):
            return
        with suppress(RefusalError):  # the checks raise it again
            if not submission.compiling.done():
                await asyncio.wrap_future(submission.compiling)
            compiled = submission.compiling.result()
            is_steered = submission.options.finish_within_budget
            if is_steered and compiled.target not in self._service.shortest_outputs:
                await asyncio.to_thread(self._service.tokens_needed, compiled)

    def compile(self) -> CompiledGrammar:
        with self._reporting():
            return self._submission().compiling.result()

    def check_budget(self, prompt_length: int) -> None:
        with self._reporting():
            submission = self._submission()
            if submission.options.finish_within_budget:
                budget = token_budget(self._max_tokens, prompt_length, self._max_model_len)
                self._service.check_budget(submission.compiling.result(), budget)

    def check_reasoning_room(
        self, processor: InputProcessor, prompt: Sequence[int], hints: reasoning_room.Hints
    ) -> None:
        with self._reporting():
            submission = self._submission()
            if not submission.options.finish_within_budget:
                return
            service = self._service
            compiled = submission.compiling.result()
            budget = token_budget(self._max_tokens, len(prompt), self._max_model_len)
            if budget < service.tokens_needed(compiled) + _AMPLE_ROOM:
                room = reasoning_room.tokens_needed(processor, prompt, hints, service.vocabulary)
                service.check_budget(compiled, budget, room)

    def check_beam_search(self) -> None:
        with self._reporting():
            options = self._submission().options
            if options.finish_within_budget:
                reason = '"finish_within_budget" does not work with beam search.'
                raise refusal("unsupported", reason)
            if options.loop_ending is LoopEnding.REQUIRED:
                raise refusal("unsupported", '"end_loops" does not work with beam search.')
            if options.logprobs_before_mask and "logprobs_before_mask" in options.set_by_request:
                reason = '"logprobs_before_mask" does not work with beam search.'
                raise refusal("unsupported", reason)

    def refuse(self, reason: str) -> NoReturn:
        with self._reporting():
            raise refusal("unsupported", reason)

    def accept(self) -> None:
        """The request will run: tell the operator what of its constraint is not enforced."""
        with self._reporting():
            submission = self._submission()
            if dropped := submission.compiling.result().dropped:
                self._log.relaxed(self._service.stats, submission.constraint, dropped)

    def send_with(self, params: SamplingParams) -> None:
        """Add what was compiled to the parameters that go to the engine."""
        submission = self._submission()
        compiled = submission.compiling.result()
        self.pin(params)
        messages.attach_grammar(params, self._service.serialize(submission.constraint, compiled))
        if submission.constraint.style.drops_repeats and Change.REPEATS in compiled.changes:
            messages.set_dropped_by(params, self._dropped_by)

    def _submission(self) -> Submission:
        if not isinstance(self._outcome, Submission):
            raise self._outcome
        return self._outcome

    def _holds_for(self, config: VllmConfig, params: SamplingParams) -> bool:
        """Parameters can change on the way.

        The Responses API sets `max_tokens` anew after each tool call.
        """
        submission = self._outcome
        if not isinstance(submission, Submission):
            return False  # there is nothing to compare with
        if submission.compiling.cancelled():
            return False
        if params.max_tokens != self._max_tokens or params.extra_args != self._extra_args:
            return False
        if repeats.dropped_by(config, params) != self._dropped_by:
            return False
        asked = constraint_if_readable(params.structured_outputs, self._config, submission.options)
        if asked and submission.constraint.style.drops_repeats:
            asked = asked.dropping_repeats()
        return asked == submission.constraint

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        """Log and count a refusal, and raise it in vLLM's terms. Publish the metrics."""
        stats = self._service.stats
        try:
            yield
        except (RefusalError, OptionError) as error:
            server_options = self._service.options
            constraint = constraint_if_readable(self._structured, self._config, server_options)
            self._log.refused(stats, constraint, error)
            raise validation.for_vllm(error) from None
        finally:
            metrics.publish(stats.drain(), metrics.FRONT_END)
