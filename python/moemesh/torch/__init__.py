"""The library's ops on torch tensors, with gradients. torch.compile can trace them."""

import moemesh as _mm

from ._functions import (
    grouped_matmul,
    matmul,
    moe_combine,
    moe_expert_ffn,
    moe_experts,
    moe_routing_topk,
)

__all__ = [
    "grouped_matmul",
    "matmul",
    "moe_combine",
    "moe_expert_ffn",
    "moe_experts",
    "moe_routing_topk",
]

# Two teams of threads that spin while they wait would take turns on the same cores.
_mm.use_openmp_threads(True)
