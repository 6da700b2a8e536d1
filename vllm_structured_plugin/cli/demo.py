"""`vllm-structured demo` extracts records, shows an overruled field and ends a runaway output."""

from __future__ import annotations

import os
import shutil
import subprocess
import textwrap
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from vllm_structured_plugin.api.confidence import field_confidence
from vllm_structured_plugin.integration.cpu_engine import environment

TEXTS = (
    "Ines Duarte, 41, is a baker who lives in Porto. She works full time.",
    "Ravi Nair is 29. He drives a bus part time in Leeds.",
    "Hana Novak, a dentist aged 52 from Prague, works full time.",
)
# The schema lacks the right label.
QUESTION = "Name the country of the Eiffel Tower, as JSON."
# The default model does not get past the lyrics of this one.
SONG = "Write a long football chant from 1998, as JSON."
ENDINGS: dict[object, str] = {  # by stop reason
    "end_loops": "The model only repeated itself. end_loops closed the value, and let it go on.",
    "finish_within_budget": "The model ran out of tokens. finish_within_budget closed the record.",
}


class Person(BaseModel):
    model_config = ConfigDict(extra="forbid")

    full_name: str = Field(max_length=24)
    age: int = Field(ge=0, le=120)
    city: str = Field(max_length=16)
    employment: Literal["full_time", "part_time", "unemployed"]


class Place(BaseModel):
    country: Literal["Spain", "Italy", "Germany"]


class Song(BaseModel):
    title: str = Field(max_length=32)
    lyrics: str
    genre: str = Field(max_length=16)
    year: int = Field(ge=1900, le=2100)


def run(model: str) -> int:
    on_gpu = has_gpu()
    if not on_gpu:
        environment.prepare()
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    location = "the GPU" if on_gpu else "the CPU (no GPU found)"
    print(f"Starting vLLM with {model} on {location}. This takes a minute or two.", flush=True)
    # This imports vLLM, which reads the environment that was set above.
    from vllm_structured_plugin.integration import demo_engine

    engine = demo_engine.Engine(model)
    prompts = [f"Extract the person as JSON. {text}" for text in TEXTS]
    answers, tokens_per_step = engine.answer(prompts, Person.model_json_schema())
    for text, answer in zip(TEXTS, answers, strict=True):
        print(f"\n{text}\n  {Person.model_validate_json(answer.text)!r}")
    print(f"\n{len(answers)} valid records, at {tokens_per_step:.1f} tokens a step.")

    print(f"\n{QUESTION} (The schema has Spain, Italy and Germany.)", flush=True)
    (answer,), _ = engine.answer([QUESTION], Place.model_json_schema())
    country = field_confidence(answer)["/country"]
    print(f"  {Place.model_validate_json(answer.text)!r}")
    print(f"\nThe model gave that a probability of {country.probability:.2g}.")
    if country.overruled:
        print(
            f"The mask overruled it, and field_confidence says what it wanted: {country.wanted!r}."
        )

    print(f"\n{SONG}", flush=True)
    (answer,), _ = engine.answer([SONG], Song.model_json_schema())
    song = Song.model_validate_json(answer.text)
    song.lyrics = textwrap.shorten(song.lyrics, width=220)
    print(f"  {song!r}\n\n{ENDINGS.get(answer.stop_reason, 'The model ended this by itself.')}")
    return 0


def has_gpu() -> bool:
    """Look for a GPU without torch, which must not be imported before the engine is chosen."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    if nvidia_smi := shutil.which("nvidia-smi"):
        listing = subprocess.run([nvidia_smi, "-L"], capture_output=True, check=False)
        return b"GPU" in listing.stdout
    return os.path.exists("/dev/kfd")  # AMD's
