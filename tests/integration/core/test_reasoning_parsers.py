"""Every reasoning parser that vLLM registers, from the masks to the content that a client gets."""

from contextlib import ExitStack
from functools import cache, partial

import pytest
from transformers import AutoTokenizer
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.parser import ParserManager
from vllm.reasoning import ReasoningParserManager

from harness.core import Core, weightless
from harness.text import MODEL
from tests.support.reasoning_parsers import PARSERS
from tests.support.with_vllm import thinking, tokenizers, vllm_versions
from tests.support.with_vllm.scripted import Engine, text_of, tokens_of

ANSWER = "yes"
THOUGHT = "Let me see."
JUNK = " junk" * 30  # what the model would say if nothing held it to the constraint
MARKERS = [
    *("<think>", "</think>", "<|START_THINKING|>", "<|END_THINKING|>", "<|CHATBOT_TOKEN|>"),
    *("<|channel>", "<channel|>", "<|start|>", "<|message|>", "<|eom|>", "<|eot|>"),
    *("<|message_model|>", "<|content_thinking|>", "<|content_text|>", "<|end_message|>"),
    *("<ifm|think>", "</ifm|think>", "<|open|>", "<|close|>", "<|sep|>", "<assistant>"),
    *("<mm:think>", "</mm:think>", "[THINK]", "[/THINK]", "[TOOL_CALLS]"),
    *("<seed:think>", "</seed:think>", "<|plamo:tag|>", "<|plamo:", ":plamo|>"),
]
RESPONSE_TEMPLATE = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "reasoning_content": {"open": "<think>", "close": "</think>", "content": "text"},
        "content": {"content": "text"},
    },
}
# Where the client's side cannot be checked here, and why.
UNPARSED = {
    "openai_gptoss": "Harmony parses its output",
    "minimax_m2_append_think": "it leaves the reasoning in the content",
}
UNSTREAMED = {"hunyuan_a13b": "it streams by the token ids of its own model"}


def marked(folder):
    tokenizer = AutoTokenizer.from_pretrained(MODEL, response_template=RESPONSE_TEMPLATE)
    tokenizer.add_tokens(MARKERS)
    tokenizer.save_pretrained(folder)
    return {"model": weightless(folder, len(tokenizer))}


MISTRAL_CONTROLS = ["[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"]
TOKENIZERS = {
    "marked": marked,
    "tekken": partial(tokenizers.tekken, version="v13", more_markers=MISTRAL_CONTROLS),
    "ergo": tokenizers.ergo,
}


@pytest.fixture(scope="module")
def engine_with(tmp_path_factory, scripted):
    @cache
    def start(tokenizer):
        if tokenizer == "plain":
            return scripted
        settings = TOKENIZERS[tokenizer](tmp_path_factory.mktemp(tokenizer))
        return Engine(stack.enter_context(Core(drafts=3, **settings)))

    with ExitStack() as stack:
        yield start


class Chat:
    """One parser, used as the chat route uses it."""

    def __init__(self, name, engine):
        self.name, self.row, self.engine = name, PARSERS[name], engine
        self.encode, self.eos = engine.core.encode, engine.core.eos
        self._arguments = {
            "chat_template_kwargs": dict([self.row.switch] if self.row.switch else [])
        }

    def ask(self, script, *, drafts=(), prompt=None, **sampling):
        self._prompt = prompt or self.row.prompt
        self._request = ChatCompletionRequest(messages=[])
        ended = self._request.resolve_reasoning_ended(self._parser(), self.encode(self._prompt))
        params = self.engine.params({"choice": [ANSWER]}, skip_special_tokens=False, **sampling)
        self.chunks = self.engine.generate(
            self._prompt,
            params,
            script,
            drafts,
            reasoning_ended=ended,
            reasoning_parser_kwargs=self._arguments,
        )
        return self.chunks[-1]

    def check_answer(self):
        text = text_of(self.chunks)
        assert self.chunks[-1].finish_reason == "stop", self.chunks[-1].stop_reason
        assert text.endswith(ANSWER)
        assert self.engine.core.tokenizer.decode([self.eos], skip_special_tokens=False) not in text
        if self.name in UNPARSED:
            return
        parser = self._parser()
        parser.set_prompt_token_ids(self.encode(self._prompt))
        _, content, _ = parser.parse(text, self._request, False, tokens_of(self.chunks))
        assert content == ANSWER
        if self.name not in UNSTREAMED:
            assert self._streamed_content() == ANSWER

    def _streamed_content(self):
        parser, prompt, content = self._parser(), self.encode(self._prompt), ""
        for chunk in self.chunks:
            delta = parser.parse_delta(
                chunk.text,
                list(chunk.token_ids),
                self._request,
                prompt,
                finished=chunk.finish_reason is not None,
            )
            content += (delta and delta.content) or ""
        return content

    def _parser(self):
        kind = ParserManager.get_parser(reasoning_parser_name=self.name)
        return kind(self.engine.core.tokenizer, **self._arguments)


@pytest.fixture
def chat_with(engine_with, monkeypatch):
    def start(name, tokenizer=None):
        engine = engine_with(tokenizer or PARSERS[name].tokenizer)
        parser = ReasoningParserManager.get_reasoning_parser(name)
        monkeypatch.setattr(engine.core.manager, "reasoner_cls", parser)
        return Chat(name, engine)

    return start


@pytest.fixture(params=vllm_versions.of_this_version(PARSERS))
def chat(request, chat_with):
    return chat_with(request.param)


def test_the_table_has_every_parser():
    registered = set(ReasoningParserManager.list_registered())
    registered.discard(thinking.SETTINGS["reasoning_parser"])
    assert set(vllm_versions.of_this_version(PARSERS)) == registered


def test_the_constraint_starts_after_the_marker(chat):
    row = chat.row
    reasoning = f"{row.opener}{THOUGHT} {row.closer}" if row.closer else ""
    script = chat.encode(reasoning) + chat.encode(JUNK)
    chat.ask(script, drafts=script)
    assert text_of(chat.chunks).lstrip() == (reasoning + ANSWER).lstrip()
    chat.ask(script)
    chat.check_answer()


def test_an_early_end_starts_the_answer(chat):
    script = [*chat.encode(chat.row.opener + THOUGHT), chat.eos, *chat.encode(JUNK)]
    chat.ask(script)
    chat.check_answer()
    text = text_of(chat.chunks)
    assert "junk" not in text
    assert (THOUGHT in text) == bool(chat.row.closer)
    # Drafts that are all accepted cross the stop token and the marker within single steps.
    drafts = tokens_of(chat.chunks)
    if chat.row.closer:
        drafts.insert(script.index(chat.eos), chat.eos)
    chat.ask(script, drafts=drafts)
    assert text_of(chat.chunks) == text


def test_a_model_that_does_not_think_answers_or_fails(chat):
    words = ANSWER if chat.row.may_skip else THOUGHT
    last = chat.ask([*chat.encode(words), chat.eos])
    if chat.row.needs_opener:
        assert last.finish_reason == "error"
        assert "without reasoning" in last.stop_reason
    else:
        chat.check_answer()


def test_a_budget_ends_reasoning(chat):
    script = chat.encode(chat.row.opener + JUNK)
    chat.ask(script, max_tokens=25, extra_args={"finish_within_budget": True})
    chat.check_answer()


def test_a_model_that_may_skip_reasoning_starts_with_a_marker_or_the_answer(chat_with):
    chat = chat_with("minimax_m3")
    chat.ask(chat.encode(JUNK))
    assert text_of(chat.chunks) == ANSWER


def test_granite_is_constrained_at_once_unless_asked_to_think(chat_with):
    chat = chat_with("granite")
    chat.ask(chat.encode(JUNK), prompt="Hi")
    assert text_of(chat.chunks) == ANSWER


def test_granite_does_not_reason_again_in_an_answer_that_the_prompt_has_begun(chat_with):
    chat = chat_with("granite")
    chat.ask(chat.encode(JUNK), prompt=f"Hi\n{chat.row.opener} ok\n{chat.row.closer}")
    assert text_of(chat.chunks) == ANSWER


def test_no_token_runs_from_a_marker_into_the_answer(chat_with):
    chat = chat_with("granite")
    (across,) = chat.encode(':"')
    script = [*chat.encode(f"{chat.row.opener} Here is my response"), across]
    chat.ask(script, max_tokens=len(script))
    assert tokens_of(chat.chunks)[:-1] == script[:-1]
    assert across not in tokens_of(chat.chunks)


def test_a_prompt_that_opens_the_answer_is_constrained_at_once(chat_with):
    chat = chat_with("muse_glimmer")
    chat.ask(chat.encode(JUNK), prompt="<|start|>assistant to=user<|message|>")
    assert text_of(chat.chunks) == ANSWER


def test_mistrals_parser_also_works_with_a_hugging_face_tokenizer(chat_with):
    chat = chat_with("mistral", "marked")
    chat.ask([*chat.encode("[THINK]" + THOUGHT), chat.eos, *chat.encode(JUNK)])
    chat.check_answer()


@pytest.mark.skipif(vllm_versions.IS_OLDER, reason="there the marker does not end reasoning")
@pytest.mark.parametrize("thought", ["a", "a b", "a b c", "a b c d"])
def test_kimi_k3_may_open_its_answer_without_closing_its_thought(chat_with, thought):
    """The thought's length moves the marker among the drafts."""
    chat = chat_with("kimi_k3")
    script = chat.encode(f"{thought}<|open|>response<|sep|>{JUNK}")
    chat.ask(script, drafts=script)
    chat.check_answer()


def test_kimi_k3_cannot_pass_its_thought_off_as_the_answer(chat_with):
    """Its parser would give the client all before this marker, which no constraint has held."""
    chat = chat_with("kimi_k3")
    script = chat.encode(f"{THOUGHT}<|close|>response<|sep|>")
    chat.ask(script, drafts=script, max_tokens=len(script))
    assert "<|close|>" in text_of(chat.chunks)
    assert "<|close|>response" not in text_of(chat.chunks)


@pytest.mark.parametrize("drafted", [False, True])
def test_a_thinking_budget_ends_reasoning(chat, drafted, monkeypatch):
    if not (chat.row.closer and thinking.allow_budgets(chat.engine.core, chat.name, monkeypatch)):
        pytest.skip("the constraint starts at once, or vLLM takes no budget for this parser")
    script = chat.encode(chat.row.opener + JUNK)
    chat.ask(script, drafts=script if drafted else (), thinking_token_budget=6)
    chat.check_answer()
    assert 0 < text_of(chat.chunks).count("junk") <= 6
