"""Which of a transformers model's modules a GGUF tensor is. The library spells GGUF's names."""

from typing import NamedTuple

from moemesh._native import _gguf_stems, _read_gguf_name, _spell_gguf_name

_ROLES = {stem: role for role, stem in _gguf_stems.items()}

MODEL_MODULES = {"embedding": "model.embed_tokens", "final_norm": "model.norm", "head": "lm_head"}
# Below a layer; the first of the names that the model has is the one meant.
LAYER_MODULES = {
    "attention_norm": ["input_layernorm"],
    "query": ["self_attn.q_proj"],
    "key": ["self_attn.k_proj"],
    "value": ["self_attn.v_proj"],
    "attention_output": ["self_attn.o_proj"],
    "query_norm": ["self_attn.q_norm"],
    "key_norm": ["self_attn.k_norm"],
    "sinks": ["self_attn.sinks"],
    "ffn_norm": ["post_attention_layernorm"],
    "norm_after_attention": ["post_attention_layernorm"],
}
# The same for an MoE block, whose tensors the library finds and checks.
BLOCK_MODULES = {
    "router": ["mlp.gate", "mlp.router", "block_sparse_moe.router"],
    "gate_up": ["mlp.experts.gate_up_proj", "block_sparse_moe.experts.gate_up_proj"],
    "down": ["mlp.experts.down_proj", "block_sparse_moe.experts.down_proj"],
    "shared_router": ["mlp.shared_expert_gate"],
    "shared_gate": ["mlp.shared_expert.gate_proj"],
    "shared_up": ["mlp.shared_expert.up_proj"],
    "shared_gate_up": ["shared_mlp.input_linear"],
    "shared_down": ["mlp.shared_expert.down_proj", "shared_mlp.output_linear"],
}
QKV = ("query", "key", "value")


class Name(NamedTuple):
    """A tensor that has no role here keeps its stem, after a question mark."""

    role: str
    layer: int = -1
    suffix: str = ".weight"

    @staticmethod
    def read(text: str) -> "Name":
        layer, stem, suffix = _read_gguf_name(text)
        return Name(_ROLES.get(stem, f"?{stem}"), layer, suffix)

    def __str__(self) -> str:
        return _spell_gguf_name(self.layer, _gguf_stems[self.role], self.suffix)
