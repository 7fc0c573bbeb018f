"""Compare the speed and memory of a CAT with those of its dense counterpart, with random weights in float32.

`generation`: generate from one token up to 4,096, in batches of 32 and of one, and plot the results to `--figure`.
`attention`: time one layer's training attention, forward and backward, at 4,096 tokens.
"""

import argparse
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from harness import make_parser, print_header, print_row
from matplotlib.figure import Figure

from lightning_lora.cat.blocks import causal_attention
from lightning_lora.cat.config import CATConfig, DenseConfig
from lightning_lora.cat.layout import ChunkLayout
from lightning_lora.cat.models import CATForCausalLM, DenseForCausalLM

CHUNK_SIZES = (4, 8, 16, 32)
LENGTHS = (128, 256, 512, 1024, 2048, 4096)
BATCH_SIZE = 32
HEAD_WIDTH = 64
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@torch.inference_mode()
def measure_generation(model: Any, chunk_size: int | None, batch_size: int) -> tuple[list[float], list[float]]:
    """Return, for each of `LENGTHS`, the mean tokens per second up to it, and the MB of a cache with room for it."""
    prompt = torch.zeros(batch_size, 1, dtype=torch.long, device=DEVICE)
    cache_megabytes = []
    for length in LENGTHS:
        cache = model.new_cache(length, chunk_size)
        cache.prefill(prompt)
        cache_megabytes.append(cache.entries.nbytes / 1e6)

    speeds = []
    cache = model.new_cache(LENGTHS[-1], chunk_size)
    start = time.perf_counter()
    logits = cache.prefill(prompt)
    for length in range(2, LENGTHS[-1] + 1):
        logits = cache.step(logits.argmax(1))
        if length in LENGTHS:
            logits.cpu()  # The copy waits until a GPU has finished.
            speeds.append(batch_size * length / (time.perf_counter() - start))
    return speeds, cache_megabytes


def compare_generation(arguments: argparse.Namespace) -> None:
    """Print and plot the generation speed and the cache size of the dense model and of each chunk size."""
    heads = arguments.width // HEAD_WIDTH
    shared = {"context": LENGTHS[-1], "layers": arguments.layers}
    dense = DenseForCausalLM(DenseConfig(**shared, width=arguments.width, heads=heads)).to(DEVICE).eval()
    cat = (
        CATForCausalLM(CATConfig(**shared, width=2 * arguments.width, heads=2 * heads, variant="improved"))
        .to(DEVICE)
        .eval()
    )
    variants = [("Dense", dense, None, "black")]
    variants += [(f"CAT, chunks of {size}", cat, size, f"C{index}") for index, size in enumerate(CHUNK_SIZES)]

    figure = Figure((12, 3.6), layout="constrained")
    batched_axes, single_axes, cache_axes = figure.subplots(1, 3)
    speed_columns = [f"Tokens a second to {length:,}" for length in LENGTHS]
    for batch_size, speed_axes in ((BATCH_SIZE, batched_axes), (1, single_axes)):
        print_header(f"Batches of {batch_size}", *speed_columns, "MB of cache")
        for name, model, chunk_size, colour in variants:
            speeds, cache_megabytes = measure_generation(model, chunk_size, batch_size)
            print_row(name, *map(round, speeds), cache_megabytes[-1])
            style = {"marker": "o", "label": name, "color": colour}
            speed_axes.plot(LENGTHS, speeds, **style)
            if batch_size == BATCH_SIZE:
                cache_axes.plot(LENGTHS, cache_megabytes, **style)
        speed_axes.set(title=f"Speed, in batches of {batch_size}", ylabel="Tokens a second", ylim=(0, None))

    cache_axes.set(title=f"Cache, in batches of {BATCH_SIZE}", ylabel="MB", yscale="log")
    single_axes.legend(loc="lower left")
    for axes in figure.axes:
        axes.set_xscale("log", base=2)
        axes.set(xlabel="Tokens generated", xticks=LENGTHS, xticklabels=LENGTHS)
    figure.savefig(arguments.figure, dpi=90)


def time_attention(attend: Callable[..., torch.Tensor], heads: int, positions: int) -> float:
    """Return the seconds of the fastest of seven forward and backward passes through `attend(query, key, value)`."""
    inputs = [torch.randn(1, heads, positions, HEAD_WIDTH, device=DEVICE, requires_grad=True) for _ in range(3)]

    def forward_and_backward() -> None:
        gradients = torch.autograd.grad(attend(*inputs).sum(), inputs)
        gradients[0].cpu()  # The copy waits until a GPU has finished.

    return min(timeit.repeat(forward_and_backward, number=1, repeat=7))


def compare_attention(arguments: argparse.Namespace) -> None:
    """Print the time of dense causal attention, and of CAT's attention at each chunk size."""
    heads = arguments.width // HEAD_WIDTH
    print_header("Attention", "Seconds", "Times as fast as dense", "With twice the heads")
    dense = time_attention(causal_attention, heads, LENGTHS[-1])
    print_row("Dense", dense, "", "")
    for chunk_size in CHUNK_SIZES:
        layout = ChunkLayout(chunk_size)
        positions = int(layout.slots(torch.tensor(LENGTHS[-1])))
        same_heads = time_attention(layout.attend, heads, positions)
        doubled_heads = time_attention(layout.attend, 2 * heads, positions)
        print_row(f"Chunks of {chunk_size}", same_heads, dense / same_heads, dense / doubled_heads)


def main() -> None:
    tasks = {"generation": compare_generation, "attention": compare_attention}
    parser = make_parser(__doc__)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("--layers", type=int, default=4, help="the number of layers of both models")
    parser.add_argument("--width", type=int, default=128, help="the dense model's width, a multiple of 64")
    parser.add_argument("--figure", type=Path, default=Path("cat_generation.png"), help="the image file to write")
    arguments = parser.parse_args()
    tasks[arguments.task](arguments)


if __name__ == "__main__":
    main()
