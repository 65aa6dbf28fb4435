"""Turns a Hugging Face Hub id into a local path."""

import os
import posixpath
import re

_HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(/(?P<gguf>[^*?\[]+\.gguf))?", re.ASCII)
_SAFETENSORS_MODEL = [
    "config.json",
    "generation_config.json",
    "model*.safetensors",
    "model.safetensors.index.json",
]
_ADAPTER = ["adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"]


def as_hub_id(path: str) -> re.Match[str] | None:
    """The parts of "owner/model" or "owner/model/file.gguf"; None for a local path."""
    hub_id = _HUB_ID.fullmatch(path)
    # Whatever starts in a local folder or names a local kind of file is a path, even if mistyped.
    if (
        hub_id is None
        or os.path.lexists(path.split("/")[0])
        or hub_id["repo"].endswith((".gguf", ".safetensors"))
    ):
        return None
    return hub_id


def locate(path: str, with_adapter: bool = False) -> str:
    """Downloads what a Hub id names if need be; returns other paths as they are.

    A peft adapter is part of a whole repository. `with_adapter` also takes one beside a GGUF file.
    """
    hub_id = as_hub_id(path)
    if hub_id is None:
        return path
    try:
        from huggingface_hub import snapshot_download
    except ImportError:
        raise FileNotFoundError(
            f"{path}: no such file or folder; a Hub id needs `pip install huggingface_hub`"
        ) from None

    gguf = hub_id["gguf"]
    wanted = [re.sub(r"-\d{5}-of-", "-?????-of-", gguf)] if gguf else _SAFETENSORS_MODEL
    if with_adapter or not gguf:
        wanted = wanted + [posixpath.join(posixpath.dirname(gguf or ""), name) for name in _ADAPTER]
    try:
        folder = str(snapshot_download(hub_id["repo"], allow_patterns=wanted))
    except Exception as error:  # The client's errors have no common base.
        raise FileNotFoundError(
            f"{path}: no such file or folder, and the Hub did not give it: {error}"
        ) from error
    return os.path.join(folder, gguf) if gguf else folder
