"""What crosses from the engine core to the front end, through vLLM's own encoding."""

import copy
from types import SimpleNamespace

import pytest
from vllm.sampling_params import SamplingParams
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs
from vllm.v1.metrics.stats import SchedulerStats
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

from vllm_structured_plugin.common.stats import Stats
from vllm_structured_plugin.integration.core import metrics as core_metrics
from vllm_structured_plugin.integration.frontend import engine_metrics
from vllm_structured_plugin.integration.shared import messages, metrics
from vllm_structured_plugin.runtime.dropping.dropper import Drops, Position
from vllm_structured_plugin.runtime.stop_strings import Hit


def sent(message):
    return MsgpackDecoder(type(message)).decode(MsgpackEncoder().encode(message))


def test_an_update_of_a_text_arrives_whole():
    drops = Drops([(Position(3, 1), Position(5, 0))], [(3, [18]), (4, [])])
    update = messages.TextUpdate("end_loops", Hit('"é\n', 2, 97), True, drops, certain_tokens=9)
    output = EngineCoreOutput("id", [1], stop_reason=messages.pack(update))
    assert messages.unpack(sent(output).stop_reason) == update


@pytest.mark.parametrize("rest", ["", "[null]", '[null,{"-1":[-1]}]'])
def test_cuts_that_a_client_has_garbled_are_refused(rest):
    with pytest.raises(ValueError, match="validation error"):
        messages.unpack_for_derender(f"repeats_dropped:{rest}", [1])


@pytest.mark.parametrize("stop_reason", [None, 2, "stop:", "finish_within_budget"])
def test_vllms_own_stop_reasons_are_not_unpacked(stop_reason):
    assert messages.unpack(stop_reason) == messages.TextUpdate(stop_reason)


@pytest.mark.parametrize("connectors", [None, {"transfers": 1}])
def test_a_report_arrives_and_leaves_vllms_statistics_as_they_were(connectors, monkeypatch):
    stats = Stats()
    stats.count("refusals/invalid")
    stats.step(0.5, 4, 1, 1000, sent_bytes=64)
    stats.step(0.25, 2, 0, 2000, sent_bytes=64)
    scheduler = SimpleNamespace(
        structured_output_manager=SimpleNamespace(service=SimpleNamespace(stats=stats)),
        parallel_config=SimpleNamespace(data_parallel_index=3),
    )
    made = core_metrics._send(lambda _: SchedulerStats(ec_connector_stats=connectors), scheduler)

    published = {}
    monkeypatch.setattr(metrics, "publish", lambda report, name: published.update({name: report}))
    arrived = sent(EngineCoreOutputs(scheduler_stats=made)).scheduler_stats
    engine_metrics._receive(lambda _: None, arrived)
    assert published == {
        "engine_3": {
            "counts": {
                "refusals/invalid": 1,
                "mask_rows": 6,
                "mask_table_misses": 1,
                "mask_bytes_sent": 128,
            },
            "timings": {"fill_seconds": [0.5, 0.25]},
            "levels": {"mask_table_bytes": 2000},
        }
    }
    assert arrived.ec_connector_stats == connectors
    assert stats.drain() is None


@pytest.mark.parametrize("duplicate", [copy.copy, SamplingParams.clone, sent])
def test_an_attachment_stays_with_the_one_object_that_it_was_put_on(duplicate):
    attachment = messages.Attachment("test")
    params = SamplingParams()
    attachment.put(params, "mine")
    assert attachment.get(params) == "mine"
    assert attachment.get(duplicate(params)) is None
