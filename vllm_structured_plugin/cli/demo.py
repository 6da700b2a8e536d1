"""`vllm-structured demo`: typed records from a few texts, on the real engine."""

from __future__ import annotations

import os
import shutil
import subprocess
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from vllm_structured_plugin.integration.cpu_engine import environment

TEXTS = (
    "Ines Duarte, 41, is a baker who lives in Porto. She works full time.",
    "Ravi Nair is 29. He drives a bus part time in Leeds.",
    "Hana Novak, a dentist aged 52 from Prague, works full time.",
)


class Person(BaseModel):
    model_config = ConfigDict(extra="forbid")

    full_name: str = Field(max_length=24)
    age: int = Field(ge=0, le=120)
    city: str = Field(max_length=16)
    employment: Literal["full_time", "part_time", "unemployed"]


def run(model: str) -> int:
    on_gpu = has_gpu()
    if not on_gpu:
        environment.prepare()
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    place = "the GPU" if on_gpu else "the CPU (no GPU found)"
    print(f"Starting vLLM with {model} on {place}. This takes a minute or two.", flush=True)
    # This imports vLLM, which reads the environment that was set above.
    from vllm_structured_plugin.integration import demo_engine

    prompts = [f"Extract the person as JSON. {text}" for text in TEXTS]
    answers, tokens_per_step = demo_engine.answer(model, prompts, Person.model_json_schema())
    for text, answer in zip(TEXTS, answers, strict=True):
        print(f"\n{text}\n  {Person.model_validate_json(answer)!r}")
    print(f"\n{len(answers)} valid records, at {tokens_per_step:.1f} tokens a step.")
    return 0


def has_gpu() -> bool:
    """Asked without torch, which must not be imported before the CPU engine is chosen."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    if nvidia_smi := shutil.which("nvidia-smi"):
        listing = subprocess.run([nvidia_smi, "-L"], capture_output=True, check=False)
        return b"GPU" in listing.stdout
    return os.path.exists("/dev/kfd")  # AMD's
