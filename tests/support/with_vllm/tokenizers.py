"""Model folders for the tokenizer classes that are not Hugging Face's byte-level BPE.

The vocabularies are those that mistral_common ships. Each function gives `Core`'s arguments.
"""

import json
import shutil
from pathlib import Path

import mistral_common
from mistral_common.tokens.tokenizers.tekken import Tekkenizer
from sentencepiece import sentencepiece_model_pb2
from transformers import LlamaTokenizer

from harness.core import weightless

DATA = Path(mistral_common.__file__).parent / "data"
MISTRAL_SENTENCEPIECE = DATA / "mistral_instruct_tokenizer_240323.model.v3"
ERGO_CONTROLS = ["<ctrl0>", "<ctrl1>", "<ctrl2>", "<ctrl3>", "<ctrl4>", "<ctrl100>"]
_TEKKEN_SIZE = 4096


def tekken(folder, version, more_markers=()):
    """It has only the commonest tokens."""
    data = json.loads((DATA / "tekken_240718.json").read_text())
    markers = [entry["token_str"] for entry in Tekkenizer.DEPRECATED_SPECIAL_TOKENS]
    data["special_tokens"] = [
        {"rank": rank, "token_str": marker, "is_control": True}
        for rank, marker in enumerate([*markers, *more_markers])
    ]
    data["config"].update(version=version, default_vocab_size=_TEKKEN_SIZE)
    data["vocab"] = data["vocab"][:_TEKKEN_SIZE]
    (folder / "tekken.json").write_text(json.dumps(data))
    return {"model": weightless(folder, _TEKKEN_SIZE), "tokenizer_mode": "mistral"}


def sentencepiece(folder):
    """Llama 2's kind, with byte fallback, as Hugging Face's class."""
    shutil.copy(DATA / "tokenizer.model.v1", folder / "tokenizer.model")
    LlamaTokenizer.from_pretrained(folder).save_pretrained(folder)
    (folder / "tokenizer.model").unlink()
    return {"model": weightless(folder, 32000), "tokenizer_mode": "hf"}


def mistral_sentencepiece(folder):
    shutil.copy(MISTRAL_SENTENCEPIECE, folder / "tokenizer.model.v3")
    return {"model": weightless(folder, 32768), "tokenizer_mode": "mistral"}


def ergo(folder):
    """Some unused control tokens get the names of Ergo's."""
    model = sentencepiece_model_pb2.ModelProto.FromString(MISTRAL_SENTENCEPIECE.read_bytes())
    unused = (piece for piece in model.pieces if piece.piece.startswith("[control_"))
    for name, piece in zip(ERGO_CONTROLS, unused, strict=False):
        piece.piece = name
    (folder / "tokenizer.model").write_bytes(model.SerializeToString())
    return {"model": weightless(folder, len(model.pieces)), "tokenizer_mode": "ergo"}
