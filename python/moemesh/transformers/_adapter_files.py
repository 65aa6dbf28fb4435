"""Finds and loads the peft adapter that comes with a checkpoint."""

import json
import os
from pathlib import Path
from typing import Any

import moemesh as mm
from moemesh._hub import as_hub_id, locate

_CONFIG = "adapter_config.json"


def _base_of(folder: Path) -> str:
    try:
        return str(json.loads((folder / _CONFIG).read_text()).get("base_model_name_or_path") or "")
    except (ValueError, AttributeError) as error:
        raise ValueError(f"{folder / _CONFIG}: expected a JSON object; {error}") from None


def is_gguf_adapter(file: Path) -> bool:
    return bool(mm.Checkpoint.open(file).metadata().get("general.type") == "adapter")


def base_of_lone_adapter(folder: Path) -> str | None:
    """None unless the folder holds an adapter and no model."""
    if not (folder / _CONFIG).is_file() or (folder / "config.json").exists():
        return None
    if not all(map(is_gguf_adapter, folder.glob("*.gguf"))):
        return None
    if not (base := _base_of(folder)):
        raise ValueError(f"{folder}: holds only an adapter, and {_CONFIG} names no base model")
    return base


def open_with_adapter(path: str | os.PathLike[str]) -> tuple[mm.Checkpoint, str, Path | None]:
    """The checkpoint, the name by which an adapter finds it again, and the folder of its adapter.
    An adapter alone stands for its base model."""
    local = Path(locate(path, with_adapter=True) if isinstance(path, str) else path)
    if base := base_of_lone_adapter(local):
        try:
            return mm.Checkpoint.open(base), base, local
        except OSError as error:
            raise FileNotFoundError(
                f"{local}: the adapter's base model is missing: {error}"
            ) from None
    # A Hub id holds on other machines too, and a whole path from other folders.
    name = path if isinstance(path, str) and as_hub_id(path) else str(local.absolute())
    checkpoint = mm.Checkpoint.open(local)
    file = Path(checkpoint.files[0])
    if not (file.parent / _CONFIG).exists():
        return checkpoint, name, None
    # A folder may hold several GGUF files, and one of them may have the adapter merged in.
    named = file.parent / Path(_base_of(file.parent)).name
    is_anothers = (
        named.suffix == ".gguf" and named.is_file() and named not in map(Path, checkpoint.files)
    )
    return checkpoint, name, None if is_anothers else file.parent


def load_adapter(model: Any, folder: Path) -> None:
    """transformers would only log a tensor that is missing or has no place."""
    from peft import load_peft_weights

    report = model.load_adapter(str(folder))
    if report.missing_keys:
        raise ValueError(f"{folder}: the adapter has no tensor for {min(report.missing_keys)}")
    # Whole weights, such as the embeddings.
    stored = load_peft_weights(str(folder), device="cpu")
    others = {name.removeprefix("base_model.model."): stored[name] for name in stored}
    others = {name: others.get(name) for name in report.unexpected_keys}
    known = dict(model.named_parameters(remove_duplicate=False))
    if unknown := [name for name, value in others.items() if value is None or name not in known]:
        raise ValueError(f"{folder}: the model has no use for the adapter's tensor {min(unknown)}")
    model.load_state_dict(others, strict=False)
