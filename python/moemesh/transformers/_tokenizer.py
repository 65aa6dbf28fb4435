"""The tokenizer that comes with a checkpoint."""

import os
from pathlib import Path
from typing import Any

import transformers

import moemesh as mm
from moemesh._hub import as_hub_id

from ._adapter_files import base_of_lone_adapter
from ._vocabulary import Vocabulary


def load_tokenizer(path: str | os.PathLike[str]) -> Any:
    """The tokenizer inside a GGUF file, or beside safetensors. `path` is as in from_pretrained."""
    path = os.fsdecode(path)
    hub_id = as_hub_id(path)
    if (hub_id and not hub_id["gguf"]) or any(Path(path).glob("tokenizer*")):
        return _from_files(path)
    if base := base_of_lone_adapter(Path(path)):
        return load_tokenizer(base)
    checkpoint = mm.Checkpoint.open(path)
    file = Path(checkpoint.files[0])
    if checkpoint.container != "gguf":
        return _from_files(str(file.parent))
    return Vocabulary(path, checkpoint.metadata()).tokenizer()


def _from_files(folder: str) -> Any:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    # Without its files, transformers makes a tokenizer that knows only the special tokens.
    if set(tokenizer.encode("a")) <= set(tokenizer.all_special_ids):
        raise FileNotFoundError(f"{folder}: the tokenizer's vocabulary is missing")
    return tokenizer
