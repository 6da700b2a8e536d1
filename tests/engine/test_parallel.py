"""Several processes: tensor ranks, data-parallel engines, API servers and external launchers."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from harness.core import MODEL
from harness.server import free_port, serve
from harness.text import record

pytestmark = pytest.mark.engine

# Random weights will do, in a shape that divides by two.
SHAPE = {
    "hidden_size": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_hidden_layers": 1,
}
SCHEMA = record(a_rather_long_key={"type": "boolean"}, another_long_key={"type": "null"})
BACKEND = {"backend": "structured_plugin", "disable_any_whitespace": True}
GRAMMAR = {"method": "grammar", "num_speculative_tokens": 4}

RANK = f"""
import os, sys
from vllm import LLM, SamplingParams
from vllm.sampling_params import StructuredOutputsParams

llm = LLM(
    {MODEL!r}, structured_outputs_config={BACKEND}, speculative_config={GRAMMAR},
    load_format="dummy", hf_overrides={SHAPE},
    tensor_parallel_size=2, distributed_executor_backend="external_launcher", seed=0,
    max_model_len=128, enforce_eager=True, kv_cache_memory_bytes=2**26,
)
constraint = StructuredOutputsParams(json={SCHEMA})
params = SamplingParams(temperature=0, max_tokens=60, structured_outputs=constraint)
with open(os.path.join(sys.argv[1], os.environ["RANK"] + ".json"), "w") as output:
    output.write(llm.generate("JSON:", params)[0].outputs[0].text)
"""


@pytest.fixture(autouse=True)
def two_devices():
    import torch

    if torch.cuda.device_count() == 1:
        pytest.skip("needs two GPUs, or the CPU engine")


def test_tensor_ranks_under_an_external_launcher_agree(tmp_path):
    (tmp_path / "rank.py").write_text(RANK)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    subprocess.run([*launcher, *address, tmp_path / "rank.py", tmp_path], check=True, timeout=600)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert first == second
    assert first.keys() == SCHEMA["properties"].keys()


def test_data_parallel_engines_behind_several_api_servers(tmp_path):
    flags = ("--data-parallel-size", "2", "--api-server-count", "2")
    flags += ("--load-format", "dummy", "--hf-overrides", json.dumps(SHAPE))
    with serve(tmp_path / "log", *flags, structured_outputs=BACKEND) as server:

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
