"""Whole transformers models on moemesh. Importing registers experts_implementation="moemesh"."""

from ._gguf_adapter import save_gguf_adapter
from ._hook import register as _register
from ._load import from_pretrained
from ._optimize import optimize
from ._tokenizer import load_tokenizer

__all__ = ["from_pretrained", "load_tokenizer", "optimize", "save_gguf_adapter"]

_register()
