"""Finds the GGUF files that MODEL names, on the disk or on the Hugging Face Hub."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from .._hub import as_hub_id
from .._native import _available_memory
from .programs import INSTALL_THE_EXTRA, CommandError, say, size_text

USUAL_QUANTISATION = "Q4_K_M"
_PART = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")
_QUANTISATION = re.compile(
    r"(?:^|[-._/])((?:UD-)?(?:[IT]?Q\d|B?FP?(?:16|32)|MXFP4|NVFP4)(?:_[A-Z0-9]+)*)(?=[-./]|$)", re.I
)
# What lies beside a model: its vision part, its drafts and its calibration.
_COMPANION = re.compile(r"mmproj|imatrix\.gguf$|^(mtp|dflash|eagle3)-", re.I)


@dataclass
class Model:
    name: str
    sizes: dict[str, int]  # by file, the first part first
    repository: str | None = None
    revision: str | None = None
    siblings: list["Model"] = field(default_factory=list)

    @property
    def bytes(self) -> int:
        return sum(self.sizes.values())

    @property
    def title(self) -> str:
        return self.name if self.repository else os.path.basename(self.name)

    def fetch(self) -> Path:
        """The first file, once all are on the disk."""
        if self.repository is None or self.revision is None:
            return Path(next(iter(self.sizes)))
        from .download import download

        return download(self.repository, self.revision, self.sizes)

    def shortage(self) -> str | None:
        """Why it does not fit in the memory, with the quantisations that would."""
        available = _available_memory()
        if self.bytes <= available:
            return None
        text = f"{self.name} takes {size_text(self.bytes)}, but only {size_text(available)} of "
        smaller = [model for model in self.siblings if model.bytes <= 0.9 * available]
        return (
            text
            + "memory is available. "
            + (
                f"These would fit:{_listing(smaller)}\n"
                if smaller
                else "Take a smaller quantisation. "
            )
        )


def _parts_of(file: str) -> list[str]:
    part = _PART.search(file)
    if part is None:
        return [file]
    numbers = range(1, max(int(part[2]), 1) + 1)
    return [f"{file[: part.start()]}-{number:05}-of-{part[2]}.gguf" for number in numbers]


def _local_model(path: str) -> Model:
    if os.path.isdir(path):
        firsts = sorted({_parts_of(str(file))[0] for file in Path(path).glob("*.gguf")})
        raise CommandError(f"{path} is a folder. Name a GGUF file" + "\n  ".join(["", *firsts]))
    for part in _parts_of(path):
        if not os.path.isfile(part):
            raise CommandError(
                f"there is no file {part}. MODEL is a GGUF file, or a repository such as owner/name"
            )
        with open(part, "rb") as file:
            if file.read(4) != b"GGUF":
                raise CommandError(
                    f"{part} is no GGUF file. llama.cpp's convert_hf_to_gguf.py makes one"
                )
    return Model(path, {part: os.path.getsize(part) for part in _parts_of(path)})


def _listing(models: list[Model]) -> str:
    by_size = sorted(models, key=lambda model: model.bytes)
    return "".join(f"\n  {model.name}  ({size_text(model.bytes)})" for model in by_size)


def _whole_models(repository: str, revision: str, sizes: Mapping[str, int]) -> list[Model]:
    """Each is named by its quantisation if no other has that, and else by its file."""
    firsts = {
        _parts_of(file)[0]
        for file in sizes
        if file.endswith(".gguf") and not _COMPANION.search(os.path.basename(file))
    }
    labels = {
        first: _QUANTISATION.findall(_PART.sub("", first))[-1:]
        for first in sorted(firsts)
        if sizes.keys() >= set(_parts_of(first))
    }
    models: list[Model] = []
    for first, label in labels.items():
        is_unique = label and list(labels.values()).count(label) == 1
        name = f"{repository}:{label[0]}" if is_unique else f"{repository}/{first}"
        own = {part: sizes[part] for part in _parts_of(first)}
        models.append(Model(name, own, repository, revision, siblings=models))
    return models


def _choose(models: list[Model], file: str | None, quantisation: str) -> Model | None:
    if file is not None:
        return next((model for model in models if file in model.sizes), None)
    wanted = (quantisation or USUAL_QUANTISATION).upper()
    # Unsloth's mixes are also known without their prefix.
    for ending in (f":{wanted}", f":UD-{wanted}"):
        for model in models:
            if model.name.upper().endswith(ending):
                return model
    return models[0] if len(models) == 1 and not quantisation else None


def _hub_model(repository: str, file: str | None, quantisation: str) -> Model:
    try:
        from . import download
    except ImportError:
        raise CommandError(f"a repository needs huggingface_hub. {INSTALL_THE_EXTRA}") from None
    try:
        revision, sizes = download.files_on_hub(repository)
    except CommandError:
        downloaded = _whole_models(repository, *download.files_in_cache(repository))
        if model := _choose(downloaded, file, quantisation):
            say(f"the Hub does not answer, so {model.name} comes from the cache")
            return model
        raise
    models = _whole_models(repository, revision, sizes)
    if model := _choose(models, file, quantisation):
        return model
    if not models:
        raise CommandError(
            f"{repository} has no model in GGUF, only: {', '.join(sorted(sizes)[:12])}. Look for a "
            f"repository named {repository.split('/')[1]}-GGUF, or convert this one with "
            "llama.cpp's convert_hf_to_gguf.py"
        )
    wanted = file or quantisation or USUAL_QUANTISATION
    raise CommandError(f"{repository} has no {wanted}. Name one of these:{_listing(models)}")


def find_model(name: str) -> Model:
    """Downloads nothing yet."""
    path, _, quantisation = name.partition(":")
    hub_id = as_hub_id(path)
    if hub_id is None:
        return _local_model(name)
    return _hub_model(hub_id["repo"], hub_id["gguf"], quantisation)
