"""Several processes: tensor ranks, data-parallel engines, API servers and external launchers."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from harness.server import free_port, serve
from harness.text import record
from tests.support.with_vllm import drafting_engines, small_models

pytestmark = [pytest.mark.engine, pytest.mark.slow, pytest.mark.ranks]

SCHEMA = record(a_rather_long_key={"type": "boolean"}, another_long_key={"type": "null"})
BACKEND = {"backend": "structured_plugin", "disable_any_whitespace": True}

# Each rank has its own scheduler, and so draws its own map.
RANK = """
import json, os, sys
from tests.support.with_vllm import drafting_engines as engines

models = json.loads(sys.argv[2])
ranks = {"tensor_parallel_size": 2, "distributed_executor_backend": "external_launcher"}
llm = engines.start(models, engines.CASES["eagle"], seed=0, **ranks)
speculator = llm.llm_engine.model_executor.driver_worker.model_runner.speculator
propose, drafts = speculator.propose, []

def recording(*args, **kwargs):
    proposed = propose(*args, **kwargs)
    drafts.append(proposed.tolist())
    return proposed

speculator.propose = recording
(output,) = engines.generate(llm, [engines.REQUESTS["json"]])
with open(os.path.join(sys.argv[1], os.environ["RANK"] + ".json"), "w") as file:
    json.dump({"text": output.text, "tokens": len(output.token_ids), "drafts": drafts}, file)
"""


@pytest.fixture(autouse=True)
def two_devices():
    import torch

    if torch.cuda.device_count() == 1:
        pytest.skip("needs two GPUs, or the CPU engine")


def test_tensor_ranks_under_an_external_launcher_draft_the_same(tmp_path):
    (tmp_path / "rank.py").write_text(RANK)
    models = json.dumps(drafting_engines.write_models(tmp_path))
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = [*launcher, *address, tmp_path / "rank.py", tmp_path, models]
    subprocess.run(command, check=True, timeout=600)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert first == second
    assert json.loads(first["text"]).keys() == drafting_engines.SCHEMA["properties"].keys()
    assert 0 < len(first["drafts"]) < first["tokens"] * 2 / 3


def test_data_parallel_engines_behind_several_api_servers(tmp_path):
    flags = ("--data-parallel-size", "2", "--api-server-count", "2")
    flags += ("--load-format", "dummy")
    model = small_models.write(tmp_path)
    with serve(tmp_path / "log", *flags, model=model, structured_outputs=BACKEND) as server:

        def ask(number):
            reply = server.complete(f"{number}:", structured_outputs={"json": SCHEMA})
            return json.loads(reply.choices[0].text).keys()

        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(ask, range(4))) == [SCHEMA["properties"].keys()] * 4
        with pytest.raises(openai.BadRequestError):
            server.complete("x", structured_outputs={"json": {"$ref": "#"}})
        assert server.metric("structured_plugin_mask_rows_total") > 40
        compiles = 'structured_plugin_compile_seconds_count{{process="engine_{}"}}'
        assert [server.series()[compiles.format(engine)] for engine in range(2)] == [0, 0]
