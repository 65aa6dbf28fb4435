"""A GGUF file as the config and weights of a transformers model.

The library's table of families reads the MoE blocks. This adds what lies around them.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import transformers

import moemesh as mm

from ._modules import take_rows

_MODEL_TENSORS = {
    "token_embd.weight": "model.embed_tokens.weight",
    "output_norm.weight": "model.norm.weight",
    "output.weight": "lm_head.weight",
}
# Below a layer; the first of the names that the model has is the one meant.
_LAYER_TENSORS = {
    "attn_norm": ["input_layernorm"],
    "attn_q": ["self_attn.q_proj"],
    "attn_k": ["self_attn.k_proj"],
    "attn_v": ["self_attn.v_proj"],
    "attn_output": ["self_attn.o_proj"],
    "attn_q_norm": ["self_attn.q_norm"],
    "attn_k_norm": ["self_attn.k_norm"],
    "attn_sinks": ["self_attn.sinks"],
    "ffn_norm": ["post_attention_layernorm"],
    "post_attention_norm": ["post_attention_layernorm"],
    "ffn_gate_inp": ["mlp.gate", "mlp.router", "block_sparse_moe.router"],
    "ffn_gate_inp_shexp": ["mlp.shared_expert_gate"],
    "ffn_gate_shexp": ["mlp.shared_expert.gate_proj"],
    "ffn_up_shexp": ["mlp.shared_expert.up_proj"],
    "ffn_down_shexp": ["mlp.shared_expert.down_proj"],
}
_ROUTED_EXPERTS = re.compile(r"blk\.\d+\.ffn_(gate|up|gate_up|down)(_exps|\.\d+)\.\w+")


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


def _mixtral(keys: _Keys, spec: mm.LayerSpec) -> dict[str, Any]:
    return {"num_local_experts": spec.num_experts, "intermediate_size": spec.expert_width}


def _granite(keys: _Keys, spec: mm.LayerSpec) -> dict[str, Any]:
    head_dim = spec.hidden_size // keys["attention.head_count"]
    return _mixtral(keys, spec) | {
        "attention_multiplier": keys.get("attention.scale") or head_dim**-0.5,
        "embedding_multiplier": keys.get("embedding_scale") or 1.0,
        "residual_multiplier": keys.get("residual_scale") or 1.0,
        "logits_scaling": keys.get("logit_scale") or 1.0,
    }


def _gpt_oss(keys: _Keys, spec: mm.LayerSpec) -> dict[str, Any]:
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
    width = spec.shared[1].shape[1] if spec.shared else 0
    return _qwen3(keys, spec) | {"shared_expert_intermediate_size": width}


class _Architecture(NamedTuple):
    config: Callable[[_Keys, mm.LayerSpec], dict[str, Any]]
    # llama.cpp rotates neighbouring values of a head where transformers rotates its two halves.
    interleaves_heads: bool = False
    truncates_yarn: bool = True


_ARCHITECTURES = {
    "gpt-oss": _Architecture(_gpt_oss, truncates_yarn=False),
    "granitemoe": _Architecture(_granite, interleaves_heads=True),
    "llama": _Architecture(_mixtral, interleaves_heads=True),
    "olmoe": _Architecture(_olmoe),
    "qwen2moe": _Architecture(_qwen2),
    "qwen3moe": _Architecture(_qwen3),
}


class GgufSource:
    keeps_embeddings = True

    def __init__(self, checkpoint: mm.Checkpoint) -> None:
        if checkpoint.model_type not in _ARCHITECTURES:
            raise ValueError(
                f"{checkpoint.path}: cannot build a whole model of the GGUF architecture "
                f"{checkpoint.model_type!r}; expected one of {', '.join(_ARCHITECTURES)}"
            )
        self.checkpoint = checkpoint
        self._architecture = _ARCHITECTURES[checkpoint.model_type]
        keys = _Keys(checkpoint)
        spec = checkpoint.describe_layer(checkpoint.moe_layers()[0])
        self._names = names = set(checkpoint.weight_names())
        heads = keys["attention.head_count"]
        self._head_dim = keys.get("attention.key_length", spec.hidden_size // max(heads, 1))
        tokens = {
            name: keys.all.get(f"tokenizer.ggml.{name}_token_id")
            for name in ("bos", "eos", "eot", "eom", "padding")
        }
        stops = dict.fromkeys(tokens[name] for name in ("eos", "eot", "eom"))
        self._stops = [token for token in stops if token is not None]
        self.config: Any = transformers.AutoConfig.for_model(
            spec.family,
            vocab_size=checkpoint.tensor("token_embd.weight").shape[0],
            hidden_size=spec.hidden_size,
            num_hidden_layers=keys["block_count"],
            num_attention_heads=heads,
            num_key_value_heads=keys.get("attention.head_count_kv", heads),
            head_dim=self._head_dim,
            attention_bias="blk.0.attn_q.bias" in names,
            rms_norm_eps=keys["attention.layer_norm_rms_epsilon"],
            max_position_embeddings=keys["context_length"],
            rope_parameters=self._rope(keys),
            num_experts_per_tok=spec.top_k,
            tie_word_embeddings="output.weight" not in names,
            bos_token_id=tokens["bos"],
            eos_token_id=tokens["eos"],
            pad_token_id=tokens["padding"],
            **self._architecture.config(keys, spec),
        )
        self.model_class: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(self.config)]
        routing = spec.routing_options
        renormalizes = getattr(self.config, "norm_topk_prob", True)
        if (routing["score"], routing["scale"], routing["groups"], routing["renormalize"]) != (
            ("softmax", 1, 1, renormalizes)
        ):
            raise ValueError(f"{checkpoint.path}: its routing is not that of {spec.family}")

    def _rope(self, keys: _Keys) -> dict[str, Any]:
        path = self.checkpoint.path
        if keys.get("rope.dimension_count", self._head_dim) != self._head_dim:
            raise ValueError(f"{path}: rotating only a part of each head is not supported")
        rope = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base", 10000.0)}
        factor = keys.get("rope.scaling.factor")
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
            if attention_factor := keys.get("rope.scaling.yarn_attn_factor"):
                rope["attention_factor"] = attention_factor
        elif kind != "none":
            raise ValueError(f"{path}: rope scaling must be linear or yarn; got {kind!r}")
        return rope

    def weights(self, outline: Any) -> Iterator[tuple[str, str, str, bool]]:
        """As SafetensorsSource.weights. A tensor that the model has no use for is an error."""
        wanted = outline.state_dict()
        for stored in sorted(self._names):
            # Activations are not rounded to 4 or 8-bit floats here, so their scales have no use.
            if _ROUTED_EXPERTS.fullmatch(stored) or stored.endswith(".input_scale"):
                continue
            if stored.endswith(".scale") and _takes_factor(stored.removesuffix("scale") + "weight"):
                continue
            target = next((name for name in _spellings(stored) if name in wanted), None)
            if target is None:
                raise ValueError(
                    f"{self.checkpoint.path}: {type(outline).__name__} has no use for the "
                    f"tensor {stored!r}"
                )
            yield stored, target, target, False

    def read(self, stored: str) -> mm.Tensor:
        weight = self.checkpoint.tensor(stored)
        if stored.endswith("ffn_gate_inp_shexp.weight") and weight.ndim == 1:
            return mm.asarray(mm.dequantize(weight)[None])
        if not (self._architecture.interleaves_heads and re.search(r"\.attn_[qk]\.", stored)):
            return weight
        if len(weight) % self._head_dim:
            return weight  # The caller reports the shape.
        rows = np.arange(len(weight)).reshape(-1, self._head_dim // 2, 2).swapaxes(1, 2).ravel()
        if weight.ndim == 1:
            return mm.asarray(mm.dequantize(weight)[rows])
        ordered = take_rows(weight, rows)
        mm.drop_pages(weight)
        return ordered

    def factor(self, stored: str) -> float:
        """What the products of a weight are multiplied by."""
        name = stored.removesuffix("weight") + "scale"
        if name not in self._names:
            return 1
        scale = self.checkpoint.tensor(name)
        if scale.shape != (1,):
            raise ValueError(
                f"{self.checkpoint.path}: tensor {name} is {list(scale.shape)}; expected [1]"
            )
        return float(mm.dequantize(scale)[0])

    def generation_config(self) -> Any:
        generation = transformers.GenerationConfig.from_model_config(self.config)
        generation.eos_token_id = self._stops or None
        return generation


def _takes_factor(stored: str) -> bool:
    return bool(
        re.fullmatch(
            r"(output|blk\.\d+\.(attn_([qkv]|output)|ffn_(gate|up|down)_shexp))\.weight", stored
        )
    )


def _spellings(stored: str) -> list[str]:
    parts = re.fullmatch(r"blk\.(\d+)\.(\w+)(\.weight|\.bias|)", stored)
    if parts is None:
        return [_MODEL_TENSORS.get(stored, "")]
    layer, stem, suffix = parts.groups()
    modules = _LAYER_TENSORS.get(stem, [])
    return [f"model.layers.{layer}.{name}{end}" for name in modules for end in (suffix, "")]
