"""Every way into the front end reads and submits a request once, and never a stale one.

vLLM's handlers and `AsyncLLM` are the real ones. Only the engine core behind them is a stand-in.
"""

import asyncio
import copy
import json
import re
import uuid
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
from prometheus_client import REGISTRY
from vllm.engine.protocol import StreamingInput
from vllm.entrypoints.generate.beam_search.offline import BeamSearchOfflineMixin
from vllm.entrypoints.generate.beam_search.utils import BeamSearchSequence
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.chat_completion.serving import OpenAIServingChat
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.openai.completion.serving import OpenAIServingCompletion
from vllm.entrypoints.openai.models.protocol import BaseModelPath
from vllm.entrypoints.openai.models.serving import OpenAIServingModels
from vllm.entrypoints.openai.responses.context import SimpleContext
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.entrypoints.openai.responses.serving import OpenAIServingResponses
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.exceptions import VLLMValidationError
from vllm.inputs import tokens_input
from vllm.renderers.online_renderer import OnlineRenderer
from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.core_client import EngineCoreClient
from vllm.v1.outputs import LogprobsLists

from harness.core import engine_config
from harness.text import MODEL, record, tag
from tests.support.compiles import endless_schema, is_forgotten
from tests.support.constraints import DOUBLED
from tests.support.with_vllm import vllm_versions
from tests.support.with_vllm.logs import plugin_log
from tests.support.with_vllm.people import PERSON
from vllm_structured_plugin.common.options import Options
from vllm_structured_plugin.integration.shared import messages, selection

UNSUPPORTED = record(tags=DOUBLED)
RELAX = {"on_unsupported": "relax"}
WITHIN = {"finish_within_budget": True}
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_completion_tokens": 2}
RESPONSE = {"input": "Hi", "max_output_tokens": 200}


def one_token_prompt():
    """A new one each time, since vLLM appends the turns of streaming input to its list."""
    return tokens_input([100])


class OneTokenCore:
    """Answers each request with one token: the first that it may say."""

    def __init__(self):
        self.resources = SimpleNamespace(engine_dead=False)
        self.requests = []
        self._outputs = asyncio.Queue()

    async def get_supported_tasks_async(self):
        return ("generate",)

    async def add_request_async(self, request):
        self.requests.append(request)
        params = request.sampling_params
        token = (params.allowed_token_ids or [100])[0]
        output = EngineCoreOutput(request.request_id, [token], finish_reason=FinishReason.LENGTH)
        batch = EngineCoreOutputs(outputs=[output])
        if params.logprobs:
            logprobs = LogprobsLists(np.array([[token]]), np.array([[-1.0]]), np.array([1]))
            vllm_versions.add_logprobs(batch, logprobs)
        self._outputs.put_nowait(batch)

    async def get_output_async(self):
        return await self._outputs.get()

    async def abort_requests_async(self, request_ids):
        """Every request has its answer already."""

    def shutdown(self, timeout):
        """There is no process."""


class FrontEnd:
    def __init__(self):
        self.core = OneTokenCore()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(EngineCoreClient, "make_async_mp_client", lambda **_: self.core)
            self.engine = engine = AsyncLLM(engine_config(), None, log_stats=False)
        models = OpenAIServingModels(engine, [BaseModelPath(MODEL, MODEL)])
        plain = {"request_logger": None, **vllm_versions.handler_settings()}
        renderer = OnlineRenderer(engine.model_config, engine.renderer, **plain)
        self._chat = OpenAIServingChat(
            engine, models, "assistant", online_renderer=renderer, **plain
        )
        self._completions = OpenAIServingCompletion(
            engine, models, online_renderer=renderer, request_logger=None
        )
        self._responses = OpenAIServingResponses(engine, models, renderer, **plain)
        self._responses.enable_store = True

    async def chat(self, **body):
        return await read(await self._chat.create_chat_completion(ChatCompletionRequest(**body)))

    async def complete(self, **body):
        return await read(await self._completions.create_completion(CompletionRequest(**body)))

    async def respond(self, **body):
        answer = await read(await self._responses.create_responses(ResponsesRequest(**body)))
        await asyncio.gather(*self._responses.background_tasks.values())
        return answer

    async def generate(self, prompt, params):
        return await read(self.engine.generate(prompt, params, uuid.uuid4().hex))

    def process(self, params):
        """As offline inference does."""
        return self.engine.input_processor.process_inputs(
            "id", one_token_prompt(), params, ("generate",)
        )

    def verify(self, params):
        config = self.engine.vllm_config
        tokenizer = self.engine.get_tokenizer()
        params.verify(config.model_config, None, config.structured_outputs_config, tokenizer)


async def read(answer):
    return [part async for part in answer] if hasattr(answer, "__aiter__") else answer


@pytest.fixture(scope="module")
def run():
    with asyncio.Runner() as runner:
        yield runner.run


@pytest.fixture(scope="module")
def started(run):
    front = FrontEnd()
    yield front
    front.engine.shutdown()


@pytest.fixture
def front(started):
    started.core.requests.clear()
    selection.front_end_service(started.engine.input_processor).stats.drain()  # what `verify` left
    return started


@contextmanager
def counting():
    """How often the compiler is asked, by the operator's metric, and options are parsed."""

    def lookups():
        name = "structured_plugin_compile_cache_lookups_total"
        return sum(
            REGISTRY.get_sample_value(name, {"process": "front_end", "result": result})
            for result in ("hit", "miss")
        )

    def parse(options, extra_args):
        counts["parses"] += 1
        return stock(options, extra_args)

    counts = {"parses": 0}
    stock = Options.for_request
    before = lookups()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Options, "for_request", parse)
        yield counts
    counts["submissions"] = lookups() - before


def times(count):
    return {"submissions": count, "parses": count}


def sampling(schema, **settings):
    return SamplingParams(
        structured_outputs=StructuredOutputsParams(json=schema),
        output_kind=RequestOutputKind.DELTA,
        **settings,
    )


def schema_of(request):
    return json.loads(request.sampling_params.structured_outputs.json)


async def turns(*params):
    for own in params:
        yield StreamingInput(one_token_prompt(), own)


@pytest.mark.parametrize(
    ("route", "body", "prompts"),
    [
        ("chat", CHAT, 1),
        ("chat", {**CHAT, "stream": True}, 1),
        ("chat", {**CHAT, "stream": True, "n": 3}, 1),
        ("chat", {**CHAT, "use_beam_search": True}, 1),
        ("chat", {**CHAT, "use_beam_search": True, "stream": True}, 1),
        ("complete", {"prompt": ["a", "b"]}, 2),
        ("complete", {"prompt": ["a", "b"], "stream": True}, 2),
        ("respond", RESPONSE, 1),
        ("respond", {**RESPONSE, "stream": True}, 1),
        ("respond", {**RESPONSE, "background": True}, 1),
    ],
)
def test_a_route_admits_each_prompt_once_and_logs_once(front, run, route, body, prompts):
    body = {**body, "structured_outputs": {"json": UNSUPPORTED}, "vllm_xargs": RELAX}
    with counting() as counts, plugin_log() as logged:
        answer = run(getattr(front, route)(**body))
    assert not isinstance(answer, ErrorResponse)
    assert len(front.core.requests) >= prompts
    assert counts == times(prompts)
    assert ["is relaxed" in line for line in logged] == [True]


@pytest.mark.parametrize("stream", [False, True])
def test_a_refused_request_is_submitted_once_and_logged_once(front, run, stream):
    with counting() as counts, plugin_log() as logged:
        answer = run(front.chat(**CHAT, stream=stream, structured_outputs={"json": UNSUPPORTED}))
    assert "pattern" in answer.error.message
    assert front.core.requests == []
    assert counts == times(1)
    assert ["is refused" in line for line in logged] == [True]


def test_a_chat_request_may_have_an_unknown_field_named_background(front, run):
    answer = run(front.chat(**CHAT, background=True, structured_outputs={"json": PERSON}))
    assert answer.choices[0].finish_reason == "length"


@pytest.mark.parametrize("prompt", [one_token_prompt(), "Say"], ids=["rendered", "raw"])
def test_async_llm_admits_once(front, run, prompt):
    with counting() as counts:
        run(front.generate(prompt, sampling(PERSON, max_tokens=200, extra_args=WITHIN)))
    assert counts == times(1)


def test_streaming_input_admits_the_session_and_each_turn_with_parameters_of_its_own(front, run):
    with counting() as counts:
        run(front.generate(turns(None, None, sampling({"const": 1})), sampling(PERSON)))
    schemas = [schema_of(request) for request in front.core.requests]
    assert schemas[:3] == [PERSON, PERSON, {"const": 1}]
    assert counts == times(2)


def test_offline_inference_admits_once(front):
    with counting() as counts:
        front.process(sampling(PERSON))
    assert counts == times(1)


def test_offline_beam_search_admits_once_for_all_its_beams(front):
    llm = SimpleNamespace(llm_engine=front.engine, model_config=front.engine.model_config)
    tokenizer = front.engine.get_tokenizer()
    digit = tokenizer.convert_tokens_to_ids("7")
    beams = [BeamSearchSequence(one_token_prompt(), tokens, []) for tokens in ([100], [100, digit])]
    with counting() as counts:
        set_up = BeamSearchOfflineMixin._init_beam_search_structured_output(
            llm, StructuredOutputsParams(regex="7[a-z]+"), tokenizer
        )
        steps = BeamSearchOfflineMixin._build_beam_sampling_params(
            llm, beams, SamplingParams(), *set_up
        )
    (first, _), (second, words) = steps
    assert first.allowed_token_ids == [digit]
    assert len(words) > 1024
    assert second.allowed_token_ids == words[:1024]
    assert counts == times(1)


def spoil_schema(params):
    params.structured_outputs.json["properties"]["tags"] = DOUBLED


def spoil_options(params):
    params.extra_args["max_whitespace"] = -1


def spoil_budget(params):
    params.max_tokens = 1


CHANGES = [(spoil_schema, "pattern"), (spoil_options, "max_whitespace")]


def fresh_params():
    """With a schema that is not in the cache."""
    schema = {**record(tags={"type": "string"}), "title": uuid.uuid4().hex}
    return sampling(schema, max_tokens=200, extra_args=dict(WITHIN))


@pytest.mark.parametrize("way", ["offline", "async"])
@pytest.mark.parametrize(("spoil", "reason"), [*CHANGES, (spoil_budget, "Raise max_tokens")])
def test_parameters_that_are_changed_and_used_again_are_read_again(front, run, way, spoil, reason):
    def send():
        return (
            front.process(params)
            if way == "offline"
            else run(front.generate(one_token_prompt(), params))
        )

    params = fresh_params()
    send()
    spoil(params)
    with pytest.raises(VLLMValidationError, match=reason):
        send()


@pytest.mark.parametrize("spoil", [spoil_schema, spoil_options, spoil_budget])
def test_a_request_is_served_as_it_was_before_its_compile(front, run, spoil):
    async def change_meanwhile():
        asyncio.get_running_loop().call_soon(spoil, params)
        await front.generate(one_token_prompt(), params)

    params = fresh_params()
    schema = copy.deepcopy(params.structured_outputs.json)
    with counting() as counts:
        run(change_meanwhile())
    (request,) = front.core.requests
    assert schema_of(request) == schema
    assert "max_whitespace" not in request.sampling_params.extra_args
    assert counts == times(1)


def test_a_generation_after_a_tool_call_is_checked_against_its_own_budget(front, run, monkeypatch):
    """As vLLM's loop over built-in tools does, this lowers `max_tokens` and generates again."""

    def generate(prompt, params, *args, **kwargs):
        used.append(params)
        return AsyncLLM.generate(front.engine, prompt, params, *args, **kwargs)

    async def call_tool(context):
        used[0].max_tokens = 1
        return []

    used = []
    monkeypatch.setattr(front.engine, "generate", generate)
    monkeypatch.setattr(SimpleContext, "need_builtin_tool_call", lambda _: len(used) == 1)
    monkeypatch.setattr(SimpleContext, "call_tool", call_tool)
    monkeypatch.setattr(SimpleContext, "append_tool_output", lambda context, output: None)
    body = {**RESPONSE, "structured_outputs": {"json": PERSON}, "vllm_xargs": WITHIN}
    with plugin_log() as logged, pytest.raises(VLLMValidationError, match="leave 1"):
        run(front.respond(**body, background=True))
    assert len(front.core.requests) == 1
    assert ["is refused: budget" in line for line in logged] == [True]


def test_verify_alone_compiles_even_what_was_admitted_before(front):
    params = fresh_params()
    front.process(params)
    spoil_schema(params)
    with pytest.raises(VLLMValidationError, match="pattern"):
        front.verify(params)


@pytest.mark.parametrize("way", ["abort", "cancel"])
def test_a_request_that_goes_takes_its_compile_with_it(front, run, way):
    async def leave_meanwhile():
        outputs = front.engine.generate(one_token_prompt(), sampling(endless_schema(), n=2), "gone")
        task = asyncio.create_task(read(outputs))
        await asyncio.sleep(0)  # it runs until it waits for the compile
        assert not is_forgotten(service, endless_schema(), drops_repeats=True)
        if way == "abort":
            await front.engine.abort("gone")
        else:
            task.cancel()
        await asyncio.wait([task])
        return task

    service = selection.front_end_service(front.engine.input_processor)
    task = run(leave_meanwhile())
    if way == "abort":
        (last,) = task.result()
        assert [output.finish_reason for output in last.outputs] == ["abort", "abort"]
    assert front.core.requests == []
    assert is_forgotten(service, endless_schema(), drops_repeats=True)


def test_each_sample_goes_to_its_engine_with_what_was_compiled(front, run):
    run(front.chat(**CHAT, n=3, seed=1, structured_outputs={"json": PERSON}))
    grammars = [messages.read_grammar(request.sampling_params) for request in front.core.requests]
    assert grammars == [grammars[0]] * 3
    assert grammars[0].is_program


@pytest.mark.parametrize("constraint", [None, {"json": PERSON}])
@pytest.mark.parametrize(
    ("route", "body"), [("chat", CHAT), ("complete", {"prompt": "a"}), ("respond", RESPONSE)]
)
def test_a_client_cannot_set_our_private_keys(front, run, route, body, constraint):
    ours = [f"_structured_plugin_{name}" for name in ("compiled", "drafts", "align", "hidden", "x")]
    given = {**dict.fromkeys(ours, "forged"), "theirs": 1}
    run(getattr(front, route)(**body, structured_outputs=constraint, vllm_xargs=given))
    (request,) = front.core.requests
    assert request.sampling_params.extra_args["theirs"] == 1
    assert "forged" not in request.sampling_params.extra_args.values()


HALF = "\ud800"


@pytest.mark.parametrize(
    "constraint",
    [
        {"json": PERSON, "whitespace_pattern": HALF},
        {"json": PERSON, "whitespace_pattern": f"({HALF}"},
        {"regex": "a", "whitespace_pattern": HALF},
        {"regex": f"(?P<{HALF}>"},
        {"choice": [HALF]},
        {"grammar": f'root ::= "a" # {HALF}'},
        {"json": {"properties": {HALF: {"type": HALF}}}},
        {"json": {"$ref": f"#/{HALF}"}},
        {"structural_tag": json.dumps(tag({"type": "any_text", HALF: 1}))},
    ],
    ids=ascii,
)
def test_half_of_a_surrogate_pair_gets_a_refusal_that_can_be_sent(front, run, constraint):
    answer = run(front.chat(**CHAT, structured_outputs=constraint))
    assert answer.error.code == 400
    assert re.search(rb"surrogate|ud800", answer.error.message.encode())


PIN = {"type": "grammar", "syntax": "regex", "definition": "[0-9]{4}"}
PIN_TOOL = {"type": "custom", "name": "pin", "format": PIN}
NAMESPACE = {"type": "namespace", "name": "bank", "description": "", "tools": [PIN_TOOL]}


@pytest.mark.skipif(vllm_versions.IS_OLDER, reason="vLLM refuses such a tool itself")
@pytest.mark.parametrize(
    "tools",
    [
        {"tools": [PIN_TOOL]},
        {"tools": [PIN_TOOL], "tool_choice": {"type": "custom", "name": "pin"}, "stream": True},
        {"tools": [NAMESPACE], "tool_choice": "required"},
        {"input": [{"type": "additional_tools", "role": "developer", "tools": [PIN_TOOL]}]},
        {"tools": [{"type": "function", "name": "pin", "strict": True}], "tool_choice": "required"},
    ],
    ids=["offered", "named", "in a namespace", "in the input", "strict"],
)
def test_with_no_tool_parser_a_tools_demand_is_refused_and_not_ignored(run, front, tools):
    answer = run(front.respond(**{**RESPONSE, **tools}))
    assert answer.error.code == 400
    assert re.search('"pin" cannot be enforced.*--tool-call-parser', answer.error.message)
    assert not front.core.requests


def test_a_custom_tool_that_takes_any_text_is_served(run, front):
    run(front.respond(**RESPONSE, tools=[{"type": "custom", "name": "note"}]))
    assert len(front.core.requests) == 1
