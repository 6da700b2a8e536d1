"""vLLM's real front-end validation and engine-side manager, with no model behind them."""

import itertools
import json
import re
import time
from functools import cache, cached_property

import numpy as np
from vllm import config
from vllm.exceptions import VLLMValidationError
from vllm.plugins import load_general_plugins
from vllm.sampling_params import SamplingParams, StructuredOutputsParams
from vllm.v1.core.sched import scheduler
from vllm.v1.engine import core
from vllm.v1.request import Request

from harness.text import MODEL, allowed
from vllm_structured_plugin.common.constraint import Change
from vllm_structured_plugin.integration.shared import messages, selection, submission
from vllm_structured_plugin.serving import serialization

CONTEXT = 1024


def weightless(folder, logits):
    """Make a folder that holds a tokenizer into a model."""
    shape = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": logits,
        "hidden_size": 64,
        "num_attention_heads": 2,
        "num_hidden_layers": 1,
    }
    (folder / "config.json").write_text(json.dumps(shape))
    return str(folder)


@cache
def _model_config(model, tokenizer_mode):
    return config.ModelConfig(model=model, tokenizer_mode=tokenizer_mode, max_model_len=CONTEXT)


def engine_config(
    model=MODEL, *, drafts=0, batch=128, options=None, tokenizer_mode="auto", **settings
):
    """A new VllmConfig. `options` are the plugin's, and `settings` vLLM's for structured output."""
    load_general_plugins()
    speculation = {"method": "ngram", "num_speculative_tokens": drafts}
    return config.VllmConfig(
        model_config=_model_config(model, tokenizer_mode),
        device_config=config.DeviceConfig("cpu"),
        structured_outputs_config=config.StructuredOutputsConfig(
            **{"backend": "structured_plugin", **settings}
        ),
        speculative_config=config.SpeculativeConfig(**speculation) if drafts else None,
        scheduler_config=config.SchedulerConfig(
            max_num_seqs=batch,
            max_num_batched_tokens=16384,
            max_model_len=CONTEXT,
            is_encoder_decoder=False,
        ),
        additional_config={"structured_plugin": options or {}},
    )


class Core:
    """A server's front end and engine core, side by side in this process.

    In a server they are two processes, and the engine is sent what the front end has compiled. The
    plugin keeps a service for each config object, so here too each has a config of its own.
    """

    RefusalError = VLLMValidationError  # so that a test need not import vLLM to name it

    def __init__(self, *args, **kwargs):
        """Takes the arguments of `engine_config`."""
        self.config = engine_config(*args, **kwargs)
        self.manager = core.StructuredOutputManager(self.config)
        self.tokenizer = self.manager.tokenizer
        self.eos = self.tokenizer.eos_token_id
        self.front_end_config = engine_config(*args, **kwargs)
        self.front_end_service = self._start_front_end_service()
        self._request_ids = map(str, itertools.count())
        self.drops_repeats = False  # there is no text here, so by default the masks forbid them

    def _start_front_end_service(self):
        """None under another backend."""
        front_end = self.front_end_config
        if not selection.is_selected(front_end):
            return None
        return selection.service(
            front_end.structured_outputs_config, front_end.model_config, self.tokenizer
        )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.manager.clear_backend()
        if self.front_end_service is not None:
            self.front_end_service.close()

    def encode(self, text):
        """A control token's name gives that token, also where the tokenizer would spell it out."""
        controls = self._controls_that_text_cannot_name
        if not any(name in text for name in controls):
            return self.tokenizer.encode(text, add_special_tokens=False)
        parts = re.split(f"({'|'.join(map(re.escape, controls))})", text)
        encoded = ([controls[part]] if part in controls else self.encode(part) for part in parts)
        return list(itertools.chain(*encoded))

    @cached_property
    def _controls_that_text_cannot_name(self):
        if hasattr(self.tokenizer, "backend_tokenizer"):
            return {}
        special = set(self.tokenizer.all_special_ids)
        return {
            name: token for name, token in self.tokenizer.get_vocab().items() if token in special
        }

    def submit(
        self,
        constraint,
        *,
        prompt="Hi",
        validate=True,
        request_id=None,
        cache_salt=None,
        **sampling,
    ):
        """Have the front end validate a request, and the engine begin to set up its grammar."""
        sampling.setdefault("max_tokens", 900)
        params = SamplingParams(
            structured_outputs=StructuredOutputsParams(**constraint), **sampling
        )
        if validate:
            front_end = self.front_end_config
            params.verify(
                front_end.model_config, None, front_end.structured_outputs_config, self.tokenizer
            )
            self._attach_compiled(params)
        params.update_from_generation_config({}, self.eos)
        params.update_from_tokenizer(self.tokenizer)
        request_id = request_id or next(self._request_ids)
        request = Request(request_id, self.encode(prompt), params, None, cache_salt=cache_salt)
        self.manager.grammar_init(request)
        return request

    def _attach_compiled(self, params):
        """As the input processor does."""
        if self.front_end_service is not None:
            settings = self.front_end_config.structured_outputs_config
            submitted = submission.submit(
                self.front_end_service, params, settings, drops_repeats=self.drops_repeats
            )
            compiled = submitted.compiling.result()
            if self.drops_repeats and Change.REPEATS in compiled.changes:
                messages.set_dropped_by(params, messages.BY_OUTPUT_PROCESSOR)
            messages.attach_grammar(params, serialization.pack(submitted.constraint, compiled))

    @staticmethod
    def wait(request):
        """Until the request's grammar is set up. Raises what the engine refused it with."""
        while (grammar := request.structured_output_request.grammar) is None:
            time.sleep(0.0001)
        if isinstance(grammar, Exception):
            raise grammar
        return request

    def start(self, constraint, text="", **sampling):
        """A running request that has produced `text`."""
        request = self.wait(self.submit(constraint, **sampling))
        assert self.commit(request, self.encode(text))
        return request

    def rows(self, request, drafts=()):
        """The mask for the next token, and then the one after each draft."""
        request_id = request.request_id
        return self.batch_rows({request_id: request}, {request_id: list(drafts)})

    def batch_rows(self, requests, drafts):
        """Of one step. Both are by request id."""
        return np.asarray(self.manager.grammar_bitmask(requests, list(requests), drafts))

    def allowed(self, request):
        """The tokens that may come next."""
        return allowed(self.rows(request)[0])

    def commit(self, request, tokens):
        """What the scheduler does with a step's tokens. False if the constraint rejects them."""
        for count, token in enumerate(tokens, 1):
            request.append_output_token_ids(token)
            if scheduler.check_stop(request, CONTEXT):
                tokens = tokens[:count]
                break
        return self.manager.accept_tokens(request, tokens)

    def takes(self, constraint, text, **sampling):
        """Whether `text` is a complete output."""
        request = self.start(constraint, **sampling)
        return self.commit(request, self.encode(text)) and self.eos in self.allowed(request)

    def walk(self, request, rng, favour=""):
        """Sample under the masks until the request ends, and return its text.

        The stop token and the tokens of `favour` are often preferred, so that the walk ends.
        """
        favoured = {*self.encode(favour), self.eos}
        while not request.is_finished():
            candidates = self.allowed(request)
            preferred = sorted(favoured.intersection(candidates))
            if preferred and rng.random() < 0.4:
                candidates = preferred
            assert self.commit(request, [rng.choice(candidates)])
        return self.tokenizer.decode(list(request.output_token_ids), skip_special_tokens=True)
