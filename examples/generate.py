#!/usr/bin/env python3
"""Generates text with an MoE model, on one rank or with its experts spread over several.

python examples/generate.py ibm-granite/granite-3.1-1b-a400m-instruct "Why is the sky blue?"
mpirun -n 2 python examples/generate.py model.gguf "Why is the sky blue?"
"""

import argparse

from transformers import TextStreamer

import moemesh as mm
import moemesh.transformers

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("model", help="a Hugging Face folder, a Hub id or a .gguf file")
parser.add_argument("prompt")
parser.add_argument("--tokens", type=int, default=128, help="the most to generate")
args = parser.parse_args()

mesh = mm.ProcessMesh((mm.world_size(),)) if mm.world_size() > 1 else None
model = moemesh.transformers.from_pretrained(args.model, mesh=mesh)
tokenizer = moemesh.transformers.load_tokenizer(args.model)

if tokenizer.chat_template:
    chat = [{"role": "user", "content": args.prompt}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
else:
    inputs = tokenizer(args.prompt, return_tensors="pt")

# Every rank makes the same call and gets the same tokens, so one of them prints.
streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
model.generate(**inputs, max_new_tokens=args.tokens, streamer=None if mm.rank() else streamer)
