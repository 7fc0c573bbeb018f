"""CAT's speed and memory beside the dense model that it matches, with random weights in float32.

`generation`: from one token up to 4,096, in batches of 32 and of one. It draws `--figure`.
`attention`: one layer's training attention, forward and backward, at 4,096 tokens.
"""

import argparse
import time
import timeit
from pathlib import Path
from typing import Any

import torch
from command import table_head, table_row
from matplotlib.figure import Figure

from lightning_lora.cat.blocks import causal_attention
from lightning_lora.cat.config import CATConfig, DenseConfig
from lightning_lora.cat.layout import ChunkLayout
from lightning_lora.cat.models import CATForCausalLM, DenseForCausalLM

SIZES, LENGTHS, HEAD = (4, 8, 16, 32), (128, 256, 512, 1024, 2048, 4096), 64
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@torch.inference_mode()
def generated(model: Any, size: int | None, rows: int) -> tuple[list[float], list[float]]:
    """For each length: the tokens per second up to it, and the megabytes of a cache with room for it."""
    tokens, speeds, sizes = torch.zeros(rows, 1, dtype=torch.long, device=DEVICE), [], []
    for length in LENGTHS:
        cache = model.new_cache(length, size)
        cache.prefill(tokens)
        sizes.append(cache.entries.nbytes / 1e6)
    cache, began = model.new_cache(LENGTHS[-1], size), time.perf_counter()
    logits = cache.prefill(tokens)
    for length in range(2, LENGTHS[-1] + 1):
        logits = cache.step(logits.argmax(1))
        if length in LENGTHS:
            logits.cpu()
            speeds.append(rows * length / (time.perf_counter() - began))
    return speeds, sizes


def generation(arguments: argparse.Namespace) -> None:
    shared, heads = {"context": LENGTHS[-1], "layers": arguments.layers}, arguments.width // HEAD
    dense = DenseForCausalLM(DenseConfig(**shared, width=arguments.width, heads=heads)).to(DEVICE).eval()
    cat = CATForCausalLM(CATConfig(**shared, width=2 * arguments.width, heads=2 * heads)).to(DEVICE).eval()
    figure = Figure((12, 3.6), layout="constrained")
    *speeds, memory = figure.subplots(1, 3)
    for rows, axes in zip((32, 1), speeds, strict=True):
        table_head(f"Batches of {rows}", *(f"Tokens a second to {length:,}" for length in LENGTHS), "MB of cache")
        for size in (None, *SIZES):
            name, found = f"CAT, chunks of {size}" if size else "Dense", generated(cat if size else dense, size, rows)
            table_row(name, *map(round, found[0]), found[1][-1])
            style = {"marker": "o", "label": name, "color": f"C{SIZES.index(size)}" if size else "black"}
            axes.plot(LENGTHS, found[0], **style)
            if rows > 1:
                memory.plot(LENGTHS, found[1], **style)
        axes.set(title=f"Speed, in batches of {rows}", ylabel="Tokens a second", ylim=(0, None))
    memory.set(title="Cache, in batches of 32", ylabel="MB", yscale="log")
    speeds[1].legend(loc="lower left")
    for axes in figure.axes:
        axes.set_xscale("log", base=2)
        axes.set(xlabel="Tokens generated", xticks=LENGTHS, xticklabels=LENGTHS)
    figure.savefig(arguments.figure, dpi=90)


def attention(arguments: argparse.Namespace) -> None:
    def seconds(attend: Any, heads: int, slots: int) -> float:
        inputs = [torch.randn(1, heads, slots, HEAD, device=DEVICE, requires_grad=True) for _ in range(3)]
        return min(
            timeit.repeat(lambda: torch.autograd.grad(attend(*inputs).sum(), inputs)[0].cpu(), number=1, repeat=7)
        )

    heads, tokens = arguments.width // HEAD, torch.tensor(LENGTHS[-1])
    table_head("Attention", "Seconds", "Times as fast as dense", "With twice the heads")
    table_row("Dense", dense := seconds(causal_attention, heads, LENGTHS[-1]), "", "")
    for layout in map(ChunkLayout, SIZES):
        same, doubled = (seconds(layout.attend, count, int(layout.slots(tokens))) for count in (heads, 2 * heads))
        table_row(f"Chunks of {layout.chunk_size}", same, dense / same, dense / doubled)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=("generation", "attention"))
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--width", type=int, default=128, help="the dense model's, in heads of 64")
    parser.add_argument("--figure", type=Path, default=Path("cat_generation.png"))
    arguments = parser.parse_args()
    {"generation": generation, "attention": attention}[arguments.task](arguments)


if __name__ == "__main__":
    main()
