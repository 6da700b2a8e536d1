"""Models with random weights, for the tests in which it does not matter what a model writes.

They have few tokens too, since that is what Triton's interpreter spends its time on.
"""

import json

from transformers import AutoTokenizer

from harness.text import MODEL

TOKENS = 2048
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": TOKENS,
    "hidden_size": 128,  # the shape divides by two
    "intermediate_size": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_hidden_layers": 1,
    "max_position_embeddings": 1024,
    "eos_token_id": 2,
}
# This one can do without experts, and can have a module for MTP for each of its layers.
WITH_MTP = {
    "architectures": ["ExaoneMoeForCausalLM"],
    "model_type": "exaone_moe",
    "num_hidden_layers": 3,
    "mlp_layer_types": ["dense"] * 3,
    "layer_types": ["full_attention"] * 3,
}


def write(folder, **changes):
    """A model for `load_format="dummy"`, with the commonest tokens of a real tokenizer."""
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    file = folder / "tokenizer.json"
    tokenizer = json.loads(file.read_text())
    model = tokenizer["model"]
    model["vocab"] = {piece: token for piece, token in model["vocab"].items() if token < TOKENS}
    model["merges"] = [pair for pair in model["merges"] if "".join(pair) in model["vocab"]]
    file.write_text(json.dumps(tokenizer))
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    return str(folder)
