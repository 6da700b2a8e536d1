"""Takes a request with tools through a real parser of vLLM's, the backend, and back."""

import atexit
import copy
import json
from collections import defaultdict
from contextlib import ExitStack
from functools import cache, cached_property
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.parser.parser_manager import ParserManager
from vllm.sampling_params import SamplingParams, StructuredOutputsParams

from harness.core import Core, weightless
from harness.text import MODEL
from tests.support.with_vllm import tokenizers as real_tokenizers
from vllm_structured_plugin.integration.compat import features, installation
from vllm_structured_plugin.integration.shared import selection, submission, tokenizers

# Those that some parser looks up in the vocabulary.
MARKERS = """
<think> </think> <tool_call> </tool_call> <tool_calls> </tool_calls> <tool_sep> <arg_key> </arg_key>
<arg_value> </arg_value> <longcat_tool_call> </longcat_tool_call> <|python_tag|> <|tool_call|>
<｜tool▁calls▁begin｜> <｜tool▁calls▁end｜> <｜tool▁call▁begin｜> <｜tool▁call▁end｜> <｜tool▁sep｜>
<|tool_calls_section_begin|> <|tool_calls_section_end|> <|tool_call_begin|> <|tool_call_end|>
<|tool_call_argument_begin|> <|tool_call_start|> <minimax:tool_call> </minimax:tool_call>
<seed:tool_call> </seed:tool_call> <zyphra_tool_call> </zyphra_tool_call> <|tool_call> <tool_call|>
<|"|> <|open|> <|close|> <|sep|> <|START_ACTION|> <|END_ACTION|> <|START_THINKING|> <|END_THINKING|>
<|channel|> <|message|> <|start|> <|end|> <|tools_prefix|> <|tools_suffix|> ]<]minimax[>[
<|eom|> <|message_model|> <|content_text|> <|content_thinking|> <|end_message|>
<|content_invoke_tool_json|> <|channel> <channel|> <ifm|think> </ifm|think> <mm:think> </mm:think>
<assistant>
""".split()
# What a checkpoint for `beam` or `hf` has in its tokenizer's configuration.
RESPONSE_TEMPLATE = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "content": {"open": "<answer>", "close": "</answer>"},
        "tool_calls": {
            "open_pattern": r"<call (?P<name>\w+)>",
            "close": "</call>",
            "repeats": True,
            "content": "json",
            "transform": {
                "type": "function",
                "function": {"name": "{name}", "arguments": "{content}"},
            },
        },
    },
}


def tool(name, parameters, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def named(name):
    return {"type": "function", "function": {"name": name}}


def chat(tools, choice, **more):
    messages = [{"role": "user", "content": "Hi"}]
    body = {"messages": messages, "tools": tools, "tool_choice": choice, **more}
    return ChatCompletionRequest.model_validate(json.loads(json.dumps(body)))


def responses(tools, choice, **more):
    body = {"input": "Hi", "tools": tools, "tool_choice": choice, **more}
    return ResponsesRequest.model_validate(json.loads(json.dumps(body)))


class Models(ExitStack):
    """Tokenizers with the backend behind them, each started when it is first needed."""

    def __init__(self, folder):
        super().__init__()
        self._folder = Path(folder)
        installation.install([features.TOOL_CALLS, features.TAG_VALIDATION], "frontend")

    @cached_property
    def usual(self):
        tokenizer = AutoTokenizer.from_pretrained(MODEL)
        tokenizer.add_tokens(MARKERS)
        folder = self._folder / "usual"
        tokenizer.save_pretrained(folder)
        settings = json.loads((folder / "tokenizer_config.json").read_text())
        settings["response_template"] = RESPONSE_TEMPLATE
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        return self.enter_context(Core(weightless(folder, len(tokenizer))))

    @cached_property
    def tekken(self):
        return self._tekken("v11", ["[ARGS]", "[CALL_ID]"])

    @cached_property
    def old_tekken(self):
        return self._tekken("v7", [])

    @cached_property
    def ergo(self):
        return self._start("ergo", real_tokenizers.ergo)

    def _tekken(self, version, more_markers):
        return self._start(version, real_tokenizers.tekken, version, more_markers)

    def _start(self, name, write, *settings):
        folder = self._folder / name
        folder.mkdir()
        return self.enter_context(Core(**write(folder, *settings)))

    def front_end(self, name, **settings):
        core = getattr(self, {"mistral": "tekken", "ergo": "ergo"}.get(name, "usual"))
        return FrontEnd(core, name, **settings)


@cache
def shared_models(folder):
    """For all test files, since each tokenizer takes seconds to start."""
    models = Models(folder)
    atexit.register(models.close)
    return models


class FrontEnd:
    def __init__(self, core, name, tokenizer=None, **settings):
        """The parser may be given another checkpoint's `tokenizer` to read its markers from."""
        self.core = core
        self._tokenizer = tokenizer or core.tokenizer
        self._parser = ParserManager.get_parser(
            tool_parser_name=name, enable_auto_tools=True, is_harmony=name == "openai", **settings
        )

    def parser(self, request):
        model = self.core.config.model_config
        if "Cohere" in self._parser.__name__:  # it knows only its own models
            model = copy.copy(model)
            model._architecture = "Cohere2ForCausalLM"
        options = {"enable_thinking": False, "thinking": False}
        return self._parser(
            self._tokenizer, request.tools, model_config=model, chat_template_kwargs=options
        )

    def constraint(self, request):
        """What reaches the backend, as arguments for StructuredOutputsParams."""
        written = self.parser(request).adjust_request(request).extract_structured_outputs()
        kinds = ("json", "grammar", "structural_tag", "regex")
        return {kind: value for kind in kinds if (value := getattr(written, kind, None))}

    def calls(self, request, tokens):
        """The names and arguments that the parser reads from an output."""
        text = self.core.tokenizer.decode(tokens, skip_special_tokens=False)
        *_, calls = self.parser(request).parse(
            text, request, enable_auto_tools=True, model_output_token_ids=tokens
        )
        # Cohere's parser reads an empty object as no text.
        return [(call.name, json.loads(call.arguments or "{}")) for call in calls or ()]

    def streamed(self, request, tokens, step=1):
        """The content and the calls that a client puts together, from deltas of `step` tokens."""
        reader = self.parser(request)
        content, names, arguments = "", {}, defaultdict(str)
        sent, sent_text = 0, ""
        for end in [*range(step, len(tokens), step), len(tokens)]:
            is_last = end == len(tokens)
            text = self.core.tokenizer.decode(tokens[:end], skip_special_tokens=False)
            if text.endswith("\ufffd") and not is_last:  # vLLM sends whole characters
                continue
            new = text[len(sent_text) :], tokens[sent:end]
            sent, sent_text = end, text
            if delta := reader.parse_delta(*new, request, [], finished=is_last):
                content += delta.content or ""
                for call in delta.tool_calls:
                    names[call.index] = names.get(call.index) or call.function.name
                    arguments[call.index] += call.function.arguments or ""
        return content, [(names[index], json.loads(arguments[index] or "{}")) for index in names]

    def dropped(self, constraint):
        """What the backend leaves out of it."""
        return self.compiled(constraint).dropped

    def compiled(self, constraint):
        config = self.core.config
        settings = config.structured_outputs_config
        service = selection.service(settings, config.model_config, self.core.tokenizer)
        params = SamplingParams(structured_outputs=StructuredOutputsParams(**constraint))
        return submission.submit(service, params, settings).compiling.result()

    def sample(self, constraint, rng, opening=()):
        """The tokens of a random output, with much white space in its strings."""
        for _ in range(10):
            if tokens := self._walk(constraint, rng, opening):
                return tokens
        raise AssertionError("no output ends")

    def _walk(self, constraint, rng, opening):
        core = self.core
        request = core.start(constraint, max_tokens=800, extra_args={"max_whitespace": 1})
        assert core.commit(request, list(opening))
        blanks = [core.encode(blank)[0] for blank in " \n"]
        while not request.is_finished():
            mask = np.unpackbits(core.rows(request)[0].view(np.uint8), bitorder="little")
            mask[_past_a_brace(core)] = 0
            options = np.flatnonzero(mask.view(bool))
            is_text = len(options) > len(mask) // 20
            if mask[core.eos] and (is_text or rng.random() < 0.7):
                token = core.eos
            elif is_text and mask[blank := rng.choice(blanks)] and rng.random() < 0.5:
                token = blank
            elif not is_text and rng.random() < 0.3:
                token = int(options[-1])  # often a marker, or else a long token
            else:
                token = int(rng.choice(options))
            assert core.commit(request, [token])
        *tokens, last = request.output_token_ids
        return tokens if last == core.eos else None


@cache
def _past_a_brace(core):
    """vLLM's tag for Llama lets text follow a call, and its parser then drops the call."""
    pieces = tokenizers.vocabulary(core.tokenizer, core.config.model_config.get_vocab_size()).pieces
    return np.array([token for token, piece in enumerate(pieces) if b"}" in piece[:-1]])
