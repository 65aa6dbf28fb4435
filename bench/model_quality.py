#!/usr/bin/env python3
"""Compares a published model's greedy text and perplexity on moemesh with transformers' own."""

import argparse
import copy
import hashlib
import math
import operator
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from harness.tables import markdown

import moemesh.transformers

WINDOW, NEW_TOKENS = 512, 32
QUESTIONS = [
    "What is the capital of France?",
    "Write a Python function that reverses a string.",
    "Why is the sky blue?",
    "Name the planets of the solar system.",
]


def variants(args: argparse.Namespace) -> Iterator[tuple[str, Any]]:
    """The first is the reference."""
    load = transformers.AutoModelForCausalLM.from_pretrained
    model: Any = load(args.model, dtype=torch.float32)
    yield "transformers, float32", model
    model.set_experts_implementation("moemesh")
    yield "moemesh, float32", model
    model = load(args.model, dtype=torch.bfloat16)
    yield "transformers, bf16", model
    for format in args.formats.split(","):
        shared = {id(weight): weight for weight in model.parameters()}
        optimized = moemesh.transformers.optimize(copy.deepcopy(model, shared), format)
        yield f"moemesh, {format} experts", optimized
    for path in args.gguf:
        yield f"moemesh, {Path(path).name}", moemesh.transformers.from_pretrained(path)


def greedy(model: Any, tokenizer: Any, question: str) -> list[int]:
    chat = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    ids = model.generate(**prompt, do_sample=False, max_new_tokens=NEW_TOKENS)
    return list(map(int, ids[0, prompt["input_ids"].shape[1] :]))


def common_start(first: list[int], second: list[int]) -> int:
    differences = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--formats", default="bf16,q8_0,q4_k")
    parser.add_argument("--gguf", action="append", default=[], help="the same model as a GGUF file")
    parser.add_argument("--text", type=Path, help="default: the Python reference in pydoc_data")
    parser.add_argument("--windows", type=int, default=4, help=f"of {WINDOW} tokens each")
    args = parser.parse_args()

    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    torch.set_grad_enabled(False)
    tokenizer = moemesh.transformers.load_tokenizer(args.model)
    text = args.text.read_text() if args.text else "".join(topics[key] for key in sorted(topics))
    tokens = tokenizer(text, return_tensors="pt")["input_ids"][0, : args.windows * WINDOW]
    digest = hashlib.sha256(tokenizer.decode(tokens).encode()).hexdigest()[:12]
    print(f"{args.model}: {len(tokens)} tokens of text, whose SHA-256 starts with {digest}\n")

    lines, references = [], []
    for name, model in variants(args):
        answers = [greedy(model, tokenizer, question) for question in QUESTIONS]
        losses, choices = [], []
        for window in tokens.split(WINDOW):
            logits = model(window[None]).logits[0, :-1].float()
            losses.append(torch.nn.functional.cross_entropy(logits, window[1:], reduction="none"))
            choices.append(logits.argmax(-1))
        references.append((answers, torch.cat(choices)))
        first_answers, first_choices = references[0]
        matched = sum(map(common_start, answers, first_answers))
        lines.append(
            [
                name,
                f"{math.exp(torch.cat(losses).mean()):.3f}",
                f"{(torch.cat(choices) == first_choices).float().mean():.1%}",
                f"{sum(map(operator.eq, answers, first_answers))} of {len(answers)}",
                f"{matched} of {sum(map(len, first_answers))}",
            ]
        )
        print(f"{name}: {[tokenizer.decode(answer) for answer in answers]}", flush=True)
    header = ["Run", "Perplexity", "Same top token", "Same greedy answers", "Tokens before a split"]
    print(f"\n{markdown(header, lines)}")


if __name__ == "__main__":
    main()
