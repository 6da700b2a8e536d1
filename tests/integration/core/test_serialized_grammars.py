"""An engine runs what its front end has compiled, and compiles only for a request without that."""

import json
from concurrent.futures import CancelledError

import pytest
from vllm.sampling_params import SamplingParams, StructuredOutputsParams
from vllm.v1.request import Request, RequestStatus
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

from tests.support.compiles import endless_schema, is_forgotten
from tests.support.constraints import for_llguidance
from tests.support.with_vllm.scripted import text_of
from vllm_structured_plugin.common.constraint import Constraint
from vllm_structured_plugin.common.errors import RefusalError
from vllm_structured_plugin.integration.shared import messages
from vllm_structured_plugin.serving import serialization

REFUSED = Constraint("regex", "(refused")


def parcel_of(core, compiled_from, sent_as):
    compiled = core.front_end_service.compiler.submit(compiled_from).result()
    return serialization.pack(sent_as, compiled)


def received(core, regex, sent):
    """A request that has come through vLLM's encoding."""
    params = SamplingParams(structured_outputs=StructuredOutputsParams(regex=regex))
    messages.attach_grammar(params, sent)
    params = MsgpackDecoder(SamplingParams).decode(MsgpackEncoder().encode(params))
    request = Request("id", [1], params, None)
    core.manager.grammar_init(request)
    return core.wait(request)


@pytest.mark.parametrize(
    "source", [Constraint("regex", "7"), Constraint("grammar", for_llguidance('start: "7"'))]
)
def test_the_front_ends_verdict_overrules_the_engines_own(core, source):
    with pytest.raises(RefusalError):
        core.start({"regex": REFUSED.text}, validate=False)
    request = received(core, REFUSED.text, parcel_of(core, source, sent_as=REFUSED))
    assert core.allowed(request) == core.encode("7")
    assert request.sampling_params.extra_args is None  # which is what the workers get


def test_what_was_compiled_for_another_constraint_is_not_used(core):
    seven = Constraint("regex", "7")
    request = received(core, "8", parcel_of(core, seven, sent_as=seven))
    assert core.allowed(request) == core.encode("8")


def test_nothing_that_json_can_spell_is_taken_for_a_serialized_grammar(core):
    seven = Constraint("regex", "7")
    spelled = json.dumps(parcel_of(core, seven, seven), default=lambda data: data.decode("latin-1"))
    params = SamplingParams()
    messages.attach_grammar(params, json.loads(spelled))
    assert messages.read_grammar(params) is None


def test_no_turn_of_streaming_input_is_compiled_in_the_engine(scripted):
    stats = scripted.core.manager.service.stats
    stats.drain()
    scripted.open()
    for word in ("first turn", "second turn"):
        scripted.add("Hi", scripted.params({"choice": [word]}), resumable=True)
    assert [text_of(scripted.run([])) for _ in range(2)] == ["first turn", "second turn"]
    assert "compile_seconds" not in (stats.drain() or {"timings": {}})["timings"]


def test_an_abort_cancels_the_engines_own_compile(scripted):
    core = scripted.core
    scheduler = scripted.new_scheduler()
    request = core.submit({"json": endless_schema()}, validate=False)
    scheduler.add_request(request)
    assert not is_forgotten(core.manager.service, endless_schema())
    scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)
    with pytest.raises(CancelledError):
        core.wait(request)
    assert is_forgotten(core.manager.service, endless_schema())
