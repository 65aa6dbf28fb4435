#!/usr/bin/env python3
"""Times a LoRA step and measures its peak memory, beside transformers' own experts.

Each contender has a process of its own, and they take turns. docs/training.md has the method.
"""

import argparse
import contextlib
import functools
import multiprocessing
import pydoc_data.topics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from typing import NamedTuple

import peft
import torch
import transformers
from harness.tables import markdown
from model_memory import status_bytes

import moemesh as mm
import moemesh.transformers
from moemesh._timing.rounds import alternate

PEERS = ("eager", "grouped_mm")
CONTENDERS = (*PEERS, "moemesh", "optimized", "gguf")
WARM_UP_TOKENS = 8


class Step(NamedTuple):
    seconds: float
    peak_bytes: int
    loss: float


def prepare(args: argparse.Namespace, contender: str) -> Callable[[int], Step]:
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    kind, _, dtype = contender.partition(":")
    dtype = dtype or "float32"
    if kind == "gguf":
        model = moemesh.transformers.from_pretrained(args.gguf, dtype=dtype)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            args.model, dtype=dtype, experts_implementation=kind if kind in PEERS else "moemesh"
        )
    if kind == "optimized":
        moemesh.transformers.optimize(model)
    if args.checkpointing:
        model.activation_checkpointing_enable()
    torch.manual_seed(0)
    lora = peft.LoraConfig(
        r=8,
        target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"] if args.experts else None,
    )
    model = peft.get_peft_model(model, lora).train()
    optimizer = torch.optim.AdamW([one for one in model.parameters() if one.requires_grad], 1e-4)
    text = "".join(pydoc_data.topics.topics.values())[: 16 * args.tokens * args.rounds]
    tokens = torch.tensor(moemesh.transformers.load_tokenizer(args.model).encode(text))

    def step(number: int) -> Step:
        ids = tokens.split(args.tokens)[number].unsqueeze(0)  # type: ignore[no-untyped-call]
        Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
        start = time.perf_counter()
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return Step(time.perf_counter() - start, status_bytes("VmHWM"), loss.item())

    with torch.no_grad():
        model(input_ids=tokens[None, :WARM_UP_TOKENS], use_cache=False)
    return step


_steps: list[Callable[[int], Step]] = []


def start_worker(args: argparse.Namespace, contender: str) -> None:
    _steps.append(prepare(args, contender))


def step_in_worker(number: int) -> Step:
    return _steps[0](number)


def measure(args: argparse.Namespace) -> dict[str, list[Step]]:
    def turn(worker: ProcessPoolExecutor, number: int) -> Step:
        return worker.submit(step_in_worker, number).result()

    with contextlib.ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        workers = {
            name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in args.contenders
        }
        for started in [one.submit(start_worker, args, name) for name, one in workers.items()]:
            started.result()
        turns = {name: functools.partial(turn, worker) for name, worker in workers.items()}
        return alternate(turns, args.rounds)


def report(steps: dict[str, list[Step]]) -> str:
    seconds = {name: median(step.seconds for step in own) for name, own in steps.items()}
    peaks = {name: max(step.peak_bytes for step in own) for name, own in steps.items()}
    peers = [name for name in steps if name.partition(":")[0] in PEERS]
    lines = []
    for name, own in steps.items():
        line = [name, f"{own[0].loss:.3f}", f"{seconds[name]:.2f}", f"{peaks[name] / 1e9:.2f}"]
        if peers:
            line.append(f"{min(seconds[peer] for peer in peers) / seconds[name]:.2f}x")
            line.append(f"{peaks[name] / min(peaks[peer] for peer in peers):.2f}x")
        lines.append(line)
    header = ["Contender", "First loss", "Step, s", "Peak, GB"]
    ratios = ["Speed over the fastest peer", "Memory over the smallest peer"]
    return markdown(header + ratios if peers else header, lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("contenders", nargs="+", help=f"of {', '.join(CONTENDERS)}; add :bfloat16 for that dtype")
    add("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    add("--gguf", help="the same model's file, for the contender gguf")
    add("--experts", action="store_true", help="put adapters on the experts as well as attention")
    add("--checkpointing", action=argparse.BooleanOptionalAction, default=True)
    add("--tokens", type=int, default=512)
    add("--rounds", type=int, default=3)
    args = parser.parse_args()
    kinds = {name.partition(":")[0] for name in args.contenders}
    if unknown := kinds - set(CONTENDERS):
        parser.error(f"there is no contender {min(unknown)}")
    if "gguf" in kinds and not args.gguf:
        parser.error("the contender gguf needs --gguf")

    print(
        f"{args.model}, {args.tokens} tokens, {torch.get_num_threads()} threads, "
        f"{mm.cpu_info()['isa']}, torch {torch.__version__}, "
        f"transformers {transformers.__version__}, peft {peft.__version__}\n"
    )
    print(report(measure(args)))


if __name__ == "__main__":
    main()
