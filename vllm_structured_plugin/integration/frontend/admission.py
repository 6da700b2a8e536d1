"""The front end's checks of one constrained request, which is submitted to the compiler once.

A request passes up to four of our patches. The first makes its admission, and hands it on:

1. `routes`, for a stream over HTTP, runs the checks before the first byte of the answer.
2. `inputs`, in `AsyncLLM.add_request`, waits for the compile off the event loop.
3. `inputs`, in `InputProcessor.process_inputs`, runs the checks and accepts the request.
4. `validation`, inside that, is told that the constraint is compiled already.

Each prompt of a request has parameters, and so an admission, of its own. They share one log.
"""

from __future__ import annotations

import asyncio
import copy
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from vllm_structured_plugin.compile.compiler import Compiled
from vllm_structured_plugin.errors import OptionError, RefusalError, refusal
from vllm_structured_plugin.integration.frontend.validation import RefusedRequestError
from vllm_structured_plugin.integration.shared import metrics
from vllm_structured_plugin.integration.shared.messages import Attachment
from vllm_structured_plugin.integration.shared.params import constraint_if_readable
from vllm_structured_plugin.integration.shared.request_log import RequestLog
from vllm_structured_plugin.integration.shared.submission import Submission, submit, token_budget
from vllm_structured_plugin.service import Service

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.sampling_params import SamplingParams

_HANDED_ON: Attachment[Admission] = Attachment("admission")


class Admission:
    """Making one starts the compile. The checks raise RefusedRequestError, and may be repeated."""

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
        self._outcome: Submission | RefusalError | OptionError
        try:
            self._outcome = submit(service, params, self._config)
        except (RefusalError, OptionError) as error:
            self._outcome = error  # for the first check to report

    @classmethod
    def of(
        cls, service: Service, config: VllmConfig, params: SamplingParams, log: RequestLog
    ) -> Admission:
        """The one that was handed on with the parameters if it still holds, or else a new one."""
        handed_on = _HANDED_ON.get(params)
        if handed_on is not None and handed_on._holds_for(params):
            return handed_on
        return cls(service, config, params, log)

    def hand_on(self, params: SamplingParams) -> None:
        """Only with parameters that no other request will use."""
        _HANDED_ON.put(params, self)

    async def prepare(self) -> None:
        """Wait until no check would block the event loop. Refuses nothing."""
        submission = self._outcome
        if not isinstance(submission, Submission):
            return
        with suppress(RefusalError):  # the checks raise it again
            if not submission.compiling.done():
                await asyncio.wrap_future(submission.compiling)
            compiled = submission.compiling.result()
            if submission.options.finish_within_budget and compiled.tokens_needed is None:
                await asyncio.to_thread(self._service.tokens_needed, compiled)

    def compile(self) -> Compiled:
        with self._reporting():
            return self._submission().compiling.result()

    def check_budget(self, prompt_length: int) -> None:
        with self._reporting():
            submission = self._submission()
            if submission.options.finish_within_budget:
                budget = token_budget(self._max_tokens, prompt_length, self._max_model_len)
                self._service.check_budget(submission.compiling.result(), budget)

    def check_beam_search(self) -> None:
        with self._reporting():
            if self._submission().options.finish_within_budget:
                reason = '"finish_within_budget" does not work with beam search.'
                raise refusal("unsupported", reason)

    def accept(self) -> None:
        """The request will run: tell the operator what of its constraint is not enforced."""
        with self._reporting():
            submission = self._submission()
            if dropped := submission.compiling.result().dropped:
                self._log.relaxed(self._service.stats, submission.constraint, dropped)

    def _submission(self) -> Submission:
        if not isinstance(self._outcome, Submission):
            raise self._outcome
        return self._outcome

    def _holds_for(self, params: SamplingParams) -> bool:
        """Parameters can change on the way.

        The Responses API sets `max_tokens` anew after each tool call, and a caller of `AsyncLLM`
        may edit its schema in place while the compile is awaited.
        """
        submission = self._outcome
        if not isinstance(submission, Submission):
            return False  # there is nothing to compare with
        if params.max_tokens != self._max_tokens or params.extra_args != self._extra_args:
            return False
        asked = constraint_if_readable(params.structured_outputs, self._config, submission.options)
        return asked == submission.constraint

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        """Logs and counts a refusal, and raises it in vLLM's terms. Publishes the metrics."""
        stats = self._service.stats
        try:
            yield
        except (RefusalError, OptionError) as error:
            server_options = self._service.options
            constraint = constraint_if_readable(self._structured, self._config, server_options)
            self._log.refused(stats, constraint, error)
            raise RefusedRequestError.because(error) from None
        finally:
            metrics.publish(stats.drain(), metrics.FRONT_END)
