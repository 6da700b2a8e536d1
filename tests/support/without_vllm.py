"""Answers prompts with `transformers` and the public API, in a process that cannot import vLLM.

python -m tests.support.without_vllm MODEL SCHEMA PROMPT...
"""

import json
import sys

sys.modules["vllm"] = None  # which makes every import of it fail

from transformers import AutoModelForCausalLM, AutoTokenizer  # noqa: E402

from vllm_structured_plugin import Compiler  # noqa: E402

name, schema, *prompts = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
inputs = tokenizer.apply_chat_template(
    chats, add_generation_prompt=True, padding=True, return_tensors="pt"
)

grammar = Compiler(tokenizer).compile(json=schema, max_whitespace=4)
outputs = model.generate(**inputs, logits_processor=[grammar.logits_processor()], max_new_tokens=80)
print(json.dumps([grammar.decode(output[inputs["input_ids"].shape[1] :]) for output in outputs]))
