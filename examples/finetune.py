#!/usr/bin/env python3
"""Tunes an MoE model on a text with LoRA, in the format of its file, and saves the adapter.

python examples/finetune.py model.gguf examples/lighthouse.txt --output adapter
mpirun -n 2 python examples/finetune.py model.gguf examples/lighthouse.txt --output adapter
"""

import argparse
from pathlib import Path
from typing import Any

import peft
import torch

import moemesh as mm
import moemesh.transformers

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
add = parser.add_argument
add("model", help="a Hugging Face folder, a Hub id or a .gguf file")
add("text", type=Path)
add("--output", help="the folder to save the adapter in")
add("--gguf-output", help="the file to save it in for llama.cpp's --lora")
add("--steps", type=int, default=12)
add("--tokens", type=int, default=128, help="in each step")
add("--rank", type=int, default=8, help="of the adapters")
add("--learning-rate", type=float, default=3e-4)
add("--attention-only", action="store_true", help="put no adapters on the experts")
add("--reference", action="store_true", help="expand the weights and run on transformers alone")
args = parser.parse_args()


def expanded(model: Any) -> Any:
    weights = {name: weight.clone() for name, weight in model.named_parameters()}
    return type(model).from_pretrained(
        None, config=model.config, state_dict=weights, experts_implementation="grouped_mm"
    )


tokenizer = moemesh.transformers.load_tokenizer(args.model)
tokens = torch.tensor(tokenizer.encode(args.text.read_text()))
if not 2 <= args.tokens <= len(tokens):
    parser.error(f"--tokens must be from 2 to the text's {len(tokens)}")
windows = tokens.unfold(0, args.tokens, args.tokens)

mesh = mm.ProcessMesh((mm.world_size(),)) if mm.world_size() > 1 else None
model = moemesh.transformers.from_pretrained(args.model, mesh=mesh, dtype=torch.float32)
if args.reference:
    model = expanded(model)
model.activation_checkpointing_enable()

torch.manual_seed(0)
lora = peft.LoraConfig(
    r=args.rank,
    lora_alpha=2 * args.rank,
    target_modules=ATTENTION,
    target_parameters=None if args.attention_only else EXPERTS,
)
model = peft.get_peft_model(model, lora).train()
trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
optimizer = torch.optim.AdamW(trained, lr=args.learning_rate)

# Every rank takes the same steps and gets the same adapter, so one of them prints and saves.
for step in range(args.steps):
    ids = windows[step % len(windows)].unsqueeze(0)
    # With the router's logits, the loss includes the balance loss.
    loss = model(input_ids=ids, labels=ids, use_cache=False, output_router_logits=True).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if mm.rank() == 0:
        print(f"step {step + 1}: loss {loss.item():.4f}", flush=True)
if args.output and mm.rank() == 0:
    model.save_pretrained(args.output)
if args.gguf_output and mm.rank() == 0:
    moemesh.transformers.save_gguf_adapter(model, args.gguf_output)
