"""A GGUF file as the config and weights of a transformers model.

The library's table of families reads the MoE blocks. This adds what lies around them.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import transformers

import moemesh as mm

from ._gguf_names import BLOCK_MODULES, LAYER_MODULES, MODEL_MODULES, QKV, Name
from ._modules import take_rows
from ._vocabulary import Vocabulary

_ROPE_DIVISORS = str(Name("rope_divisors"))


class _Part(NamedTuple):
    """A weight, the parameters that it may be, and what its products are multiplied by."""

    targets: list[str]
    read: Callable[[], mm.Tensor]
    scale: mm.Tensor | None = None


class _Keys:
    """The keys below the file's architecture."""

    def __init__(self, checkpoint: mm.Checkpoint) -> None:
        self.all = checkpoint.metadata()
        self._path, self._prefix = checkpoint.path, checkpoint.model_type

    def get(self, key: str, default: Any = None) -> Any:
        value = self.all.get(f"{self._prefix}.{key}", default)
        if isinstance(value, list | dict):
            raise ValueError(f"{self._path}: key {self._prefix}.{key} must hold one value")
        return value

    def __getitem__(self, key: str) -> Any:
        if (value := self.get(key)) is None:
            raise ValueError(f"{self._path}: key {self._prefix}.{key} is missing")
        return value

    def require(self, key: str, usual: Any) -> None:
        """For a key that llama.cpp acts on, and that transformers' model has no setting for."""
        if (value := self.all.get(f"{self._prefix}.{key}", usual)) != usual:
            raise ValueError(
                f"{self._path}: key {self._prefix}.{key} is supported only as {usual}; got {value}"
            )


def _shared_width(spec: mm.LayerSpec) -> int:
    return spec.shared[1].shape[1] if spec.shared else 0


def _mixtral(keys: _Keys, spec: mm.LayerSpec) -> dict[str, Any]:
    return {"num_local_experts": spec.num_experts, "intermediate_size": spec.expert_width}


def _granite(keys: _Keys, spec: mm.LayerSpec) -> dict[str, Any]:
    head_dim = spec.hidden_size // keys["attention.head_count"]
    shared = {"model_type": "granitemoeshared", "shared_intermediate_size": _shared_width(spec)}
    return (
        _mixtral(keys, spec)
        | (shared if spec.shared else {})
        | {
            "attention_multiplier": keys.get("attention.scale") or head_dim**-0.5,
            "embedding_multiplier": keys.get("embedding_scale") or 1.0,
            "residual_multiplier": keys.get("residual_scale") or 1.0,
            "logits_scaling": keys.get("logit_scale") or 1.0,
        }
    )


def _gpt_oss(keys: _Keys, spec: mm.LayerSpec) -> dict[str, Any]:
    keys.require("attention.sliding_window_pattern", 2)
    keys.require("rope.freq_base_swa", keys.get("rope.freq_base", 10000.0))
    return _mixtral(keys, spec) | {"sliding_window": keys["attention.sliding_window"]}


def _olmoe(keys: _Keys, spec: mm.LayerSpec) -> dict[str, Any]:
    return {
        "num_experts": spec.num_experts,
        "intermediate_size": spec.expert_width,
        "norm_topk_prob": spec.routing_options["renormalize"],
    }


def _qwen3(keys: _Keys, spec: mm.LayerSpec) -> dict[str, Any]:
    return _olmoe(keys, spec) | {"moe_intermediate_size": spec.expert_width}


def _qwen2(keys: _Keys, spec: mm.LayerSpec) -> dict[str, Any]:
    return _qwen3(keys, spec) | {"shared_expert_intermediate_size": _shared_width(spec)}


class _Architecture(NamedTuple):
    model_types: tuple[str, ...]
    config: Callable[[_Keys, mm.LayerSpec], dict[str, Any]]
    # llama.cpp rotates neighbouring values of a head where transformers rotates its two halves.
    interleaves_heads: bool = False
    truncates_yarn: bool = True


ARCHITECTURES = {
    "gpt-oss": _Architecture(("gpt_oss",), _gpt_oss, truncates_yarn=False),
    "granitemoe": _Architecture(
        ("granitemoe", "granitemoeshared"), _granite, interleaves_heads=True
    ),
    "llama": _Architecture(("mixtral",), _mixtral, interleaves_heads=True),
    "olmoe": _Architecture(("olmoe",), _olmoe),
    "qwen2moe": _Architecture(("qwen2_moe",), _qwen2),
    "qwen3moe": _Architecture(("qwen3_moe",), _qwen3),
}


def transformers_order(rows: int, head_dim: int) -> Any:
    """For each of transformers' rows of q or k, its place among the file's interleaved ones."""
    return np.arange(rows).reshape(-1, head_dim // 2, 2).swapaxes(1, 2).ravel()


class GgufSource:
    keeps_embeddings = True

    def __init__(self, checkpoint: mm.Checkpoint) -> None:
        if checkpoint.model_type not in ARCHITECTURES:
            raise ValueError(
                f"{checkpoint.path}: cannot build a whole model of the GGUF architecture "
                f"{checkpoint.model_type!r}; expected one of {', '.join(ARCHITECTURES)}"
            )
        self.checkpoint = checkpoint
        self._architecture = ARCHITECTURES[checkpoint.model_type]
        keys = _Keys(checkpoint)
        self._specs = [checkpoint.describe_layer(layer) for layer in checkpoint.moe_layers()]
        spec = self._specs[0]
        self._names = names = set(checkpoint.weight_names())
        heads = keys["attention.head_count"]
        self._head_dim = keys.get("attention.key_length", spec.hidden_size // max(heads, 1))
        keys.require("attention.causal", True)
        for key in (
            "attention.key_length_swa",
            "attention.value_length_swa",
            "rope.dimension_count_swa",
        ):
            keys.require(key, self._head_dim)
        key_heads = keys.get("attention.head_count_kv", heads)
        self._qkv_rows = np.cumsum([0, heads, key_heads, key_heads]) * self._head_dim
        vocabulary = Vocabulary(checkpoint.path, keys.all)
        self._stops = vocabulary.stop_ids()
        self.config: Any = transformers.AutoConfig.for_model(
            vocab_size=checkpoint.tensor(str(Name("embedding"))).shape[0],
            hidden_size=spec.hidden_size,
            num_hidden_layers=keys["block_count"],
            num_attention_heads=heads,
            num_key_value_heads=key_heads,
            head_dim=self._head_dim,
            attention_bias=any(
                str(Name(role, 0, ".bias")) in names for role in ("query", "query_key_value")
            ),
            rms_norm_eps=keys["attention.layer_norm_rms_epsilon"],
            max_position_embeddings=keys["context_length"],
            rope_parameters=self._rope(keys),
            num_experts_per_tok=spec.top_k,
            tie_word_embeddings=str(Name("head")) not in names,
            bos_token_id=vocabulary.id_of("bos"),
            eos_token_id=vocabulary.id_of("eos"),
            pad_token_id=vocabulary.id_of("padding"),
            **{"model_type": spec.family} | self._architecture.config(keys, spec),
        )
        self.model_class: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(self.config)]
        if any(layer.routing_options["groups"] != 1 for layer in self._specs):
            raise ValueError(f"{checkpoint.path}: its routing is not that of {spec.family}")
        self._parts = dict(self._find_parts())

    def _rope(self, keys: _Keys) -> dict[str, Any]:
        path = self.checkpoint.path
        if keys.get("rope.dimension_count", self._head_dim) != self._head_dim:
            raise ValueError(f"{path}: rotating only a part of each head is not supported")
        rope = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base", 10000.0)}
        factor = keys.get("rope.scaling.factor", keys.get("rope.scale_linear"))
        kind = keys.get("rope.scaling.type", "linear") if factor else "none"
        if kind == "linear":
            rope |= {"rope_type": kind, "factor": factor}
        elif kind == "yarn":
            original = keys.get("rope.scaling.original_context_length", keys["context_length"])
            rope |= {
                "rope_type": kind,
                "factor": factor,
                "original_max_position_embeddings": original,
                "beta_fast": keys.get("rope.scaling.yarn_beta_fast", 32.0),
                "beta_slow": keys.get("rope.scaling.yarn_beta_slow", 1.0),
                "truncate": keys.get(
                    "rope.scaling.yarn_truncate", self._architecture.truncates_yarn
                ),
            }
            usual = 1 + 0.1 * math.log(max(factor, 1))
            stated = keys.get("rope.scaling.yarn_attn_factor")
            if (extra := keys.get("rope.scaling.attn_factor", 1)) != 1 or stated:
                rope["attention_factor"] = extra * (stated or usual)
        elif kind != "none":
            raise ValueError(f"{path}: rope scaling must be linear or yarn; got {kind!r}")
        if kind != "yarn":
            keys.require("rope.scaling.attn_factor", 1)
        if _ROPE_DIVISORS not in self._names:
            return rope
        if kind == "yarn":
            raise ValueError(f"{path}: {_ROPE_DIVISORS} together with yarn is not supported")
        # LongRoPE is transformers' one way to divide each frequency by a number of its own.
        stored = mm.dequantize(self.checkpoint.tensor(_ROPE_DIVISORS))
        if stored.shape != (self._head_dim // 2,):
            raise ValueError(
                f"{path}: tensor {_ROPE_DIVISORS} is {list(stored.shape)}; "
                f"expected [{self._head_dim // 2}]"
            )
        divisors = (stored * rope.get("factor", 1)).tolist()
        return rope | {
            "rope_type": "longrope",
            "short_factor": divisors,
            "long_factor": divisors,
            "factor": 1.0,
            "attention_factor": 1.0,
            "original_max_position_embeddings": keys["context_length"],
        }

    def _find_parts(self) -> Iterator[tuple[str, _Part]]:
        in_blocks = {name for spec in self._specs for name in spec.stored_names}
        for spec in self._specs:
            yield from _parts_of_block(spec)
        names = self._names - in_blocks - {_ROPE_DIVISORS}
        scales = {_factor_of(name) for name in names} & names
        for name in sorted(names - scales):
            factor = _factor_of(name)
            scale = self.checkpoint.tensor(factor) if factor in scales else None
            if scale is not None and scale.shape != (1,):
                raise ValueError(
                    f"{self.checkpoint.path}: tensor {factor} is {list(scale.shape)}; expected [1]"
                )
            for label, part, rows in self._projections_in(name):
                read = functools.partial(self._read_rows, name, part, rows)
                yield label, _Part(_spellings(part), read, scale)

    def _projections_in(self, stored: str) -> list[tuple[str, Name, slice]]:
        name = Name.read(stored)
        if name.role != "query_key_value":
            return [(stored, name, slice(None))]
        starts = self._qkv_rows.tolist()
        # The last is open, so that rows too many show as a wrong shape.
        rows = map(slice, starts[:3], [*starts[1:3], None])
        parts = [name._replace(role=role) for role in QKV]
        return list(zip(map(str, parts), parts, rows, strict=True))

    def _read_rows(self, stored: str, part: Name, rows: slice) -> mm.Tensor:
        weight: mm.Tensor = self.checkpoint.tensor(stored)[rows]
        if not (self._architecture.interleaves_heads and part.role in ("query", "key")):
            return weight
        if len(weight) % self._head_dim:
            return weight  # The caller reports the shape.
        order = transformers_order(len(weight), self._head_dim)
        if weight.ndim == 1:
            return mm.asarray(mm.dequantize(weight)[order])
        ordered = take_rows(weight, order)
        mm.drop_pages(weight)
        return ordered

    def weights(self, outline: Any) -> Iterator[tuple[str, str, str, bool]]:
        """As SafetensorsSource.weights."""
        wanted = outline.state_dict()
        for name, part in self._parts.items():
            target = next((target for target in part.targets if target in wanted), None)
            if target is not None:
                yield name, target, target, False
            elif not self.checkpoint.is_harmless(name):
                raise ValueError(
                    f"{self.checkpoint.path}: {type(outline).__name__} has no use for the "
                    f"tensor {name!r}"
                )

    def read(self, stored: str) -> mm.Tensor:
        return self._parts[stored].read()

    def factor(self, stored: str) -> float:
        scale = self._parts[stored].scale
        return 1 if scale is None else float(mm.dequantize(scale)[0])

    def generation_config(self) -> Any:
        generation = transformers.GenerationConfig.from_model_config(self.config)
        generation.eos_token_id = self._stops or None
        return generation


def _parts_of_block(spec: mm.LayerSpec) -> Iterator[tuple[str, _Part]]:
    """All but the routed experts."""

    def part(
        role: str, read: Callable[[], Any], scale: Any = None, suffix: str = ".weight"
    ) -> tuple[str, _Part]:
        names = [f"model.layers.{spec.layer}.{module}{suffix}" for module in BLOCK_MODULES[role]]
        what = role.replace("_", " ") + ("'s bias" if suffix == ".bias" else "")
        return f"{what} of layer {spec.layer}", _Part(names, read, scale)

    yield part("router", lambda: spec.router)
    if (bias := spec.routing_options["logit_bias"]) is not None:
        yield part("router", lambda: bias, suffix=".bias")
    if spec.shared_router is not None:
        yield part("shared_router", lambda: spec.shared_router)
    if spec.shared is None:
        return
    gate, up, down = (functools.partial(operator.getitem, stack, 0) for stack in spec.shared)
    gate_scale, up_scale, down_scale = spec.shared_scales
    yield part("shared_down", down, down_scale)
    if spec.family == "granitemoe":
        halves = [(gate(), gate_scale), (up(), up_scale)]
        yield part("shared_gate_up", functools.partial(_joined, halves))
    else:
        yield part("shared_gate", gate, gate_scale)
        yield part("shared_up", up, up_scale)


def _joined(halves: list[tuple[Any, Any]]) -> mm.Tensor:
    """One matrix above the other: in their format if they share it, else as floats."""
    (first, first_scale), (second, second_scale) = halves
    if first.dtype == second.dtype and first_scale is None and second_scale is None:
        raw = np.concatenate([first.raw(), second.raw()])
        return mm.from_blocks(raw, first.dtype, (2 * len(first), first.shape[1]))
    factors = [1 if scale is None else mm.dequantize(scale) for _, scale in halves]
    values = [mm.dequantize(half) * f for (half, _), f in zip(halves, factors, strict=True)]
    return mm.asarray(np.concatenate(values))


def _factor_of(stored: str) -> str:
    """The name that the matrix's scale would have; empty if llama.cpp gives it none."""
    name = Name.read(stored)
    takes_one = name.role in ("head", *QKV, "query_key_value", "attention_output")
    return str(name._replace(suffix=".scale")) if takes_one and name.suffix == ".weight" else ""


def _spellings(name: Name) -> list[str]:
    if name.layer < 0:
        is_known = name.role in MODEL_MODULES and name.suffix == ".weight"
        return [MODEL_MODULES[name.role] + name.suffix] if is_known else []
    ends = {".weight": (".weight", ""), ".bias": (".bias",), "": ("",)}.get(name.suffix, ())
    modules = LAYER_MODULES.get(name.role, [])
    return [f"model.layers.{name.layer}.{module}{end}" for module in modules for end in ends]
