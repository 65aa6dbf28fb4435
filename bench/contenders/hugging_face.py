"""The Qwen3-MoE block of transformers as a contender; serve.cpp describes the protocol."""

import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


def load_block(folder: Path) -> Any:
    format_name, *sizes = (folder / "problem").read_text().split()
    hidden, width, experts, top_k, pool_rows = map(int, sizes)
    dtype = DTYPES[format_name]

    def weight(name: str) -> torch.Tensor:
        pool = torch.from_numpy(np.fromfile(folder / f"{name}.pool", np.uint8))
        picks = torch.from_numpy(np.fromfile(folder / f"{name}.picks", np.int32))
        return pool.view(dtype).view(pool_rows, -1)[picks.view(experts, -1)]

    config: Any = transformers.AutoConfig.for_model(
        "qwen3_moe",
        hidden_size=hidden,
        moe_intermediate_size=width,
        num_experts=experts,
        num_experts_per_tok=top_k,
        norm_topk_prob=True,
        experts_implementation="grouped_mm",  # what from_pretrained chooses
    )
    with torch.device("meta"):
        block = qwen.Qwen3MoeSparseMoeBlock(config)
    router = torch.from_numpy(np.fromfile(folder / "router", np.float32))
    state = {
        "gate.weight": router.view(experts, hidden).to(dtype),
        "experts.gate_up_proj": torch.cat([weight("gate"), weight("up")], dim=1),
        "experts.down_proj": weight("down"),
    }
    block.load_state_dict(state, assign=True)
    return block


def serve(folder: Path) -> None:
    block = load_block(folder)
    router = block.gate.weight
    inputs = torch.from_numpy(np.fromfile(folder / "inputs", np.float32))
    inputs = inputs.view(1, -1, router.shape[1]).to(router.dtype)
    y = inputs[:, :0]
    for line in sys.stdin:
        command, *arguments = line.split()
        reply: list[object] = []
        if command == "run":
            tokens, *firsts = map(int, arguments)
            for first in firsts:
                x = inputs[:, first : first + tokens].clone()
                start = time.perf_counter()
                y = block(x)
                reply.append(time.perf_counter() - start)
        elif command == "save":
            y.float().numpy().tofile(folder / "output")
        else:
            features = torch.backends.cpu.get_cpu_capability()
            reply = [f"version={transformers.__version__}", f"features={features}"]
        print("=", *reply, flush=True)


if __name__ == "__main__":
    torch.set_num_threads(int(sys.argv[2]))
    with torch.inference_mode():
        serve(Path(sys.argv[1]))
