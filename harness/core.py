"""vLLM's real front-end validation and engine-side manager, with no model behind them."""

import itertools
import json
import time
from functools import cache

from vllm import config
from vllm.plugins import load_general_plugins
from vllm.sampling_params import SamplingParams, StructuredOutputsParams
from vllm.v1.core.sched import scheduler
from vllm.v1.engine import core
from vllm.v1.request import Request

from harness.text import allowed

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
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
    def __init__(self, *args, **kwargs):
        self.config = engine_config(*args, **kwargs)
        self.manager = core.StructuredOutputManager(self.config)
        self.tokenizer = self.manager.tokenizer
        self.eos = self.tokenizer.eos_token_id
        self._numbers = itertools.count()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.manager.clear_backend()

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def submit(self, constraint, *, prompt="Hi", validate=True, **sampling):
        sampling.setdefault("max_tokens", 900)
        params = SamplingParams(
            structured_outputs=StructuredOutputsParams(**constraint), **sampling
        )
        if validate:
            engine = self.config
            params.verify(
                engine.model_config, None, engine.structured_outputs_config, self.tokenizer
            )
        params.update_from_generation_config({}, self.eos)
        params.update_from_tokenizer(self.tokenizer)
        request = Request(str(next(self._numbers)), self.encode(prompt), params, None)
        self.manager.grammar_init(request)
        return request

    @staticmethod
    def wait(request):
        while (grammar := request.structured_output_request.grammar) is None:
            time.sleep(0.0001)
        if isinstance(grammar, Exception):
            raise grammar
        return request

    def start(self, constraint, text="", **sampling):
        request = self.wait(self.submit(constraint, **sampling))
        assert self.commit(request, self.encode(text))
        return request

    def rows(self, request, drafts=()):
        key = request.request_id
        return self.manager.grammar_bitmask({key: request}, [key], {key: list(drafts)})

    def allowed(self, request):
        return allowed(self.rows(request)[0])

    def commit(self, request, tokens):
        """What the scheduler does with a step's tokens."""
        for count, token in enumerate(tokens, 1):
            request.append_output_token_ids(token)
            if scheduler.check_stop(request, CONTEXT):
                tokens = tokens[:count]
                break
        return self.manager.accept_tokens(request, tokens)

    def takes(self, constraint, text, **sampling):
        request = self.start(constraint, **sampling)
        return self.commit(request, self.encode(text)) and self.eos in self.allowed(request)

    def walk(self, request, rng, favour=""):
        """Sample under the masks until the request ends, and return its text."""
        favoured = set(self.encode(favour)) | {self.eos}
        while not request.is_finished():
            options = self.allowed(request)
            narrowed = sorted(favoured.intersection(options))
            assert self.commit(
                request, [rng.choice(narrowed if narrowed and rng.random() < 0.4 else options)]
            )
        return self.tokenizer.decode(list(request.output_token_ids), skip_special_tokens=True)
