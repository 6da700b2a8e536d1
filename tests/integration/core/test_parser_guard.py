"""A reasoning parser that raises must cost only its own request."""

import itertools

import pytest

from tests.support.with_vllm import thinking
from tests.support.with_vllm.scripted import text_of
from vllm_structured_plugin.common.errors import MatchError

YES = {"choice": ["yes"]}
CAUSE = "The reasoning parser failed with ZeroDivisionError."


def break_parser(monkeypatch, method, failing_call):
    """Returns the list that notes whether that call was reached."""
    stock = getattr(thinking_class(), method)
    calls = itertools.count()
    raised = []

    def broken(*args, **kwargs):
        if next(calls) == failing_call:
            raised.append(True)
            raise ZeroDivisionError
        return stock(*args, **kwargs)

    monkeypatch.setattr(thinking_class(), method, broken)
    return raised


def thinking_class():
    """vLLM loads the parser's file again, and so has a class of its own."""
    return thinking.ReasoningParserManager.get_reasoning_parser(
        thinking.SETTINGS["reasoning_parser"]
    )


@pytest.mark.parametrize("failing_call", range(6))
def test_an_error_at_any_call_in_a_step_fails_the_request(scheduled, monkeypatch, failing_call):
    script = scheduled.core.encode(f"well, let me think about that for a bit{thinking.END}yes")
    monkeypatch.setattr(scheduled.core.manager, "reasoner_cls", thinking_class())
    raised = break_parser(monkeypatch, "find_reasoning_end", failing_call)

    last = scheduled.generate(thinking.START, scheduled.params(YES), script, script)[-1]
    assert raised
    assert (last.finish_reason, last.stop_reason) == ("error", CAUSE)

    chunks = scheduled.generate(thinking.START, scheduled.params(YES), script, script)
    assert text_of(chunks).endswith("yes")


@pytest.mark.parametrize("method", ["__init__", "is_reasoning_end"])
def test_an_error_over_the_prompt_fails_the_request(thinker, monkeypatch, method):
    monkeypatch.setattr(thinker.manager, "reasoner_cls", thinking_class())
    break_parser(monkeypatch, method, 0)
    with pytest.raises(MatchError, match=CAUSE):
        thinker.start(YES, prompt=thinking.START)
    assert thinker.takes(YES, "yes")
