"""Llama 4 lacks the experts hook and runs every expert on every token. This gives it the hook."""

from typing import Any

from torch import Tensor, nn
from transformers.models.llama4.modeling_llama4 import Llama4TextExperts, Llama4TextMoe

from ._experts import experts_forward


class HookedLlama4Experts(Llama4TextExperts):
    has_gate = True
    has_bias = False
    # peft shapes its adapters by this flag, and they must fit the plain class, which lacks it.
    is_transposed = False
    transposed_without_flag = True
    is_concatenated = True
    has_post_expert_norm = False
    _is_expert_parallel = False

    def _apply_gate(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        hidden: Tensor = self.act_fn(gate) * up
        return hidden

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:  # type: ignore[override]
        return experts_forward(self, x, ids, weights)


class HookedLlama4Moe(Llama4TextMoe):
    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        x = hidden_states.reshape(-1, self.hidden_dim)
        scores, logits = self.router(x)
        weights, ids = scores.topk(self.top_k, dim=1)
        # The weight multiplies an expert's input, so each slot runs as a token of its own.
        rows = (x.unsqueeze(1) * weights.unsqueeze(-1)).flatten(0, 1)
        routed = self.experts(rows, ids.view(-1, 1), x.new_ones(rows.shape[0], 1))
        return self.shared_expert(x) + routed.view(*ids.shape, self.hidden_dim).sum(1), logits


def set_hooked(model: nn.Module, hooked: bool) -> None:
    """Switches the model's Llama 4 blocks to the hook, or back."""
    plain: tuple[Any, Any] = (Llama4TextMoe, Llama4TextExperts)
    ours: tuple[Any, Any] = (HookedLlama4Moe, HookedLlama4Experts)
    old, new = (plain, ours) if hooked else (ours, plain)
    for block in model.modules():
        experts: Any = getattr(block, "experts", None)
        if hasattr(experts, "get_base_layer"):  # peft has wrapped it
            experts = experts.get_base_layer()
        if (type(block), type(experts)) == old:
            block.__class__, experts.__class__ = new
