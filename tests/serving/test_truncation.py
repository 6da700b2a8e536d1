"""What a server keeps and tells of a constraint does not grow with what the client sent."""

import json
from contextlib import closing

import pytest

from harness.text import record
from tests.support.compiles import compiler
from tests.support.constraints import DOUBLED
from vllm_structured_plugin.common import marks
from vllm_structured_plugin.common.constraint import Constraint, JsonStyle
from vllm_structured_plugin.common.errors import OptionError, count
from vllm_structured_plugin.common.options import Options
from vllm_structured_plugin.common.stats import Stats
from vllm_structured_plugin.common.vocabulary import Vocabulary
from vllm_structured_plugin.serving.compiler import SharedCompiler

KEY = "\ud800" + "k" * 20_000
MISTAKES = {f"key {number}": {"type": "text"} for number in range(200)}
WRONG = Constraint("json", json.dumps({"properties": {KEY: {"properties": MISTAKES}}}))


def test_a_refusal_is_short_cached_and_can_be_sent():
    with compiler(cache_bytes=2**20) as shared:
        message = str(shared.submit(WRONG).exception())
        assert shared.submit(WRONG).done()
    assert len(message.encode()) < 4000
    assert "kkk/properties/key 0" in message
    assert message.endswith("(And 195 more.)")


def test_the_check_command_is_told_every_problem():
    with closing(
        SharedCompiler(Vocabulary.of_bytes(), Options(), Stats(), truncates=False)
    ) as shared:
        problems = shared.submit(WRONG).exception().problems
    assert [problem.pointer.rpartition("/")[2] for problem in problems] == list(MISTAKES)


def test_every_relaxed_tool_is_still_known_and_every_problem_counted():
    calls = [
        {
            "type": "tag",
            "begin": f"<{number}>",
            "content": {
                "type": "json_schema",
                "json_schema": marks.as_tool(
                    record(a={**DOUBLED}, b={**DOUBLED}), marks.Tool(str(number), strict=False)
                ),
            },
            "end": "</>",
        }
        for number in range(50)
    ]
    text = json.dumps({"type": "structural_tag", "format": {"type": "or", "elements": calls}})
    with compiler() as shared:
        tag = Constraint("structural_tag", text, JsonStyle(best_effort_tools=True))
        dropped = shared.submit(tag).result().dropped
    assert len({problem.tool for problem in dropped}) == 50
    assert len(dropped) < count(dropped) == 100


def test_a_wrong_option_is_quoted_in_short():
    with pytest.raises(OptionError) as caught:
        Options().for_request({"on_unsupported": KEY})
    assert len(str(caught.value).encode()) < 300


def test_the_cache_does_not_keep_a_constraints_text():
    stats = Stats()
    with compiler(stats) as shared:
        shared.submit(Constraint("json", json.dumps({"const": 1, "title": "x" * 10**6}))).result()
    assert stats.drain()["levels"]["compile_cache_bytes"] < 10**4
