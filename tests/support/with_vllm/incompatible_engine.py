"""Runs `LLM` with a guided draft model, and writes down what a constraint gets.

python -m tests.support.with_vllm.incompatible_engine FOLDER
"""

import json
import os
import sys
from pathlib import Path

from tests.support.with_vllm import small_models

PATTERN = "[a-m]{6}-[0-9]{3}"


def main(folder):
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # starts sooner
    from vllm import LLM, SamplingParams
    from vllm.sampling_params import BeamSearchParams, StructuredOutputsParams

    model = small_models.write(Path(folder) / "model")
    llm = LLM(
        model,
        structured_outputs_config={"backend": "structured_plugin"},
        speculative_config={"method": "draft_model", "model": model, "num_speculative_tokens": 2},
        additional_config={"structured_plugin": {"guide_drafts": True}},
        load_format="dummy",
        max_model_len=64,
        max_num_seqs=2,
        enforce_eager=True,
        kv_cache_memory_bytes=2**24,
    )
    constraint = StructuredOutputsParams(regex=PATTERN)
    (reply,) = llm.generate("Hi", SamplingParams(structured_outputs=constraint), use_tqdm=False)
    found = {"text": reply.outputs[0].text}
    try:
        beams = BeamSearchParams(beam_width=2, max_tokens=12, structured_outputs=constraint)
        llm.beam_search([{"prompt": "Hi"}], beams)
    except Exception as error:
        found["beam search"] = str(error)
    Path(folder, "found").write_text(json.dumps(found))
    llm.llm_engine.engine_core.shutdown()


if __name__ == "__main__":
    main(sys.argv[1])
