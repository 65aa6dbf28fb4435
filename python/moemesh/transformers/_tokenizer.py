"""The tokenizer that comes with a checkpoint."""

import os
import warnings
from pathlib import Path
from typing import Any

import transformers
from tokenizers import pre_tokenizers
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

import moemesh as mm
from moemesh._hub import as_hub_id

# Ways to split text that GGUF names and transformers does not know.
_SPLITS_LIKE_GPT2 = {"default", "gpt-2", "olmo"}
_SPLITS_DIGITS = {"refact", "smollm", "starcoder"}


def load_tokenizer(path: str | os.PathLike[str]) -> Any:
    """The tokenizer inside a GGUF file, or beside safetensors. `path` is as in from_pretrained."""
    path = os.fsdecode(path)
    hub_id = as_hub_id(path)
    if (hub_id and not hub_id["gguf"]) or any(Path(path).glob("tokenizer*")):
        return _from_files(path)
    checkpoint = mm.Checkpoint.open(path)
    file = Path(checkpoint.files[0])
    if checkpoint.container != "gguf":
        return _from_files(str(file.parent))

    keys = checkpoint.metadata()
    if "tokenizer.ggml.tokens" not in keys:
        raise ValueError(f"{path}: the file holds no tokenizer")
    # AutoTokenizer would first want a config, which it cannot make for most MoE architectures.
    tokenizer = transformers.TokenizersBackend.from_pretrained(file.parent, gguf_file=file.name)
    split = keys.get("tokenizer.ggml.pre", "default")
    if split in _SPLITS_DIGITS:
        backend = tokenizer.backend_tokenizer
        digits = pre_tokenizers.Digits(individual_digits=True)
        backend.pre_tokenizer = pre_tokenizers.Sequence([digits, backend.pre_tokenizer])
    elif split not in _SPLITS_LIKE_GPT2 and split not in GGUF_PRE_TOKENIZER_SPLITS:
        warnings.warn(
            f"{path}: the pre-tokenizer {split!r} is unknown, so text is split as GPT-2 does",
            stacklevel=2,
        )
    return tokenizer


def _from_files(folder: str) -> Any:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    # Without its files, transformers makes a tokenizer that knows only the special tokens.
    if set(tokenizer.encode("a")) <= set(tokenizer.all_special_ids):
        raise FileNotFoundError(f"{folder}: the tokenizer's vocabulary is missing")
    return tokenizer
