"""The front end's checks of one constrained request."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from vllm_structured_plugin.compile.compiler import Compiled
from vllm_structured_plugin.config import Options
from vllm_structured_plugin.constraint import Constraint
from vllm_structured_plugin.errors import OptionError, RefusalError
from vllm_structured_plugin.integration.frontend import validation
from vllm_structured_plugin.integration.shared import metrics
from vllm_structured_plugin.integration.shared.params import constraint_if_readable, constraint_of
from vllm_structured_plugin.integration.shared.request_log import RequestLog
from vllm_structured_plugin.integration.shared.request_options import request_options
from vllm_structured_plugin.service import Service

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.sampling_params import SamplingParams


class Admission:
    def __init__(
        self, service: Service, config: VllmConfig, params: SamplingParams, log: RequestLog
    ) -> None:
        self._service = service
        self._config = config
        self._params = params
        self._log = log
        self._compiling: Future[Compiled] | None = None

    @property
    def options(self) -> Options:
        return request_options(self._service.options, self._params)

    async def prepare(self) -> None:
        """Wait until no check would block the event loop."""
        with suppress(RefusalError, OptionError):  # the checks raise it again
            compiling = self._submit()
            if not compiling.done():
                await asyncio.wrap_future(compiling)
            compiled = compiling.result()
            if self.options.finish_within_budget and compiled.tokens_needed is None:
                await asyncio.to_thread(self._service.tokens_needed, compiled)

    def compile(self) -> Compiled:
        with self.reporting():
            return self._submit().result()

    def check_budget(self, prompt_length: int) -> None:
        with self.reporting():
            if not self.options.finish_within_budget:
                return
            budget = self._config.model_config.max_model_len - prompt_length
            if self._params.max_tokens is not None:
                budget = min(budget, self._params.max_tokens)
            self._service.check_budget(self._submit().result(), budget)

    def accept(self) -> None:
        """The request will run: tell the operator what of its constraint is not enforced."""
        with self.reporting():
            if dropped := self._submit().result().dropped:
                self._log.relaxed(self._service.stats, self._constraint(), dropped)

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Logs and counts a refusal, and raises it in vLLM's terms."""
        stats = self._service.stats
        try:
            yield
        except (RefusalError, OptionError) as error:
            constraint = constraint_if_readable(
                self._params.structured_outputs,
                self._config.structured_outputs_config,
                self._service.options,
            )
            self._log.refused(stats, constraint, error)
            raise validation.RefusedRequestError.because(error) from None
        finally:
            metrics.publish(stats.drain(), metrics.FRONT_END)

    def _constraint(self) -> Constraint:
        structured_config = self._config.structured_outputs_config
        return constraint_of(self._params.structured_outputs, structured_config, self.options)

    def _submit(self) -> Future[Compiled]:
        if self._compiling is None:
            self._compiling = self._service.compiler.submit(self._constraint())
        return self._compiling
